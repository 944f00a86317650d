"""Evaluation: a map over each sample once, a reduction to scores, and the record of the best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.data.seeding import key_for, mix, seed_all
from onward.engine.buffers import Buffers
from onward.engine.terms import takes_step
from onward.engine.timeline import Leg, Timeline
from onward.errors import OnwardError
from onward.measures import Mean, Sum, divide
from onward.picture import Picture
from onward.plan import Eval
from onward.run.journal import Journal


def evaluate(timeline: Timeline, leg: Leg, evaluation: Eval, done: int, journal: Journal) -> dict[str, Any]:
    """Scores by their name in the log. Training goes on as if this had not run."""
    hardware, feed, state = timeline.hardware, leg.evals[evaluation], leg.stage.state
    step = [leg.step_on_device(done - 1, hardware.device)] if takes_step(evaluation.measure) else []
    key = key_for(timeline.settings.seed, "eval", evaluation.name)
    gathered = _Gathered(hardware.widest)
    before = Buffers(state).snapshot()
    with timeline.holdings.evaluating(), journal.task(evaluation.name, feed.first.size) as advance:
        for number, pieces in enumerate(feed.read({evaluation.name: 0}, None)):
            for piece in pieces:
                seed_all(mix(mix(key, number), piece.start), hardware.device)
                with hardware.autocast():
                    gathered.add(evaluation.measure(state, feed.on_device(piece), *step), piece.size)
                advance(piece.size)
        if not gathered.parts:
            raise OnwardError(f"The eval {evaluation.name!r} measured nothing. Check that its data is not empty.")
        seed_all(key, hardware.device)
        results = gathered.results()
        if evaluation.reduce is None and (rows := [n for n, part in gathered.parts.items() if isinstance(part, list)]):
            raise OnwardError(
                f"The metric {rows[0]!r} has a value per sample. Wrap it in onward.Mean, or give reduce=."
            )
        scores = results if evaluation.reduce is None else evaluation.reduce(results)
    Buffers.restore(before)
    return {f"{evaluation.name}/{name}": _plain(name, score) for name, score in _named(scores, "score").items()}


def _named(result: Any, default: str) -> Mapping[str, Any]:
    return result if isinstance(result, Mapping) else {default: result}


def _plain(name: str, score: Any) -> Any:
    if isinstance(score, Picture):
        return score
    try:
        return torch.as_tensor(score, dtype=torch.float64, device="cpu").tolist()
    except (TypeError, ValueError, RuntimeError):
        raise OnwardError(f"The score {name!r} is a {type(score).__name__}, not numbers or a Picture.") from None


class _Gathered:
    """By name: a total and a count for what is averaged, a total alone for a sum, a list for rows."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.parts: dict[str, Any] = {}

    def add(self, result: Any, samples: int) -> None:
        for name, value in _named(result, "loss").items():
            if isinstance(value, int | float | np.number | np.ndarray):
                value = torch.as_tensor(value)
            if isinstance(value, Tensor) and not value.ndim:
                value = Mean(value)
            if isinstance(value, Mean):
                total, count = self.parts.get(name, (0, 0))
                if value.count is None:
                    self.parts[name] = (total + value.total.to(self.dtype) * samples, count + samples)
                else:
                    counted = value.count.to(self.dtype) if isinstance(value.count, Tensor) else value.count
                    self.parts[name] = (total + value.total.to(self.dtype), count + counted)
            elif isinstance(value, Sum):
                dtype = self.dtype if value.total.is_floating_point() else torch.int64
                self.parts[name] = self.parts.get(name, 0) + value.total.to(dtype)
            elif isinstance(value, Tensor | list | tuple):
                self.parts.setdefault(name, []).append(value.cpu() if isinstance(value, Tensor) else value)
            else:
                raise OnwardError(f"The metric {name!r} is a {type(value).__name__}. Return a Mean, a Sum or a tensor.")

    def results(self) -> dict[str, Any]:
        results = {}
        for name, part in self.parts.items():
            if not isinstance(part, list):
                results[name] = (divide(*part) if isinstance(part, tuple) else part).cpu()
            elif all(isinstance(rows, Tensor) and rows.shape[1:] == part[0].shape[1:] for rows in part):
                results[name] = torch.cat(part)
            else:
                results[name] = [row for rows in part for row in rows]
        return results


@dataclass
class Best:
    """The best score so far, its step, and how many evaluations have not beaten it since."""

    score: float | None = None
    step: int | None = None
    stale: int = 0

    def consider(self, evaluation: Eval, scores: dict[str, Any], done: int) -> float:
        """Take note of an evaluation, and return its deciding score."""
        scores = {name.removeprefix(f"{evaluation.name}/"): score for name, score in scores.items()}
        numbers = [name for name, score in scores.items() if isinstance(score, float)]
        name = evaluation.monitor or (numbers[0] if len(numbers) == 1 else "loss" if evaluation.best == "min" else None)
        name = name and name.removeprefix(f"{evaluation.name}/")
        if name not in numbers:
            raise OnwardError(f"Say which score decides the best checkpoint: set monitor to one of {numbers}.")
        score, sign = scores[name], 1 if evaluation.best == "min" else -1
        if not math.isnan(score) and (self.score is None or sign * score < sign * self.score):
            self.score, self.step, self.stale = score, done, 0
        else:
            self.stale += 1
        return score
