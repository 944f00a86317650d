"""Putting the given text boxes into the cells of a grid."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from onward.recipes.tables.table import Cell, Lines, Text


def owners(spans: NDArray[np.int64], rows: Lines, columns: Lines, texts: Sequence[Text]) -> NDArray[np.int64]:
    """For each text, which of the spans (top, left, bottom, right) it overlaps most, or −1 if it overlaps none."""
    boxes = np.array([text.box for text in texts], np.float32).reshape(-1, 4, 1)
    boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + 0.01)  # a dash may have no height
    top, bottom, left, right = *rows[spans[:, ::2]].T, *columns[spans[:, 1::2]].T
    found = np.full(len(texts), -1)
    for start in range(0, len(texts), 256):
        x0, y0, x1, y1 = boxes[start : start + 256].swapaxes(0, 1)
        areas = (np.minimum(x1, right) - np.maximum(x0, left)).clip(0)
        areas *= (np.minimum(y1, bottom) - np.maximum(y0, top)).clip(0)
        found[start : start + 256] = np.where(areas.max(1) > 0, areas.argmax(1), -1)
    return found


def filled(cells: Sequence[Cell], rows: Lines, columns: Lines, texts: Sequence[Text]) -> list[Cell]:
    """The cells, each with the texts that overlap it most. One that gets none keeps its markup."""
    own: list[list[Text]] = [[] for _ in cells]
    for text, owner in zip(texts, owners(np.array([cell[:4] for cell in cells]), rows, columns, texts), strict=True):
        if owner >= 0:
            own[owner].append(text)
    return [cell._replace(markup=_joined(texts)) if texts else cell for cell, texts in zip(cells, own, strict=True)]


def _joined(texts: Sequence[Text]) -> str:
    """Line by line, and from left to right within one."""
    lines: list[list[Text]] = []
    for text in sorted(texts, key=lambda text: text.box[1]):
        _, top, _, bottom = text.box
        last = max(lines[-1], key=lambda other: other.box[3]).box if lines else None
        if last and min(bottom, last[3]) - top >= min(bottom - top, last[3] - last[1]) / 2:
            lines[-1].append(text)
        else:
            lines.append([text])
    joined = ""
    for text in (text for line in lines for text in sorted(line)):
        joined += " " * bool(joined[-1:].strip() and text.markup[:1].strip()) + text.markup
    return joined
