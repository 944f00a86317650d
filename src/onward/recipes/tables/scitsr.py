"""SciTSR's format: for each image in img/, its cells in structure/ and its text boxes in chunk/."""

from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from onward import OnwardError
from onward.readers import images
from onward.readers.extras import optional
from onward.readers.rows import json_value
from onward.readers.tree import Tree
from onward.recipes.tables.adjacency import compared
from onward.recipes.tables.record import Entries, Entry, Truth, as_box, split_of
from onward.recipes.tables.table import Cell, Text, as_markup, completed

PIXELS_A_POINT = 150 / 72

_LOOKAHEAD = 16


def structures_in(tree: Tree) -> list[str]:
    folders = ((name, f"{tree.path.name}/{name}".lower().split("/")[-2]) for name in tree.names)
    return [name for name, folder in folders if folder == "structure" and name.lower().endswith(".json")]


def entries(tree: Tree, structures: Sequence[str]) -> Entries:
    lists = [name for name in tree.names if name.lower().endswith("comp.list")]
    complicated = {line.strip() for name in lists for line in tree.lines(name)}
    parts = [name for name in tree.names if images.is_image(name) or name.lower().endswith(".chunk")]
    by_stem = {name.rpartition(".")[0].casefold(): name for name in parts}

    def entry(name: str) -> Entry:
        folder, stem = PurePosixPath(name).parent.parent, PurePosixPath(name).stem
        image, chunks = (
            by_stem.get(str(folder / part / stem).casefold(), str(folder / part / (stem + suffix)))
            for part, suffix in (("img", ".png"), ("chunk", ".chunk"))
        )
        return Entry(image, split_of(str(folder)) or "train", partial(read, tree, name, chunks), stem in complicated)

    return (partial(entry, name) for name in structures)


def read(tree: Tree, structure: str, chunks: str, image: Image.Image) -> Truth:
    try:
        given = json_value(tree.read(structure), tree.place(structure))["cells"]
        top, left = (min((int(cell[key]) for cell in given), default=0) for key in ("start_row", "start_col"))
        cells = [_cell(cell, top, left) for cell in given]
    except (TypeError, ValueError, LookupError, OverflowError):
        raise OnwardError(
            f"{tree.place(structure)} needs cells, each with content, start_row, end_row, start_col and end_col, and "
            "no end before its start. Mend or remove it."
        ) from None
    table = completed(cells, max((cell.bottom for cell in cells if not cell.top), default=0))
    texts = read_chunks(tree.read(chunks), tree.place(chunks), image)
    last = next((compared(cell.markup) for cell in reversed(table.cells) if cell.markup), "")
    if texts and compared(texts[-1].markup) != last == compared(texts[-1].markup[:-1]):  # many files end in a stray one
        texts[-1] = texts[-1]._replace(markup=texts[-1].markup[:-1])
    return Truth(table._replace(cells=matched(table.cells, texts)), texts)


def _cell(cell: dict[str, Any], top: int, left: int) -> Cell:
    rows, columns = (range(int(cell[f"start_{axis}"]), int(cell[f"end_{axis}"]) + 1) for axis in ("row", "col"))
    words = cell["content"] or ""
    markup = as_markup(words if isinstance(words, str) else " ".join(map(str, words))).strip()
    return Cell(rows[0] - top, columns[0] - left, rows[-1] + 1 - top, columns[-1] + 1 - left, markup)


def read_chunks(content: bytes, place: str, image: Image.Image) -> list[Text]:
    """In the image's pixels. Chunks count upwards from the image's own corner, or from that of a page."""
    try:
        chunks = [(*chunk["pos"], str(chunk["text"])) for chunk in json_value(content, place)["chunks"]]
        points = np.array([as_box(x0, -float(y0), x1, -float(y1)) for x0, x1, y0, y1, _ in chunks]).reshape(-1, 4)
    except (TypeError, ValueError, LookupError):
        raise OnwardError(f"{place} needs chunks, each with text and pos as four numbers. Mend or remove it.") from None
    boxes = points * PIXELS_A_POINT + [0, image.height] * 2
    grey = np.asarray(image.convert("L"), np.float32)
    for axis in (0, 1) if len(boxes) else ():
        # A rule adds nothing to the changes along it, and the same to each of those across it.
        changes = np.abs(np.diff(grey, axis=axis)).sum(axis)
        boxes[:, axis::2] += _shift(boxes[:, axis::2], changes)
    pairs = zip(boxes.round(2).tolist(), chunks, strict=True)
    return [Text(tuple(box), as_markup(chunk[-1])) for box, chunk in pairs]


def _shift(extents: NDArray[np.float64], ink: NDArray[np.float32]) -> float:
    """What moves the boxes onto the most ink, along one axis. Nothing, if they lie about as well where they are."""
    before, slack = np.r_[0, ink.cumsum()], 2

    def covered(shift: float) -> float:
        return np.diff(before[(extents + shift).round().astype(int).clip(0, len(ink))]).sum()

    lowest, highest = -extents.min() - slack, len(ink) - extents.max() + slack
    best = max(np.arange(np.ceil(lowest), highest).tolist(), key=covered, default=(lowest + highest) / 2)
    return 0 if lowest <= 0 <= highest and covered(0) >= 0.75 * covered(best) else best


def matched(cells: Sequence[Cell], texts: Sequence[Text]) -> list[Cell]:
    """The cells with the boxes of their chunks, which come in about the same order and often spell things otherwise."""
    distance = optional("rapidfuzz.distance", "tables").Levenshtein
    left = [(words, text.box) for text in texts if (words := compared(text.markup))]
    wanted = [compared(cell.markup) for cell in cells]
    result = list(cells)

    def first_of(words: str, later: Sequence[str]) -> int | None:
        ahead = [chunk for chunk, _ in left[:_LOOKAHEAD]]
        if not ahead or distance.normalized_similarity(ahead[0], words[: len(ahead[0])]) >= 0.5:
            return 0 if ahead else None
        likeness = [distance.normalized_similarity(chunk, words) for chunk in ahead]
        return int(np.argmax(likeness)) if max(likeness) >= 0.8 else None if ahead[0] in later else 0

    for number, words in enumerate(wanted):
        if not words or (place := first_of(words, wanted[number + 1 : number + _LOOKAHEAD])) is None:
            continue
        found, box = left.pop(place)
        boxes, stop = [box], place + _LOOKAHEAD
        while found != words and place < min(stop, len(left)):
            more = left[place][0]
            if distance.distance(found, words) - distance.distance(found + more, words) > 0.75 * len(more):
                found, boxes, stop = found + more, [*boxes, left.pop(place)[1]], stop - 1
            else:
                place += 1
        x0, y0, x1, y1 = zip(*boxes, strict=True)
        result[number] = cells[number]._replace(box=(min(x0), min(y0), max(x1), max(y1)))
    return result
