"""The files of a folder, a zip or a tar, under the same names and in the same order."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from onward.errors import OnwardError
from onward.readers import archives, rows
from onward.run.directory import MARKER

MAX_FILE_BYTES = 2**30

_LITTER = ("__macosx", "thumbs.db", "desktop.ini")


def is_litter(name: str) -> bool:
    """What systems and editors leave in folders."""
    return name.startswith(".") or name.lower() in _LITTER


def walk(folder: Path) -> Iterator[str]:
    """Every file below a folder, litter aside, as a relative name with slashes. Links are followed, but not round."""

    def below(place: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
        if (real := os.path.realpath(place)) in above:
            return
        with os.scandir(place) as entries:
            for entry in (entry for entry in list(entries) if not is_litter(entry.name)):
                if entry.is_dir():
                    yield from below(entry.path, f"{prefix}{entry.name}/", (*above, real))
                else:
                    yield prefix + entry.name

    try:
        yield from below(str(folder), "", ())
    except OSError as error:
        raise OnwardError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from None


class Tree:
    def __init__(self, path: Path) -> None:
        self.path, self.packed = path, not path.is_dir()
        if not path.exists():
            raise OnwardError(f"{path} does not exist. Give a folder, a zip or a tar file.")

    @cached_property
    def _members(self) -> dict[str, str]:
        """By our name, the archive's own, which some Windows tools write with backslashes."""
        parts = {member: member.replace("\\", "/").removeprefix("./").split("/") for member in self._archive.sizes}
        # A name that is absolute or has .. in it is passed over too, so none leads outside a folder of results.
        return {"/".join(p): m for m, p in parts.items() if all(p) and ":" not in p[0] and not any(map(is_litter, p))}

    @cached_property
    def names(self) -> list[str]:
        return sorted(self._members if self.packed else walk(self.path))

    def outside_runs(self) -> list[str]:
        """The names, but for the files of any run that was started among the data."""
        runs = tuple(name.removesuffix(MARKER) for name in self.names if name.endswith(f"/{MARKER}"))
        return [name for name in self.names if not name.startswith(runs)]

    @property
    def _archive(self) -> archives.Zip | archives.Tar:
        return archives.opened(self.path)

    def place(self, name: str) -> str:
        """A file's name for messages."""
        return str(self.path / name)

    def size(self, name: str) -> int | None:
        """A file's bytes, or None if there is no such file."""
        if self.packed:
            return self._archive.sizes[self._members[name]] if name in self._members else None
        return (self.path / name).stat().st_size if os.path.isfile(self.path / name) else None  # noqa: PTH113

    def stamp(self, names: Iterable[str]) -> object:
        """Changes whenever one of these files does, though none is read."""

        def state(path: str | Path) -> tuple[int, int] | None:
            try:
                status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files takes seconds)
            except (OSError, ValueError):
                return None
            return status.st_size, status.st_mtime_ns

        paths = [str(self.path)] if self.packed else [os.path.join(self.path, name) for name in names]  # noqa: PTH118
        return str(self.path.resolve()), list(map(state, paths))

    def read(self, name: str) -> bytes:
        if (size := self.size(name)) is None:
            raise OnwardError(f"{self.place(name)} does not exist. Restore it, or take its entry out of the data.")
        if size > MAX_FILE_BYTES:
            raise OnwardError(f"{self.place(name)} is over 1 GiB, too large for one sample. Shrink or remove it.")
        with self._reading(name):
            return self._archive.read(self._members[name]) if self.packed else (self.path / name).read_bytes()

    def lines(self, name: str) -> Iterator[str]:
        """Those of a text file of any length."""
        with (
            self._reading(name),
            self._archive.open(self._members[name]) if self.packed else (self.path / name).open("rb") as file,
        ):
            yield from rows.lines(self.path / name, file)

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except archives.DAMAGE as error:
            cause = getattr(error, "strerror", None) or "the archive is damaged, encrypted or packed in an unusual way"
            raise OnwardError(f"Cannot read {self.place(name)}: {cause}. Restore the file.") from None
