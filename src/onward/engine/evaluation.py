"""Evaluation: a map over each sample once, then a reduction to scores."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.cluster.watch import pulse
from onward.data.batches import to_device
from onward.data.feed import Feed, Piece, Place
from onward.data.seeding import key_for, mix, seed_all
from onward.engine.buffers import Buffers, restore
from onward.engine.crew import Crew
from onward.engine.memory import TooLarge, retriable, shrink
from onward.engine.terms import takes_step, total_name
from onward.engine.timeline import Leg
from onward.errors import OnwardError
from onward.measures import Mean, Sum, divide
from onward.picture import Picture
from onward.plan import Eval
from onward.run.journal import Journal

_CPU = torch.device("cpu")


def evaluate(
    crew: Crew, leg: Leg, evaluation: Eval, done: int, trained: Mapping[str, Sequence[str]], journal: Journal
) -> dict[str, Any]:
    """Scores by their name in the log. Training goes on as if this had not run.

    `trained` names each phase's trained terms, so that a loss that serves as the metric gets its total here too.
    """
    hardware, state = crew.timeline.hardware, leg.stage.state
    step = [leg.step_on_device(done - 1, hardware.device)] if takes_step(evaluation.measure) else []
    key = key_for(leg.settings.seed, "eval", evaluation.name)
    gathered, feed = _Gathered(hardware.widest), leg.evals[evaluation]

    def measure(piece: Piece, number: int) -> Any:
        pulse.beat()
        seed_all(mix(mix(key, number), piece.start), hardware.device)
        with retriable(), hardware.autocast():
            return crew.call(partial(evaluation.measure, state, feed.on_device(piece), *step))

    def conclude(everyones: list[_Gathered]) -> dict[str, Any]:
        for other in everyones[1:]:
            gathered.merge(other)
        seed_all(key, hardware.device)
        phases = [
            p for p, phase in leg.phases.items() if inspect.unwrap(phase.loss) == inspect.unwrap(evaluation.measure)
        ]
        with pulse.patient():
            return _scores(evaluation, gathered, trained.get(phases[0], ()) if phases else ())

    before = Buffers(state).snapshot()
    with crew.with_one_model(), crew.timeline.holdings.evaluating():
        with journal.task(evaluation.name, feed.first.size) as advance:
            for number, pieces in _own_batches(crew, feed):
                for piece, result in _measured(measure, feed, pieces, number, retries=not crew.shards):
                    if piece.share:
                        gathered.add(result, piece.size, (number, piece.start))
                        advance(piece.size * crew.world.size)
        everyones = crew.world.collect(gathered.on_cpu())
        scores = crew.world.from_leader(lambda: conclude(everyones))
    restore(before)
    return scores


def _own_batches(crew: Crew, feed: Feed) -> Iterator[tuple[int, list[Piece]]]:
    """Whole batches go to the processes in turn, so each sample counts once and nothing is padded."""
    world, starts = crew.world, {feed.first.name: 0}
    spare = None
    if crew.shards:  # every process must make equally many passes, so it may need a batch whose result is dropped
        with contextlib.closing(feed.read(starts, None)) as batches:
            spare = [piece._replace(share=0) for piece in next(batches, [])]
    with contextlib.closing(feed.read(starts, None, deal=Place(world.rank, world.size))) as batches:
        for number in itertools.count(world.rank, world.size):
            pieces = next(batches, None)
            if not (any(world.gather(pieces is not None)) if spare else pieces):
                return
            own = pieces or []
            yield number, own + spare[:1] * (feed.rounds - len(own)) if spare else own


def _measured(
    measure: Callable[[Piece, int], Any], feed: Feed, pieces: list[Piece], number: int, retries: bool
) -> list[tuple[Piece, Any]]:
    while True:
        try:
            return [(piece, measure(piece, number)) for piece in pieces]
        except TooLarge as error:
            cause = str(error)
        if not retries:
            raise OnwardError(f"Out of memory in the eval {feed.first.name!r} ({cause}). Lower its batch size.")
        shrink(feed, cause)
        pieces = feed.recut(pieces)


def _scores(evaluation: Eval, gathered: "_Gathered", trained: Sequence[str]) -> dict[str, Any]:
    if not gathered.parts:
        raise OnwardError(f"The eval {evaluation.name!r} measured nothing. Check that its data is not empty.")
    scores: Any = gathered.results()
    if trained and all(name in gathered.weights for name in trained):
        total = sum(scores[name] * gathered.weights[name] for name in trained)
        scores = {total_name(scores, trained): total} | scores
    if evaluation.reduce is not None:
        scores = evaluation.reduce(scores)
    elif rows := [name for name, part in gathered.parts.items() if isinstance(part, list)]:
        raise OnwardError(f"The metric {rows[0]!r} has a value per sample. Wrap it in onward.Mean, or give reduce=.")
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
    """By name: a total and a count for what is averaged, a total alone for a sum, and rows with their place."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.parts: dict[str, Any] = {}
        self.weights: dict[str, Any] = {}

    def add(self, result: Any, samples: int, place: tuple[int, int]) -> None:
        for name, value in _named(result, "loss").items():
            if isinstance(value, int | float | np.number | np.ndarray):
                value = torch.as_tensor(value)
            if isinstance(value, Tensor) and not value.ndim:
                value = Mean(value)
            if isinstance(value, Mean):
                total, count = value.total.to(self.dtype), value.count
                count = count.to(self.dtype) if isinstance(count, Tensor) else count
                self._join(name, (total * samples, samples) if count is None else (total, count))
                self.weights[name] = 1 if value.weight is None else value.weight
            elif isinstance(value, Sum):
                self._join(name, value.total.to(self.dtype if value.total.is_floating_point() else torch.int64))
            elif isinstance(value, Tensor | list | tuple):
                self._join(name, [(place, to_device(value, _CPU, copy=True))])
            else:
                raise OnwardError(f"The metric {name!r} is a {type(value).__name__}. Return a Mean, a Sum or a tensor.")

    def _join(self, name: str, part: Any) -> None:
        if name not in self.parts:
            self.parts[name] = part
        elif isinstance(part, list):
            self.parts[name] += part
        elif isinstance(part, tuple):
            self.parts[name] = self.parts[name][0] + part[0], self.parts[name][1] + part[1]
        else:
            self.parts[name] = self.parts[name] + part

    def merge(self, other: "_Gathered") -> None:
        for name, part in other.parts.items():
            self._join(name, part)

    def on_cpu(self) -> "_Gathered":
        def moved(value: Any) -> Any:
            return (
                value.cpu()
                if isinstance(value, Tensor)
                else tuple(map(moved, value))
                if type(value) is tuple
                else value
            )

        self.parts = {name: moved(part) for name, part in self.parts.items()}
        self.weights = {name: moved(weight) for name, weight in self.weights.items()}
        return self

    def results(self) -> dict[str, Any]:
        results = {}
        for name, part in self.parts.items():
            if not isinstance(part, list):
                results[name] = divide(*part) if isinstance(part, tuple) else part
                continue
            batches = [rows for _, rows in sorted(part, key=lambda placed: placed[0])]
            regular = all(isinstance(rows, Tensor) and rows.shape[1:] == batches[0].shape[1:] for rows in batches)
            results[name] = torch.cat(batches) if regular else [row for rows in batches for row in rows]
        return results
