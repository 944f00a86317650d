"""Writing the files that a user asked for."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from onward.run.files import replacing, writable


@contextlib.contextmanager
def replaced(path: Path) -> Iterator[Path]:
    """Yields a temporary path that takes the place of `path` once written, so that no file is left half done."""
    with writable(path), replacing(path) as temporary:
        yield temporary


def distinct_names(names: Iterable[str]) -> Iterator[str]:
    """The names, with -2, -3 and so on after any that would overwrite an earlier one, even where case is ignored."""
    taken: dict[str, int] = {}
    for name in names:
        free = name
        while free.casefold() in taken:
            taken[name.casefold()] += 1
            free = f"{name}-{taken[name.casefold()]}"
        taken[free.casefold()] = 1
        yield free
