"""Evaluation: a map over each sample once, then a reduction to scores."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from onward.cluster.watch import pulse
from onward.data.feed import Feed, Piece, Place
from onward.data.seeding import key_for, mix, seed_all
from onward.engine.buffers import Buffers, restore
from onward.engine.crew import Crew
from onward.engine.gathering import Gathered, named
from onward.engine.memory import TooLarge, retriable, shrink
from onward.engine.terms import takes_step, total_name
from onward.engine.timeline import Leg
from onward.errors import OnwardError
from onward.picture import Picture
from onward.plan import Eval
from onward.run.journal import Journal


def evaluate(
    crew: Crew, leg: Leg, evaluation: Eval, done: int, trained: Mapping[str, Sequence[str]], journal: Journal
) -> dict[str, Any]:
    """Scores by their name in the log. Training goes on as if this had not run.

    `trained` names each phase's trained terms, so that a loss that serves as the metric gets its total here too.
    """
    hardware, key = crew.timeline.hardware, _key(leg, evaluation)
    gathered = Gathered(hardware.widest)

    def conclude(everyones: list[Gathered]) -> dict[str, Any]:
        for other in everyones[1:]:
            gathered.merge(other)
        seed_all(key, hardware.device)
        phases = [
            p for p, phase in leg.phases.items() if inspect.unwrap(phase.loss) == inspect.unwrap(evaluation.measure)
        ]
        with pulse.patient():
            return _scores(evaluation, gathered, trained.get(phases[0], ()) if phases else ())

    before = Buffers(leg.stage.state).snapshot()
    with crew.with_one_model(), crew.timeline.holdings.evaluating():
        with journal.task(evaluation.name, leg.evals[evaluation].first.size) as advance:
            for number, piece, result in measured(crew, leg, evaluation, done):
                gathered.add(result, piece.size, (number, piece.start))
                advance(piece.size * crew.world.size)
        everyones = crew.world.collect(gathered.on_cpu())
        scores = crew.world.from_leader(lambda: conclude(everyones))
    restore(before)
    return scores


def _key(leg: Leg, evaluation: Eval) -> int:
    return key_for(leg.settings.seed, "eval", evaluation.name)


def measured(crew: Crew, leg: Leg, evaluation: Eval, done: int) -> Generator[tuple[int, Piece, Any], None, None]:
    """This process's pieces, each after the number of its batch and before its result."""
    hardware, feed, key = crew.timeline.hardware, leg.evals[evaluation], _key(leg, evaluation)
    step = [leg.step_on_device(done - 1, hardware.device)] if takes_step(evaluation.measure) else []

    def measure(piece: Piece, number: int) -> Any:
        pulse.beat()
        seed_all(mix(mix(key, number), piece.start), hardware.device)
        with retriable(), hardware.autocast():
            return crew.call(partial(evaluation.measure, leg.stage.state, feed.on_device(piece), *step))

    for number, pieces in _own_batches(crew, feed):
        for piece, result in _retried(measure, feed, pieces, number, retries=not crew.shards):
            if piece.share:
                yield number, piece, result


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


def _retried(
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


def _scores(evaluation: Eval, gathered: Gathered, trained: Sequence[str]) -> dict[str, Any]:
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
    return {f"{evaluation.name}/{name}": _plain(name, score) for name, score in named(scores, "score").items()}


def _plain(name: str, score: Any) -> Any:
    if isinstance(score, Picture):
        return score
    try:
        return torch.as_tensor(score, dtype=torch.float64, device="cpu").tolist()
    except (TypeError, ValueError, RuntimeError):
        raise OnwardError(f"The score {name!r} is a {type(score).__name__}, not numbers or a Picture.") from None
