"""Made-up tables, in both published formats."""

import json
import random
from pathlib import Path

import numpy as np
import pictures
from PIL import Image, ImageDraw

from onward.recipes.tables.table import Cell, Table

TINY = "tables/small data.path=tables device=cpu steps=8 batch_size=3 save_every=3 log_every=2 eval_every=4 lr_warmup=0"
TINY += " backbone.widths=4,6 backbone.depths=1,1 backbone.pyramid=4 splitter.width=6 embedder.width=8 embedder.heads=2"
TINY += " embedder.samples=2 merger.width=6 backbone.stride=2"
TINY += " images.bucket=32,48 images.pixels=40000 eval.overlays=1 eval.beam=2"
PUBLISHED = "backbone.stride=1 backbone.norm=batch splitter.kind=pixels splitter.narrowest=1 embedder.level=null"
PUBLISHED += " embedder.convolutions=0 merger.width=null merger.reach=grid optimizer.kind=adamw"
WORDS = ["the", "film", "plot", "good", "bad", "fun"]


def table(number):
    """An image and its table. Words are bars; odd tables have a cell that spans the first row's last two columns."""
    draw = random.Random(number)
    rows, columns = draw.randint(3, 4), draw.randint(3, 4)
    ys, xs = (
        np.cumsum([4, *(draw.randint(*span) for _ in range(n))]) for n, span in ((rows, (11, 14)), (columns, (22, 28)))
    )
    image, cells = Image.new("RGB", (xs[-1], ys[-1]), "white"), []
    for row, column in np.ndindex(rows, columns):
        if number % 2 and (row, column) == (0, columns - 1):
            continue
        right = column + 1 + (number % 2 and (row, column) == (0, columns - 2))
        box = tuple(map(int, (xs[column], ys[row], xs[right] - draw.randint(9, 12), ys[row + 1] - 6)))
        if (row, column) == (1, 1) and number % 3 == 0:
            cells.append(Cell(row, column, row + 1, right))
        else:
            ImageDraw.Draw(image).rectangle(box, (40, 40, 40) if row else (0, 0, 160))
            cells.append(Cell(row, column, row + 1, right, draw.choice(WORDS), box))
    return image, Table(cells, 1)


def pubtabnet(table):
    tokens = table.html().removeprefix("<table>").removesuffix("</table>")
    for word in WORDS:
        tokens = tokens.replace(f">{word}<", "><")
    cells = [{"tokens": list(cell.markup)} | ({"bbox": cell.box} if cell.box else {}) for cell in table.cells]
    return {"structure": {"tokens": tokens.replace("><", ">\n<").split("\n")}, "cells": cells}


def scitsr(table, height, corner=(0, 0)):
    """The cells, shuffled and with meaningless ids, and the chunks. `corner` is the image's on the page, in points."""
    cells = [
        {"id": 7, "content": c.markup.split(), "start_row": c.top, "end_row": c.bottom - 1}
        | {"start_col": c.left, "end_col": c.right - 1}
        for c in table.cells
    ]
    random.Random(0).shuffle(cells)
    places = [
        (c.markup, np.array([c.box[0], c.box[2], height - c.box[3], height - c.box[1]])) for c in table.cells if c.box
    ]
    return {"cells": cells}, {"chunks": [{"text": t, "pos": list(p * 0.48 + np.repeat(corner, 2))} for t, p in places]}


def files(kind="pubtabnet", train=12, val=4, corner=(0, 0)):
    content, lines = {}, []
    for number in range(train + val):
        (image, truth), split, name = table(number), "train" if number < train else "val", f"{number:02d}"
        content[f"{split}/{'img/' * (kind == 'scitsr')}{name}.png"] = pictures.encoded(np.array(image))
        lines.append(json.dumps({"filename": f"{name}.png", "split": split, "html": pubtabnet(truth)}) + "\n")
        for part, value in zip(
            ("structure/{}.json", "chunk/{}.chunk"), scitsr(truth, image.height, corner), strict=True
        ):
            content |= {f"{split}/{part.format(name)}": json.dumps(value).encode()} if kind == "scitsr" else {}
    return content | ({"labels.jsonl": "".join(lines).encode()} if kind == "pubtabnet" else {})


def write(content=None, folder="tables"):
    for name, data in (content or files()).items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)


class Oracle:
    """Stands in for the merger, and knows the layout."""

    def __init__(self, layout):
        self.layout, self.step = layout, 0

    def look(self):
        return np.where(self.layout == self.step, 0.9, 0.1)[None]

    def follow(self, parents, cells):
        self.step += 1
        return [0]
