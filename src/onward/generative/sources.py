"""The ways in which people keep a set of images, each as a numbered list."""

import contextlib
import io
import os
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
from onward.generative.labels import Labels
from onward.readers import images, rows
from onward.readers.archives import is_archive
from onward.readers.extras import first_line, optional
from onward.readers.tree import Tree

_LISTS = (".txt", ".lst", ".list", ".csv", ".tsv", ".jsonl")
_PATH_COLUMNS = ("path", "file", "file_name", "filename", "file_path", "filepath", "image", "image_path")
_LABEL_COLUMNS = ("label", "class", "class_name", "category")
_LMDB_NOTES = (b"length", b"__len__", b"__keys__", b"num-samples", b"num_samples")
_HELD_OUT = {"val", "valid", "validation", "test", "testing"}
_ACCEPTED = "a folder, a zip, a tar, a list file, an LMDB, an .npy or an .npz"
_HOW_TO_SAVE = "Write it with numpy.savez(path, images=..., labels=...): uint8 images, and an integer for each."
_OPEN: dict[object, tuple[object, Any]] = {}

Item = bytes | NDArray[Any]


class Source(ABC):
    """Attributes:
    path: As the user gave it.
    names: One for each image, in their order.
    """

    path: Path
    names: Sequence[Any]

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
        source = Listing(path)
    elif path.name.lower() == labelling.LABEL_FILE:
        return Files(path.parent, folder, setting)
    else:
        raise OnwardError(f"{setting}: {path} is not {_ACCEPTED}. Give one of those.")
    if folder:
        raise OnwardError(f"{path} has no folders. Leave out {setting.replace('path', 'folder')}.")
    if not len(source.names):
        raise OnwardError(f"{setting}: {path} holds no image. Check the path.")
    return source


class Files(Source):
    """The images of a folder or an archive, or else its .npy files, sorted by name."""

    def __init__(self, path: Path, folder: str | None, setting: str) -> None:
        self.path, self.tree, option = path, Tree(path), setting.replace("path", "folder")
        part = f"/{Path(folder or '').as_posix().strip('/')}/".lower()
        within = [name for name in self.tree.names if not folder or part in f"/{name}".lower()]
        self.names = list(filter(images.is_image, within)) or [n for n in within if n.lower().endswith(".npy")]
        if not self.names:
            raise OnwardError(
                f"{setting}: {path} holds no image{f' in a folder called {folder}' if folder else ''}. Their names "
                f"end in one of {' '.join(images.SUFFIXES)} .npy."
            )
        tops = {parts[0].lower(): parts[0] for parts in labelling.below_common_folder(self.names) if len(parts) > 1}
        if (training := tops.get("train") or tops.get("training")) and (others := sorted(tops.keys() & _HELD_OUT)):
            raise OnwardError(
                f"{setting}: {path} has the parts {training} and {tops[others[0]]}. Choose one, as in "
                f"{option}={training}."
            )

    def read(self, index: int) -> Item:
        data = self.tree.read(self.names[index])
        return load_array(io.BytesIO(data), self.place(index)) if self.names[index].lower().endswith(".npy") else data

    def place(self, index: int) -> str:
        return self.tree.place(self.names[index])

    def labels(self) -> Labels | None:
        return labelling.of_files(self.tree, self.names)

    def stamp(self) -> object:
        return self.tree.stamp(self.names), self.names


class Listing(Files):
    """Lines of `path [class]`, or a table with such columns. Paths start at the list's folder."""

    def __init__(self, path: Path) -> None:
        self.path, self.tree = path, Tree(path.parent)
        table = rows.Table(path, _PATH_COLUMNS)
        if column := table.column(_PATH_COLUMNS):
            label = table.column(_LABEL_COLUMNS)
            self.rows = [(number, row[column].strip(), row.get(label or "\0", "").strip()) for number, row in table]
        else:
            lines = ((number, line.strip()) for number, line in enumerate(rows.lines(path), 1))
            self.rows = [(n, *self._split(n, line)) for n, line in lines if line.strip(",;") and line[0] != "#"]
        self.names = [name.replace("\\", "/") for _, name, _ in self.rows]
        for (number, _, _), name in zip(self.rows, self.names, strict=True):
            if self.tree.size(name) is None:
                raise OnwardError(
                    f"{path}, line {number}: {self.tree.place(name)} does not exist. Paths start at the list's folder."
                )

    def _split(self, number: int, line: str) -> tuple[str, str]:
        """A path may hold spaces and commas, so it ends where an image's suffix meets a separator."""
        for end in range(len(line), 0, -1):
            name, rest = line[:end].strip('"'), line[end:]
            if rest[:1] in ' \t,;|"' and (images.is_image(name) or name.lower().endswith(".npy")):
                return name, rest.strip(' \t,;|"')
        raise OnwardError(
            f"{self.path}, line {number}: no image is named here. Write `path` or `path class` on each line, or give "
            "the table a header with the columns path and label."
        )

    def labels(self) -> Labels | None:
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
                return cls(path, arrays["images"], arrays.get("labels"))
        except (LookupError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise OnwardError(f"{path} does not hold a plain array called `images`. {_HOW_TO_SAVE}") from None

    def read(self, index: int) -> Item:
        return np.asarray(self.array[index])

    def ready(self, shape: tuple[int, int, int]) -> NDArray[np.uint8] | None:
        arrays = [self.array[:, None]] if self.array.ndim == 3 else [self.array, self.array.transpose(0, 3, 1, 2)]
        return next((np.ascontiguousarray(a) for a in arrays if a.shape[1:] == shape and a.dtype == np.uint8), None)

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
                return [key for key in reading.cursor().iternext(values=False) if key not in _LMDB_NOTES]
        except lmdb.Error as error:
            raise OnwardError(f"Cannot read {self.path}: {first_line(error)}. Restore the database.") from None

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
