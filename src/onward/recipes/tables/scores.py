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
    if not (record.truth and predicted):
        return [0, 0, 0, 0, 0, False, record.complicated]
    table, _, html = record.truth
    groups = any(cell.is_spanning for cell in table.cells), record.complicated
    return [*adjacency.counts(table, predicted, blanks), *teds(html or table.html(), predicted.html()), *groups]


def summary(rows: NDArray[np.float64]) -> dict[str, float]:
    scores = adjacency.macro(rows) | {f"micro/{name}": score for name, score in adjacency.micro(rows).items()}
    scores |= {"teds": rows[:, _TEDS].mean(), "teds_structure": rows[:, _TEDS_STRUCTURE].mean(), "tables": len(rows)}
    spans, complicated = rows[:, _HAS_SPANS] > 0, rows[:, _COMPLICATED] > 0
    for group, members in (("spans", rows[spans]), ("no_spans", rows[~spans]), ("comp", rows[complicated])):
        if len(members):
            own = {"f1": adjacency.macro(members)["f1"], "teds": members[:, _TEDS].mean(), "tables": len(members)}
            scores |= {f"{group}/{name}": score for name, score in own.items()}
    return scores
