"""The ways in which people keep a set of images, each as a numbered list."""

import contextlib
import io
import os
import re
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward.errors import OnwardError
from onward.generative import labels as labelling
from onward.generative import parts
from onward.generative.labels import Labels
from onward.readers import images, rows
from onward.readers.archives import is_archive
from onward.readers.extras import first_line, optional
from onward.readers.tree import Tree

_LISTS = (".txt", ".lst", ".list", ".csv", ".tsv", ".jsonl")
_PATH_COLUMNS = ("path", "file", "file_name", "filename", "file_path", "filepath", "image", "image_path")
_LABEL_COLUMNS = ("label", "labels", "class", "class_name", "class_id", "category", "category_id", "target", "y")
_LABEL_TABLES = (".csv", ".tsv", ".jsonl", ".cls")
_PART_COLUMNS = ("split", "subset", "partition")
_LMDB_NOTES = (b"length", b"__len__", b"__keys__", b"num-samples", b"num_samples")
_ACCEPTED = "a folder, a zip, a tar, a list file, an LMDB, an .npy or an .npz"
_HOW_TO_SAVE = "Write it with numpy.savez(path, images=..., labels=...): uint8 images, and an integer for each."
_OPEN: dict[object, tuple[object, Any]] = {}

Item = bytes | NDArray[Any]


class Source(ABC):
    """Attributes:
    path: As the user gave it.
    names: One for each image, in their order.
    passed_over: Files that are not taken for images.
    """

    path: Path
    names: Sequence[Any]
    passed_over: Sequence[str] = ()

    @abstractmethod
    def read(self, index: int) -> Item:
        """The bytes of an image file, or an array."""

    def place(self, index: int) -> str:
        return f"{self.path}, image {self.names[index]}"

    def labels(self) -> Labels | None:
        return None

    def ready(self, shape: tuple[int, int, int]) -> NDArray[np.uint8] | None:
        """All images as [N, C, H, W], if they are kept as bytes of that shape already."""
        return None

    def stamp(self) -> object:
        """Changes whenever an image does, though none is read."""
        return Tree(self.path.parent).stamp([self.path.name])


def open_source(path: Path, folder: str | None, setting: str) -> Source:
    if not path.exists():
        raise OnwardError(f"{setting}: cannot read {path}: it does not exist. Give {_ACCEPTED}.")
    suffix = path.suffix.lower()
    source: Source
    if (path / "data.mdb").is_file() or (suffix in (".mdb", ".lmdb") and path.is_file()):
        source = Lmdb(path / "data.mdb" if path.is_dir() else path)
    elif path.is_dir() or is_archive(path):
        return Files(path, folder, setting)
    elif suffix in (".npy", ".npz"):
        source = Array.from_file(path)
    elif suffix in _LISTS:
        source, folder = Listing(path, folder, setting), None
    elif path.name.lower() == labelling.LABEL_FILE:
        return Files(path.parent, folder, setting)
    else:
        raise OnwardError(f"{setting}: {path} is not {_ACCEPTED}. Give one of those.")
    if folder:
        raise OnwardError(f"{path} has no folders. Leave out {setting.replace('path', 'folder')}.")
    if not len(source.names):
        raise OnwardError(f"{setting}: {path} holds no image. Check the path.")
    return source


def _is_array(name: str) -> bool:
    return name.lower().endswith(".npy")


