"""`sweep.json`: the points that a sweep has tried, by number, and how they are ranked. It holds no other setting."""

import contextlib
import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from onward.errors import OnwardError
from onward.run.files import file_name, write_text
from onward.run.summary import Summary
from onward.sweep.space import Point


class Score(NamedTuple):
    name: str
    best: str
    value: float


class Outcome(NamedTuple):
    """Of one point, over its seeds."""

    number: int
    point: Point
    states: list[str]
    scores: list[Score]  # of the runs that have finished

    @property
    def mean(self) -> float:
        return statistics.fmean(score.value for score in self.scores)

    @property
    def loss(self) -> float | None:
        """Lower is better, and a failure is the worst. None while some seed is still to come."""
        if "failed" in self.states or (self.scores and not math.isfinite(self.mean)):
            return math.inf
        if len(self.scores) < len(self.states):
            return None
        return self.mean if self.scores[0].best == "min" else -self.mean


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "sweep.json"

    def read(self) -> dict[str, Any]:
        try:
            return json.loads(self.path.read_bytes()) if self.path.exists() else {"points": {}}
        except ValueError:
            raise OnwardError(f"{self.path} is damaged. Restore it, or sweep into another folder.") from None

    @contextlib.contextmanager
    def changing(self) -> Iterator[dict[str, Any]]:
        with FileLock(self.folder / ".sweep.lock"):
            yield (content := self.read())
            write_text(self.path, json.dumps(content, indent=1))

    def run_of(self, number: int, point: Point, repeat: int) -> Path:
        label = file_name("-".join(f"{key.rpartition('.')[2]}-{value}" for key, value in point.items()))[:60]
        return self.folder / "-".join(filter(None, [f"{number:03d}", label, f"repeat{repeat}" * bool(repeat)]))

    def outcomes(self) -> list[Outcome]:
        content, outcomes = self.read(), []
        for number, point in content["points"].items():
            runs = [Summary(self.run_of(int(number), point, repeat)) for repeat in range(content["seeds"])]
            states = [run.state if run.path.exists() else "waiting" for run in runs]
            scores = [_score(run, content) for run, state in zip(runs, states, strict=True) if state == "finished"]
            outcomes.append(Outcome(int(number), point, states, scores))
        return outcomes


def _score(run: Summary, content: dict[str, Any]) -> Score:
    if run.best and not content["score"]:
        return Score(run.best[1], run.best[0], run.best[2])
    name, latest = content["score"] or "loss", run.meta["latest"]
    if not isinstance(latest.get(name), int | float):
        known = [key for key, value in latest.items() if isinstance(value, int | float) and "time/" not in key]
        raise OnwardError(
            f"{run.path} has no score {name!r} to rank by. Run the sweep again with --best min or max, and --score one "
            f"of {', '.join(known)}."
        )
    return Score(name, content["best"] or "min", latest[name])
