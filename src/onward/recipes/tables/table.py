"""A table as cells on a grid, and its HTML.

Spans leave out their end, as slices do. Boxes are (left, top, right, bottom) in pixels. Markup is HTML: escaped text,
with the inline tags of PubTabNet.
"""

import html
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_POSITIONS = 10_000

#: The markup of each class of cell, but for the first, which has text.
CLASSES = (None, "", "<b> </b>", " ")

Box = tuple[float, float, float, float]
Lines = NDArray[np.int64]


class Unusable(Exception):
    """A table's labels contradict each other, or do not tell where its rows and columns lie."""


class Text(NamedTuple):
    box: Box
    markup: str


class Cell(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int
    markup: str = ""
    box: Box | None = None  # of its text

    @property
    def span(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def is_spanning(self) -> bool:
        return self.bottom - self.top > 1 or self.right - self.left > 1

    @property
    def kind(self) -> int:
        return CLASSES.index(self.markup) if self.markup in CLASSES else 0


class Table(NamedTuple):
    cells: Sequence[Cell]  # by their top left corners, row by row
    header: int  # rows

    @property
    def shape(self) -> tuple[int, int]:
        return max((cell.bottom for cell in self.cells), default=0), max((cell.right for cell in self.cells), default=0)

    def layout(self) -> NDArray[np.int64]:
        """The number of the cell at each position: the earlier of two that overlap, and −1 where there is none."""
        layout = np.full(self.shape, -1)
        for number in reversed(range(len(self.cells))):
            layout[self.cells[number].span] = number
        return layout

    def html(self) -> str:
        rows = [""] * self.shape[0]
        for cell in self.cells:
            spans = {"rowspan": cell.bottom - cell.top, "colspan": cell.right - cell.left}
            attributes = "".join(f' {name}="{span}"' for name, span in spans.items() if span > 1)
            rows[cell.top] += f"<td{attributes}>{cell.markup}</td>"
        parts = {"thead": rows[: self.header], "tbody": rows[self.header :]}
        body = (f"<{tag}><tr>{'</tr><tr>'.join(part)}</tr></{tag}>" for tag, part in parts.items() if part)
        return f"<table>{''.join(body)}</table>"


def completed(cells: Iterable[Cell], header: int) -> Table:
    """The cells in order, with an empty one wherever a position has none."""
    table = Table(sorted(cells, key=lambda cell: cell[:2]), header)
    require_size(*table.shape)
    holes = [Cell(row, column, row + 1, column + 1) for row, column in np.argwhere(table.layout() < 0).tolist()]
    return Table(sorted([*table.cells, *holes], key=lambda cell: cell[:2]), header) if holes else table


def require_size(rows: int, columns: int) -> None:
    if not 0 < rows * columns <= MAX_POSITIONS:
        raise Unusable(f"it has {rows:,} × {columns:,} grid positions, where 1 to {MAX_POSITIONS:,} are possible")


def as_markup(text: str) -> str:
    return html.escape(text, quote=False)


def plain(markup: str) -> str:
    return html.unescape(re.sub("<[^>]*>", "", markup)) if "<" in markup or "&" in markup else markup