class Files(Source):
    """The images of a folder or an archive, or else its .npy files, sorted by name."""

    def __init__(self, path: Path, folder: str | None, setting: str) -> None:
        self.path, self.tree, option = path, Tree(path), setting.replace("path", "folder")
        within = parts.within(self.tree.names, folder) if folder else self.tree.names
        self.names = max(list(filter(images.is_image, within)), [n for n in within if _is_array(n)], key=len)
        others = set(within) - set(self.names)
        self.passed_over = sorted(name for name in others if not name.lower().endswith(labelling.LABEL_FILE))
        if not self.names:
            raise OnwardError(
                f"{setting}: {path} holds no image{f' in a folder called {folder}' if folder else ''}"
                f"{f', but files such as {min(others)}' if others else ''}. The names of images end in one of "
                f"{' '.join(images.SUFFIXES)} .npy."
            )
        parts.require_one((name.rpartition("/")[0] for name in self.names), f"{setting}: {path}", option)

    def read(self, index: int) -> Item:
        data = self.tree.read(self.names[index])
        return load_array(io.BytesIO(data), self.place(index)) if _is_array(self.names[index]) else data

    def place(self, index: int) -> str:
        return self.tree.place(self.names[index])

    def labels(self) -> Labels | None:
        labels = labelling.of_files(self.tree, self.names)
        if not labels and (tables := [name for name in self.passed_over if name.lower().endswith(_LABEL_TABLES)]):
            raise OnwardError(
                f"Classes are not read from {self.tree.place(tables[0])}. Give a list of paths and classes as "
                f"data.path, {labelling.IGNORE}."
            )
        return labels

    def stamp(self) -> object:
        return self.tree.stamp(self.names), self.names


class Listing(Files):
    """Lines of `path [class]`, or a table with such columns. Paths start at the list's folder."""

    def __init__(self, path: Path, part: str | None, setting: str) -> None:
        self.path, self.tree, option = path, Tree(path.parent), setting.replace("path", "folder")
        table, split = rows.Table(path, _PATH_COLUMNS), None
        self.unread: list[str] = []  # columns, of which one may be the class
        if column := table.column(_PATH_COLUMNS):
            label, split, found = table.column(_LABEL_COLUMNS), table.column(_PART_COLUMNS), list(table)
            self.unread = [] if label else [name for name in table.columns if name not in ("", column, split)]
            if split:
                found = [(n, row) for n, row in found if not part or rows.key(row[split]) == rows.key(part)]
                parts.require_one((rows.key(row[split]) for _, row in found), f"{setting}: {path}", option)
            self.rows = [(number, row[column].strip(), row.get(label or "\0", "").strip()) for number, row in found]
        else:
            lines = ((number, line.strip()) for number, line in enumerate(rows.lines(path), 1))
            lines = ((n, line) for n, line in lines if line.strip(",;") and not line.startswith(("#", "sep=")))
            self.rows = [(n, *self._split(n, line)) for n, line in lines]
        if part and not split:
            raise OnwardError(f"{path} has no column called split. Leave out {option}.")
        self.names = [name.replace("\\", "/") for _, name, _ in self.rows]
        for (number, _, _), name in zip(self.rows, self.names, strict=True):
            if self.tree.size(name) is None:
                raise OnwardError(
                    f"{path}, line {number}: {self.tree.place(name)} does not exist. A line begins with a path, which "
                    "starts at the list's folder."
                )

    def _split(self, number: int, line: str) -> tuple[str, str]:
        """A path may hold spaces and commas, so it ends where an image's suffix meets a separator."""
        for end in range(len(line), 0, -1):
            name, rest = line[:end].strip('"'), line[end:]
            if rest[:1] in ' \t,;|"' and (images.is_image(name) or _is_array(name)):
                if re.search(r"[\t,;|#]|^\d+ +\S+$", label := rest.strip(' \t,;|"')):
                    raise OnwardError(
                        f"{self.path}, line {number}: more than a class follows the path. Remove it, or give the "
                        "table a header with the columns path and label."
                    )
                return name, label
        raise OnwardError(
            f"{self.path}, line {number}: no image is named here. Write `path` or `path class` on each line, or give "
            "the table the header `path,label`, with commas or tabs throughout."
        )

    def labels(self) -> Labels | None:
        if self.unread:
            raise OnwardError(
                f"{self.path}: which of {', '.join(self.unread[:8])} is the class? Call it label, {labelling.IGNORE}."
            )
        if not any(label for _, _, label in self.rows):
            return None
        return labelling.numbered([row[2] for row in self.rows], lambda i: f"{self.path}, line {self.rows[i][0]}")


