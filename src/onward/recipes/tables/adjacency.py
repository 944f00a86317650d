"""SciTSR's score: which texts are neighbours."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from onward.recipes.tables.table import Table, plain

RIGHT, BELOW = 1, 2

#: From which text, to which, in which direction, and past how many blank positions.
Relation = tuple[str, str, int, int]

_WITHOUT_SPACE = str.maketrans("", "", " \t\r\n")


def compared(markup: str) -> str:
    return plain(markup).translate(_WITHOUT_SPACE).upper()


def relations(table: Table) -> Iterator[Relation]:
    texts, layout, seen = [*(compared(cell.markup) for cell in table.cells), ""], table.layout(), set()
    for direction, lines in ((RIGHT, layout), (BELOW, layout.T)):
        for line in lines.tolist():
            last, blanks = None, 0
            for cell in line:
                if not texts[cell]:
                    blanks += 1
                    continue
                if last is not None and last != cell and (last, cell) not in seen:
                    seen.add((last, cell))
                    yield texts[last], texts[cell], direction, blanks
                last, blanks = cell, 0


def counts(truth: Table, predicted: Table, blanks: bool = True) -> tuple[int, int, int]:
    """The relations that match, those predicted and the true ones. With `blanks`, the skipped positions must agree."""
    true, found = (Counter(relation[: 3 + blanks] for relation in relations(table)) for table in (truth, predicted))
    return (true & found).total(), found.total(), true.total()


def macro(rows: NDArray[np.float64]) -> dict[str, float]:
    """From each table's `counts`: the mean precision, the mean recall, and the F1 of those two. 0/0 is 0."""
    precision, recall = (rows[:, :1] / rows[:, 1:3].clip(1)).mean(0).tolist()
    return {"f1": 2 * precision * recall / (precision + recall or 1), "precision": precision, "recall": recall}


def micro(rows: NDArray[np.float64]) -> dict[str, float]:
    return macro(rows.sum(0, keepdims=True))
