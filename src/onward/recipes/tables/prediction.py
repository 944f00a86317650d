"""From one image to its table."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from onward.recipes.tables import decoding, splitter
from onward.recipes.tables.filling import filled
from onward.recipes.tables.inputs import Page
from onward.recipes.tables.merger import Guide
from onward.recipes.tables.network import Network
from onward.recipes.tables.table import MAX_POSITIONS, Cell, Lines, Table


class Prediction(NamedTuple):
    table: Table
    rows: Lines  # in the image's own pixels
    columns: Lines


def predict(model: Network, pixels: Tensor, page: Page, beam: int) -> Prediction:
    """The outer cells reach to the image's edges, so that every text in it lands in a cell."""
    split = model.split(pixels[None], [page])
    rows, columns = _within_limit(split.profiles[0], model.narrowest)
    header, embeddings = model.embed(split, [page], [rows], [columns])
    with torch.autocast(pixels.device.type, enabled=False):
        cells = decoding.search(
            Guide(model.merger, embeddings[0]), (len(rows) - 1, len(columns) - 1), beam, model.is_local
        )
    # In HTML no cell reaches from the header into the body.
    crossed = [line for cell in cells for line in range(cell.top + 1, cell.bottom)]
    header[0, crossed] = -torch.inf
    rows[[0, -1]], columns[[0, -1]] = (0, page.size[0]), (0, page.size[1])
    table, rows, columns = _without_unused_lines(Table(cells, int(header[0].argmax())), *page.in_image(rows, columns))
    return Prediction(table._replace(cells=filled(table.cells, rows, columns, page.texts)), rows, columns)


def _within_limit(profiles: Sequence[NDArray[np.float32]], narrowest: int) -> list[Lines]:
    """An untrained splitter, or a photograph, may give any number of lines. The faintest go."""
    lines = [splitter.closed_lines(profile, narrowest) for profile in profiles]
    while (len(lines[0]) - 1) * (len(lines[1]) - 1) > MAX_POSITIONS:
        axis = int(len(lines[1]) > len(lines[0]))
        lines[axis] = np.delete(lines[axis], 1 + profiles[axis][lines[axis][1:-1]].argmin())
    return lines


def _without_unused_lines(table: Table, rows: Lines, columns: Lines) -> Prediction:
    """A line that the merger has undone all along would otherwise stay, as a row or column of nothing but spans."""
    spans = np.array([cell[:4] for cell in table.cells])
    used_rows, used_columns = np.unique(spans[:, ::2]), np.unique(spans[:, 1::2])
    spans[:, ::2], spans[:, 1::2] = used_rows.searchsorted(spans[:, ::2]), used_columns.searchsorted(spans[:, 1::2])
    cells = [Cell(*span)._replace(markup=cell.markup) for span, cell in zip(spans.tolist(), table.cells, strict=True)]
    return Prediction(Table(cells, int(used_rows.searchsorted(table.header))), rows[used_rows], columns[used_columns])