class Array(Source):
    """One array of all images; in an .npz it is called `images`, and may come with `labels`."""

    def __init__(self, path: Path, array: NDArray[Any], labels: NDArray[Any] | None) -> None:
        if array.ndim not in (3, 4) or (labels is not None and labels.size != len(array)):
            counted = "" if labels is None else f" and {labels.size} labels"
            raise OnwardError(f"{path} holds an array of shape {list(array.shape)}{counted}. {_HOW_TO_SAVE}")
        self.path, self.array, self.given, self.names = path, array, labels, range(len(array))

    @classmethod
    def from_file(cls, path: Path) -> "Array":
        if isinstance(loaded := load_array(path, path), np.ndarray):
            return cls(path, loaded, None)
        try:
            with loaded as arrays:
                return cls(path, arrays["images"], next((arrays[n] for n in _LABEL_COLUMNS if n in arrays), None))
        except (LookupError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise OnwardError(f"{path} has no array `images`, or holds Python objects. {_HOW_TO_SAVE}") from None

    def read(self, index: int) -> Item:
        return np.asarray(self.array[index])

    def ready(self, shape: tuple[int, int, int]) -> NDArray[np.uint8] | None:
        array = self.array[:, None] if self.array.ndim == 3 else self.array
        return array if array.shape[1:] == shape and array.dtype == np.uint8 else None

    def labels(self) -> Labels | None:
        return None if self.given is None else labelling.numbered(self.given.ravel().tolist(), self.place)


def load_array(file: Path | io.BytesIO, place: object) -> Any:
    try:
        return np.load(file, mmap_mode="c" if isinstance(file, Path) else None, allow_pickle=False)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile):
        raise OnwardError(f"{place} is damaged, or holds Python objects. Write plain arrays, with numpy.") from None


class Lmdb(Source):
    """Encoded images, in the order of their keys."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def names(self) -> list[bytes]:  # type: ignore[override]
        lmdb = optional("lmdb", "images")
        try:
            with self._database().begin() as reading:
                keys = [key for key in reading.cursor().iternext(values=False) if key not in _LMDB_NOTES]
                length = reading.get(b"length")
        except lmdb.Error as error:
            raise OnwardError(f"Cannot read {self.path}: {first_line(error)}. Restore the database.") from None
        if length and all(re.fullmatch(rb"\d+-\d+", key) for key in keys):  # side-number: each image at several sides
            largest = b"%d-" % max((int(key.partition(b"-")[0]) for key in keys), default=0)
            if b"%d" % len(chosen := [key for key in keys if key.startswith(largest)]) == length:
                return chosen
        return keys

    def _database(self) -> Any:
        """A database may be open only once in a process, and may not be used after a fork."""
        status = self.path.stat()
        file, state = (status.st_dev, status.st_ino), (status.st_size, os.getpid())
        if file in _OPEN and _OPEN[file][0] != state:
            _OPEN.pop(file)[1].close()
        if file not in _OPEN:
            options = {"subdir": False, "readonly": True, "lock": False, "readahead": False}
            with contextlib.ExitStack() as failing:
                database = failing.enter_context(optional("lmdb", "images").open(str(self.path), **options))
                if (database.info()["last_pgno"] + 1) * database.stat()["psize"] > status.st_size:
                    raise OnwardError(f"{self.path} is cut short. Restore it.")  # reading on would crash the process
                failing.pop_all()
            _OPEN[file] = state, database
        return _OPEN[file][1]

    def read(self, index: int) -> Item:
        with self._database().begin() as reading:
            return reading.get(self.names[index])

    def place(self, index: int) -> str:
        return f"{self.path}, key {self.names[index].decode(errors='replace')!r}"
