"""The record of the best evaluation."""

import math
from dataclasses import dataclass
from typing import Any

from onward.errors import OnwardError
from onward.plan import Eval


@dataclass
class Best:
    """The best score so far, its step, and how many evaluations have not beaten it since."""

    score: float | None = None
    step: int | None = None
    stale: int = 0
    measure: str | None = None  # a later stage may be judged by another

    def consider(self, evaluation: Eval, scores: dict[str, Any], done: int) -> float:
        """Take note of an evaluation, and return its deciding score."""
        scores = {name.removeprefix(f"{evaluation.name}/"): score for name, score in scores.items()}
        numbers = [name for name, score in scores.items() if isinstance(score, float)]
        losses = [name for name in ("total", "loss") if name in numbers and evaluation.best == "min"]
        implied = numbers if len(numbers) == 1 else losses
        name = (evaluation.monitor or next(iter(implied), "")).removeprefix(f"{evaluation.name}/")
        if name not in numbers:
            problem = f"There is no score {name!r}" if name else "Say which score decides the best checkpoint"
            raise OnwardError(f"{problem}: set monitor to one of {numbers}.")
        if (measure := f"{evaluation.best} {evaluation.name}/{name}") != self.measure:
            self.score, self.stale, self.measure = None, 0, measure
        score, sign = scores[name], 1 if evaluation.best == "min" else -1
        if sign * score < math.inf and (self.score is None or sign * score < sign * self.score):
            self.score, self.step, self.stale = score, done, 0
        else:
            self.stale += 1
        return score
