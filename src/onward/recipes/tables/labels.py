"""What the splitter and the merger learn, from the boxes of a table's texts.

Along each axis, a table's `edges` are where its bands of text start and stop, in turn. Separators lie between them.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from onward.recipes.tables.filling import owners
from onward.recipes.tables.table import Cell, Lines, Table, Text, Unusable, completed

Edges = NDArray[np.int64]

_MOST_MISPLACED = 0.1


def as_seen(table: Table) -> Table:
    """Without the lines that no image shows: a row or column in which no text starts, or none ends, joins another."""
    if sum((cell.bottom - cell.top) * (cell.right - cell.left) for cell in table.cells) > np.prod(table.shape):
        raise Unusable("two of its cells overlap")
    cells = [cell for cell in table.cells if cell.box]
    down = _visible([(cell.top, cell.bottom) for cell in cells], table.shape[0])
    across = _visible([(cell.left, cell.right) for cell in cells], table.shape[1])
    if (down[-1], across[-1]) == table.shape:
        return table
    if not cells:
        raise Unusable("none of its cells has a text box")
    moved = [Cell(down[c.top], across[c.left], down[c.bottom], across[c.right], c.markup, c.box) for c in table.cells]
    return completed([cell for cell in moved if cell.top < cell.bottom and cell.left < cell.right], down[table.header])


def _visible(spans: Sequence[tuple[int, int]], count: int) -> list[int]:
    """For each line, the number of the one that it becomes. A row begins where a text starts after one has ended."""
    starts, stops = {start for start, _ in spans}, {stop for _, stop in spans}
    numbers, row, has_ended = [], 0, False
    for line in range(count + 1):
        has_ended |= line in stops
        numbers.append(row + has_ended)
        if has_ended and line in starts:
            row, has_ended = row + 1, False
    return numbers


def bands(table: Table, size: Sequence[int]) -> tuple[Edges, Edges]:
    """The edges of the rows and of the columns, in an image of this height and width."""
    cells = [cell for cell in table.cells if cell.box]
    spans = np.array([cell[:4] for cell in cells], np.int64).reshape(-1, 4)
    boxes = np.array([cell.box for cell in cells]).reshape(-1, 4).round()
    rows = _edges("row", spans[:, ::2], boxes[:, 1::2], table.shape[0], size[0])
    columns = _edges("column", spans[:, 1::2], boxes[:, ::2], table.shape[1], size[1])
    texts = [Text(cell.box, "") for cell in cells if cell.box]
    found = owners(spans, middles(rows, size[0]), middles(columns, size[1]), texts)
    if (found != np.arange(len(cells))).mean() > _MOST_MISPLACED:
        raise Unusable("its text boxes do not lie in their own cells")
    return rows, columns


def _edges(kind: str, spans: NDArray[np.int64], extents: NDArray[np.float64], count: int, length: int) -> Edges:
    starts, stops = np.full(count, np.inf), np.full(count, -np.inf)
    np.minimum.at(starts, spans[:, 0], extents[:, 0])
    np.maximum.at(stops, spans[:, 1] - 1, extents[:, 1] + 1)
    if not (known := np.isfinite(starts) & np.isfinite(stops)).all():
        raise Unusable(f"no text starts, or none ends, in {kind} {known.argmin() + 1}")
    edges = np.stack([starts, stops], 1).clip(1, length - 1).astype(np.int64).ravel()
    retreat = (edges[1:-1:2] - edges[2::2] + 2).clip(0) // 2
    edges[1:-1:2] -= retreat
    edges[2::2] += retreat
    if (empty := edges[1::2] <= edges[::2]).any():
        raise Unusable(f"the text of its neighbours, or the image's edge, leaves {kind} {empty.argmax() + 1} no room")
    return edges


def middles(edges: Edges, length: int) -> Lines:
    return np.r_[0, (edges[1:-1:2] + edges[2::2]) // 2, length]


def rescaled(edges: Edges, factor: float, length: int, narrowest: int = 1) -> Edges:
    """For a scaled image. Inner separators grow to `narrowest` pixels, and every band and separator keeps one."""
    moved = edges * float(factor)
    lacking = (narrowest - (moved[2::2] - moved[1:-1:2])).clip(0) / 2
    spare = (moved[1::2] - moved[::2]) / 4
    moved[1:-1:2] -= np.minimum(lacking, spare[:-1])
    moved[2::2] += np.minimum(lacking, spare[1:])
    steps = np.arange(len(edges))
    return np.maximum.accumulate(moved.round().astype(np.int64) - steps).clip(1, length - len(edges)) + steps


def separators(edges: Edges, length: int) -> NDArray[np.bool_]:
    return np.searchsorted(edges, np.arange(length), side="right") % 2 == 0


def lines_to_train_on(profile: NDArray[np.float32], edges: Edges) -> tuple[Lines, Lines]:
    """Each separator's peak, and the false lines: the peak of each band that the splitter would cut."""
    starts = np.r_[0, edges]
    spans = np.searchsorted(edges, np.arange(len(profile)), side="right")
    peaks = np.lexsort((-profile, spans))[starts]
    return peaks[::2], peaks[1::2][profile[peaks[1::2]] > 0.5]


def with_false_lines(table: Table, rows: Sequence[Lines], columns: Sequence[Lines]) -> tuple[Table, Lines, Lines]:
    """The table on the finer grid that the false lines make, where the merger has to undo them."""
    all_rows, all_columns = np.sort(np.concatenate(rows)), np.sort(np.concatenate(columns))
    down, across = all_rows.searchsorted(rows[0]).tolist(), all_columns.searchsorted(columns[0]).tolist()
    cells = [Cell(down[c.top], across[c.left], down[c.bottom], across[c.right], c.markup) for c in table.cells]
    return Table(cells, down[table.header]), all_rows, all_columns
