"""A run's metrics, read in one pass and thinned to what a screen can show."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

MOST_POINTS = 600

_BYTES_AT_A_TIME = 2**22

Numbers = NDArray[np.float64]


class Curve(NamedTuple):
    """A value that was not finite is NaN."""

    steps: Numbers
    values: Numbers

    def thinned(self) -> dict[str, list[float | None]]:
        """Where there are too many points, the mean of each run of them, with its lowest and highest."""
        if len(self.steps) <= MOST_POINTS:
            return {"x": self.steps.tolist(), "y": _plain(self.values)}
        starts = np.linspace(0, len(self.steps), MOST_POINTS, endpoint=False).astype(int)
        counts, totals = (
            np.add.reduceat(v, starts) for v in (np.isfinite(self.values) * 1.0, np.nan_to_num(self.values))
        )
        return {
            "x": self.steps[np.append(starts[1:], len(self.steps)) - 1].tolist(),
            "y": _plain(totals / np.where(counts > 0, counts, np.nan)),
            "low": _plain(np.fmin.reduceat(self.values, starts)),
            "high": _plain(np.fmax.reduceat(self.values, starts)),
        }


def _plain(values: Numbers) -> list[float | None]:
    return [float(f"{value:.6g}") if np.isfinite(value) else None for value in values]


def curves_of(run: Path) -> dict[str, Curve]:
    """Of each metric that is a number."""
    parts: dict[str, list[tuple[Numbers, Numbers]]] = defaultdict(list)
    for rows in _rows(run / "metrics.jsonl"):
        alike = defaultdict(list)
        for row in rows:
            alike[tuple(row)].append(row)
        for names, group in alike.items():
            columns = dict(zip(names, _table(group).T, strict=True))
            for name in (name for name in names if name != "step" and not isinstance(group[0][name], list)):
                parts[name].append((columns["step"], columns[name]))
    curves = {}
    for name, found in parts.items():
        steps, values = (np.concatenate(column) for column in zip(*found, strict=True))
        order = np.argsort(steps, kind="stable")
        curves[name] = Curve(steps[order], values[order])
    return curves


def _table(rows: list[dict[str, Any]]) -> Numbers:
    values = list(chain.from_iterable(map(dict.values, rows)))
    if any(isinstance(value, list) for value in rows[0].values()):
        values = [None if isinstance(value, list) else value for value in values]
    return np.array(values, np.float64).reshape(len(rows), -1)


def _rows(path: Path) -> Iterator[list[dict[str, Any]]]:
    """A line that is still being written, or that a crash has damaged, is passed over."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        while lines := file.readlines(_BYTES_AT_A_TIME):
            try:
                rows = from_json(b"[%s]" % b",".join(lines))
            except ValueError:
                rows = []
                for line in lines:
                    with contextlib.suppress(ValueError):
                        rows.append(from_json(line))
            yield [row for row in rows if isinstance(row, dict) and "step" in row]
