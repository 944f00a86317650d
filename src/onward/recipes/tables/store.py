"""A data set's labels, built once and kept in the cache: a line of JSON for each table, and an index of those."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from onward import OnwardError
from onward.readers import images
from onward.readers.cache import cached
from onward.readers.extras import optional
from onward.readers.progress import announced
from onward.readers.tree import Tree
from onward.recipes.tables import labels, pubtabnet, scitsr
from onward.recipes.tables.labels import Edges
from onward.recipes.tables.record import Entry, Truth
from onward.recipes.tables.table import Cell, Table, Text, Unusable

USABLE, UNUSABLE, DAMAGED = range(3)

_VERSION = 2
_INDEX = [("offset", "i8"), ("digest", "u8"), ("image", "u8"), ("size", "i4", 2), ("grid", "i4", 2)]
_INDEX += [("split", "U5"), ("state", "u1")]


class Record(NamedTuple):
    image: str
    complicated: bool
    truth: Truth | None  # without which the table scores 0
    edges: tuple[Edges, Edges] | None  # without which it is not trained on
    problem: str | None


class Store:
    def __init__(self, path: Path, setting: str, kind: str) -> None:
        for library in ("lxml", "rapidfuzz"):  # now, not at the first evaluation
            optional(library, "tables")
        is_list = path.suffix.lower() == ".jsonl" and path.is_file()
        self.tree = tree = Tree(path.parent if is_list else path)
        lists = [path.name] if is_list else pubtabnet.lists_in(tree) if kind != "scitsr" else []
        structures = scitsr.structures_in(tree) if kind != "pubtabnet" and not lists else []
        if not (lists or structures):
            raise OnwardError(
                f"{setting}: {path} has no tables (data.format={kind}). Give a folder or archive with PubTabNet's "
                ".jsonl file and images, or with SciTSR's folders img, structure and chunk."
            )
        self.kind = "PubTabNet" if lists else "SciTSR"
        entries = pubtabnet.entries(tree, lists) if lists else scitsr.entries(tree, structures)
        inputs = _VERSION, lists, tree.names, tree.stamp(tree.names)
        self.folder = cached("tables", inputs, lambda folder: self._build(entries, folder))
        self.index = np.load(self.folder / "index.npy")
        if not len(self.index):
            raise OnwardError(f"{setting}: {tree.place(lists[0])} lists no table. Restore it.")

    def _build(self, entries: Iterable[Entry], folder: Path) -> None:
        rows = []
        with (folder / "tables.jsonl").open("wb") as file, (folder / "problems.txt").open("w", encoding="utf-8") as log:
            for entry in announced("Building labels", entries):
                record, size, of_image, state = self._record(entry)
                grid = record.truth.table.shape if record.truth else (0, 0)
                digest = _digest(f"{of_image}{record.truth}".encode(errors="replace"))
                rows.append((file.tell(), digest, of_image, size, grid, entry.split, state))
                file.write(json.dumps(record, default=np.ndarray.tolist).encode() + b"\n")
                if record.problem:
                    print(record.problem.encode(errors="replace").decode(), file=log)
        np.save(folder / "index.npy", np.array(rows, _INDEX))

    def _record(self, entry: Entry) -> tuple[Record, tuple[int, int], int, int]:
        truth, edges, problem, size, digest, state = None, None, None, (1, 1), 0, USABLE
        try:
            image = self.image(entry.image)
            size, digest = (image.height, image.width), _digest(image.tobytes())
            truth = entry.read(image)
            edges = labels.bands(labels.as_seen(truth.table), size)
        except Unusable as error:
            problem, state = f"{self.tree.place(entry.image)}: {error}.", UNUSABLE
        except OnwardError as error:
            problem, state = str(error), DAMAGED
        return Record(entry.image, entry.complicated, truth, edges, problem), size, digest, state

    def image(self, name: str) -> Image.Image:
        return images.with_channels(images.decode(self.tree.read(name), self.tree.place(name)))

    def records(self, numbers: Iterable[int]) -> Iterator[Record]:
        with (self.folder / "tables.jsonl").open("rb") as file:
            for number in numbers:
                file.seek(self.index["offset"][number])
                image, complicated, truth, edges, problem = json.loads(file.readline())
                edges = edges and (np.array(edges[0]), np.array(edges[1]))
                yield Record(image, complicated, truth and _truth(*truth), edges, problem)


def _truth(table: Any, texts: Any, html: str | None) -> Truth:
    return Truth(Table([Cell(*cell) for cell in table[0]], table[1]), [Text(*text) for text in texts], html)


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])
