"""The text boxes that come with an image to predict from."""

import os
import posixpath
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from onward import OnwardError
from onward.readers import rows
from onward.readers.tree import Tree
from onward.recipes.tables.record import as_box, require_on_image
from onward.recipes.tables.scitsr import read_chunks
from onward.recipes.tables.table import Box, Text, Unusable, as_markup

MAX_TEXTS = 100_000
SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".chunk")

_CORNERS = [names.split() for names in ("left top right bottom", "x0 y0 x1 y1", "x1 y1 x2 y2", "xmin ymin xmax ymax")]
_SIZES = [names.split() for names in ("left top width height", "x y width height", "x y w h")]
_REMEDY = "Give each a text and, in pixels, a box [left, top, right, bottom] or columns left, top, width and height."


def beside(tree: Tree, name: str, image: Image.Image) -> list[Text] | None:
    """From the file that has the image's name and another ending. None if there is no such file, or no box."""
    stem = posixpath.splitext(name)[0]
    names = [own + case(suffix) for own in (stem, name) for suffix in SUFFIXES for case in (str.lower, str.upper)]
    folder, _, base = stem.rpartition("/")
    if os.path.basename(os.path.abspath(tree.path / folder)).lower() == "img":  # noqa: PTH100, PTH119 (SciTSR's layout)
        names.append(posixpath.normpath(posixpath.join(folder, "..", "chunk", f"{base}.chunk")))
    found = {own.casefold(): own for own in reversed(names) if tree.size(own) is not None}
    if len(found) > 1:
        raise OnwardError(f"{tree.place(name)} has several files of text boxes: {', '.join(found.values())}. Keep one.")
    if not found:
        return None
    (file,) = found.values()
    content, place = tree.read(file), tree.place(file)
    texts = (
        read_chunks(content, place, image) if file.lower().endswith(".chunk") else list(_texts(content, Path(place)))
    )
    if len(texts) > MAX_TEXTS:
        raise OnwardError(f"{place} has over {MAX_TEXTS:,} text boxes. Give those of one table.")
    try:
        require_on_image(texts, image)
    except Unusable as error:
        raise OnwardError(
            f"{place}: {error}. Give this table's boxes, in its pixels from the top left corner."
        ) from None
    return texts or None


def _texts(content: bytes, path: Path) -> Iterator[Text]:
    if path.suffix.lower() == ".json":
        value = rows.json_value(content, path)
        lists = [part for part in value.values() if isinstance(part, list)] if isinstance(value, dict) else [value]
        if len(lists) != 1 or not isinstance(lists[0], list) or not all(isinstance(row, dict) for row in lists[0]):
            raise OnwardError(f"{path} is not one list of text boxes. {_REMEDY}")
        found = [(f"item {n}", {rows.key(name): v for name, v in row.items()}) for n, row in enumerate(lists[0], 1)]
    elif path.suffix.lower() == ".jsonl":
        found = [(f"line {number}", row) for number, row in rows.json_lines(rows.lines(path, content), path)]
    else:
        table = rows.Table(path, ["text"], content)
        if table.first_line and not table.column(["text"]):
            raise OnwardError(f"{path} has no column called text. {_REMEDY}")
        found = [(f"line {number}", dict(row)) for number, row in table]
    for place, row in found:
        try:
            text = "" if row["text"] is None else str(row["text"]).encode(errors="replace").decode().strip()
            if text:  # Tesseract also lists its pages, blocks and lines, without text
                yield Text(_box(row), as_markup(text))
        except (TypeError, ValueError, LookupError):
            raise OnwardError(f"{path}, {place}: {reprlib.repr(row)} is no text box. {_REMEDY}") from None


def _box(row: Mapping[str, Any]) -> Box:
    def number(value: Any) -> float:
        return float(value.replace(",", ".") if isinstance(value, str) else value)

    if box := row.get("box") or row.get("bbox"):
        if isinstance(box, list) and isinstance(box[0], list):  # its corners
            xs, ys = zip(*(map(number, corner) for corner in box), strict=True)
            return as_box(min(xs), min(ys), max(xs), max(ys))
        left, top, right, bottom = map(number, box.strip("[]() ").split(",") if isinstance(box, str) else box)
        if right < left or bottom < top:  # most likely a width and a height
            raise ValueError
        return as_box(left, top, right, bottom)
    names = next((names for names in (*_CORNERS, *_SIZES) if all(name in row for name in names)), [])
    left, top, right, bottom = (number(row[name]) for name in names)
    return as_box(left, top, right + left * (names in _SIZES), bottom + top * (names in _SIZES))
