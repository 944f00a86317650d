"""From each table's prediction to the scores of a data set."""

import numpy as np
from numpy.typing import NDArray

from onward.recipes.tables import adjacency
from onward.recipes.tables.store import Record
from onward.recipes.tables.table import Table
from onward.recipes.tables.teds import teds

_TEDS, _TEDS_STRUCTURE, _HAS_SPANS, _COMPLICATED = range(3, 7)


def row_of(record: Record, predicted: Table | None, blanks: bool = True) -> list[float]:
    """The three counts of adjacency, the two kinds of TEDS, and the groups that the table is in."""
    has_spans = any(cell.is_spanning for cell in record.truth.table.cells) if record.truth else np.nan
    if not (record.truth and predicted):
        return [0, 0, 0, 0, 0, has_spans, record.complicated]
    table, _, html = record.truth
    similarities = teds(html or table.html(), predicted.html())
    return [*adjacency.counts(table, predicted, blanks), *similarities, has_spans, record.complicated]


def summary(rows: NDArray[np.float64]) -> dict[str, float]:
    scores = adjacency.macro(rows) | {f"micro/{name}": score for name, score in adjacency.micro(rows).items()}
    scores |= {"teds": rows[:, _TEDS].mean(), "teds_structure": rows[:, _TEDS_STRUCTURE].mean(), "tables": len(rows)}
    for group, column, value in (("spans", _HAS_SPANS, 1), ("no_spans", _HAS_SPANS, 0), ("comp", _COMPLICATED, 1)):
        if len(members := rows[rows[:, column] == value]):
            own = {"f1": adjacency.macro(members)["f1"], "teds": members[:, _TEDS].mean(), "tables": len(members)}
            scores |= {f"{group}/{name}": score for name, score in own.items()}
    return scores
