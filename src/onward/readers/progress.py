"""Showing that long work on a data set is under way."""

import sys
import time
from collections.abc import Iterator

_SECONDS_BETWEEN_LINES = 10


def counted(work: str, total: int, at_a_time: int) -> Iterator[range]:
    """The numbers below `total`, in runs. Work that is over in a few seconds prints nothing."""
    told = time.monotonic()
    for start in range(0, total, at_a_time):
        if time.monotonic() - told > _SECONDS_BETWEEN_LINES:
            print(f"{work}: {start:,} of {total:,}", file=sys.stderr, flush=True)
            told = time.monotonic()
        yield range(start, min(start + at_a_time, total))
