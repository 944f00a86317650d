"""From image files to HTML, CSV, JSON and overlays. Whatever a cell says stays text in each."""

import csv
import html
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from onward import OnwardError
from onward.readers.outputs import replaced
from onward.readers.predictions import blamed_on_the_input, for_each_image, image_files
from onward.readers.rows import as_cell
from onward.readers.tree import Tree
from onward.recipes.tables import boxes, overlay
from onward.recipes.tables.prediction import Prediction
from onward.recipes.tables.table import Table, Text, plain

OVERLAY = ".table.png"

_PAGE = """<!DOCTYPE html>
<html><head><meta charset="utf-8"><title>{}</title>
<style>table {{ border-collapse: collapse }} td {{ border: 1px solid #999; padding: 4px 8px }}
thead {{ font-weight: bold }}</style></head>
<body>{}</body></html>
"""


def write(
    recognise: Callable[[Image.Image, Sequence[Text]], Prediction], inputs: Sequence[Path], out: Path, needs_texts: bool
) -> Iterator[int]:
    bare = []

    def one(image: Image.Image, tree: Tree, name: str, result: str) -> None:
        with blamed_on_the_input():
            if (texts := boxes.beside(tree, name, image)) is None and needs_texts:
                raise OnwardError(
                    f"{tree.place(name)} has no text boxes beside it, and this model reads them. Add some."
                )
        bare.extend([name] * (texts is None))
        prediction = recognise(image, texts or [])
        with replaced(out / f"{result}.table.html") as path:
            path.write_text(_PAGE.format(html.escape(name), prediction.table.html()), "utf-8", "replace")
        with replaced(out / f"{result}.table.json") as path:
            path.write_text(json.dumps(_as_json(prediction, image), ensure_ascii=False, indent=1), "utf-8", "replace")
        with (
            replaced(out / f"{result}.table.csv") as path,
            path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
        ):
            csv.writer(file).writerows(_as_rows(prediction.table))
        with replaced(out / f"{result}{OVERLAY}") as path:
            overlay.painted(image, prediction).save(path, "PNG", compress_level=1)

    files = image_files(inputs, lambda names: [name for name in names if not name.endswith(OVERLAY)])
    try:
        yield from for_each_image(files, one)
    finally:
        if bare:
            print(f"Images without text boxes, whose cells are empty: {len(bare):,}, as {bare[0]}.", file=sys.stderr)


def _as_rows(table: Table) -> list[list[str]]:
    """A spanning cell's text stands in its first position."""
    rows = [[""] * table.shape[1] for _ in range(table.shape[0])]
    for cell in table.cells:
        rows[cell.top][cell.left] = as_cell(plain(cell.markup).strip())
    return rows


def _as_json(prediction: Prediction, image: Image.Image) -> dict[str, Any]:
    table = prediction.table
    rows, columns = prediction.rows.clip(0, image.height).tolist(), prediction.columns.clip(0, image.width).tolist()
    cells = [
        {"row": top, "column": left, "rowspan": bottom - top, "colspan": right - left, "text": plain(markup).strip()}
        | {"box": [columns[left], rows[top], columns[right], rows[bottom]]}
        for top, left, bottom, right, markup, _ in table.cells
    ]
    return {"rows": table.shape[0], "columns": table.shape[1], "header_rows": table.header, "cells": cells}
