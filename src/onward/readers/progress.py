"""Showing that long work on a data set is under way."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 10


def announced(work: str, items: Iterable[Item], done: Callable[[int], str] = "{:,}".format) -> Iterator[Item]:
    """The items. Work that is over in a few seconds prints nothing."""
    told = time.monotonic()
    for number, item in enumerate(items):
        if time.monotonic() - told > _SECONDS_BETWEEN_LINES:
            print(f"{work}: {done(number)}", file=sys.stderr, flush=True)
            told = time.monotonic()
        yield item


def counted(work: str, total: int, at_a_time: int) -> Iterator[range]:
    """The numbers below `total`, in runs."""
    runs = (range(start, min(start + at_a_time, total)) for start in range(0, total, at_a_time))
    return announced(work, runs, lambda number: f"{number * at_a_time:,} of {total:,}")
