"""A data set's labels, built once and kept in the cache: a line of JSON for each table, and an index of those."""

import hashlib
import itertools
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from onward import OnwardError
from onward.readers import images
from onward.readers.cache import cached, cached_parts
from onward.readers.extras import optional
from onward.readers.progress import announced
from onward.readers.tree import Tree
from onward.recipes.tables import labels, pubtabnet, scitsr
from onward.recipes.tables.labels import Edges
from onward.recipes.tables.record import Entry, Truth, require_on_image
from onward.recipes.tables.table import Cell, Table, Text, Unusable

USABLE, UNUSABLE, DAMAGED = range(3)
TABLES_IN_A_PART = 10_000

_VERSION = 1
_INDEX = [("offset", "i8"), ("digest", "u8"), ("image", "u8"), ("size", "i4", 2), ("grid", "i4", 2)]
_INDEX += [("split", "U5"), ("state", "u1")]


class Record(NamedTuple):
    image: str = ""
    complicated: bool = False
    truth: Truth | None = None  # without which the table scores 0
    edges: tuple[Edges, Edges] | None = None  # without which it is not trained on
    problem: str | None = None


class Store:
    def __init__(self, path: Path, setting: str, preferred: str) -> None:
        for library in ("lxml", "rapidfuzz"):  # now, not at the first evaluation
            optional(library, "tables")
        if not path.exists():
            raise OnwardError(f"{setting}: {path} does not exist. Give a folder, a zip or a tar file.")
        is_list = path.suffix.lower() == ".jsonl" and path.is_file()
        self.tree = tree = Tree(path.parent if is_list else path)
        structures = [] if is_list else scitsr.structures_in(tree)
        lists = [path.name] if is_list else [] if structures and preferred == "scitsr" else pubtabnet.lists_in(tree)
        self.kind = "PubTabNet" if lists else "SciTSR"
        self._entries = partial(pubtabnet.entries, tree, lists) if lists else partial(scitsr.entries, tree, structures)
        self._pending, self._next = self._entries(), 0

        others = (
            name for name in tree.outside_runs() if images.is_image(name) or name.lower().endswith((".chunk", ".list"))
        )
        files = [*lists, *structures, *others]
        self.key = _digest(repr((_VERSION, self.kind, files, tree.stamp(files))).encode())
        self.count = int((cached("table-count", self.key, self._count) / "count").read_text())
        if not self.count:
            raise OnwardError(
                f"{setting}: {path} has no tables. Give a folder or archive with PubTabNet's .jsonl file, whose lines "
                "have filename and html, or with SciTSR's folders img, structure and chunk."
            )
        parts = [(self.key, start, TABLES_IN_A_PART) for start in range(0, self.count, TABLES_IN_A_PART)]
        self.folders = cached_parts("tables", parts, self._build)
        self.index = np.concatenate([np.load(folder / "index.npy") for folder in self.folders])
        del self._pending  # which a loader process could not be sent

    def _count(self, folder: Path) -> None:
        (folder / "count").write_text(str(sum(1 for _ in announced("Counting tables", self._entries()))))

    def _build(self, part: int, folder: Path) -> None:
        start, rows = part * TABLES_IN_A_PART, []
        if start < self._next:
            self._pending, self._next = self._entries(), 0
        own = itertools.islice(self._pending, start - self._next, start - self._next + TABLES_IN_A_PART)
        self._next = start + TABLES_IN_A_PART
        with (folder / "tables.jsonl").open("wb") as file:
            for entry in announced("Building labels", own, lambda done: f"{start + done:,} of {self.count:,}"):
                record, row = self._labelled(entry)
                rows.append((file.tell(), *row))
                file.write(json.dumps(record, default=np.ndarray.tolist).encode() + b"\n")
        np.save(folder / "index.npy", np.array(rows, _INDEX))

    def _labelled(self, find: Callable[[], Entry]) -> tuple[Record, tuple[Any, ...]]:
        """A table's record, and its row of the index."""
        record, size, of_image, split, state = Record(), (1, 1), 0, "train", USABLE
        try:
            entry = find()
            record, split = Record(entry.image, entry.complicated), entry.split
            image = self.image(entry.image)
            size, of_image = (image.height, image.width), _digest(image.tobytes())
            record = record._replace(truth=(truth := entry.read(image)))
            require_on_image(truth.texts, image)
            record = record._replace(edges=labels.bands(labels.as_seen(truth.table), size))
        except Unusable as error:
            record, state = record._replace(problem=f"{self.tree.place(record.image)}: {error}."), UNUSABLE
        except OnwardError as error:
            record, state = record._replace(problem=str(error)), DAMAGED
        digest = _digest(f"{of_image}{record.truth}".encode(errors="replace"))
        return record, (digest, of_image, size, record.truth.table.shape if record.truth else (0, 0), split, state)

    def image(self, name: str) -> Image.Image:
        return images.with_channels(images.decode(self.tree.read(name), self.tree.place(name)))

    def image_of(self, record: Record) -> Image.Image:
        """A blank pixel stands in for a table that scores 0, whose image may be unreadable."""
        return self.image(record.image) if record.truth else Image.new("RGB", (1, 1))

    def record(self, number: int) -> Record:
        with (self.folders[number // TABLES_IN_A_PART] / "tables.jsonl").open("rb") as file:
            file.seek(self.index["offset"][number])
            image, complicated, truth, edges, problem = json.loads(file.readline())
        edges = edges and (np.array(edges[0]), np.array(edges[1]))
        return Record(image, complicated, truth and _truth(*truth), edges, problem)

    def list_problems(self) -> Path:
        """A file with a line for each."""

        def write(folder: Path) -> None:
            lines = (f"{self.record(number).problem}\n" for number in np.flatnonzero(self.index["state"]).tolist())
            (folder / "problems.txt").write_text("".join(lines), "utf-8", "replace")

        return cached("table-problems", self.key, write) / "problems.txt"


def _truth(table: Any, texts: Any, html: str | None) -> Truth:
    return Truth(Table([Cell(*cell) for cell in table[0]], table[1]), [Text(*text) for text in texts], html)


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])
