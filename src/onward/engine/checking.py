"""`onward check`: all that a run will read, and a few of its steps, with nothing kept."""

import contextlib
import itertools
import math
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from rich.filesize import decimal
from torch import Tensor, nn

from onward.cluster.placement import Placement
from onward.cluster.signals import Requests
from onward.cluster.world import World
from onward.data.audit import problems_in
from onward.engine.crew import Crew, arranged
from onward.engine.evaluation import measured
from onward.engine.first_weights import FirstWeights
from onward.engine.hardware import Hardware
from onward.engine.memory import Remembered
from onward.engine.meter import Meter
from onward.engine.step import Stepper
from onward.engine.tiers import Tiers
from onward.engine.timeline import Leg, Timeline
from onward.errors import BadFiles, OnwardError
from onward.recipe import Recipe
from onward.run.journal import Journal, brief
from onward.run.packing import pack
from onward.run.summary import duration, table
from onward.trained import first_state

_SECONDS_TO_TIME, _MOST_SECONDS = 2, 20


def check(recipe: Recipe, weights: Path | None, journal: Journal) -> Iterator[str]:
    """The lines of the report. It is of one process, taking eager steps."""
    hardware, world = Hardware.choose(recipe, Placement()), World()
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(hardware.configured(recipe))
        timeline = Timeline(recipe.stages(first_state(recipe)), recipe, hardware, world)
        timeline.require_savable()
        cleanup.enter_context(hardware.suited_to(timeline.holdings.parameters.values()))
        yield from dict.fromkeys(note for leg in timeline.legs for note in leg.stage.notes)
        yield from _read_everything(timeline, journal)

        FirstWeights(weights, needed=True).apply(timeline, world, journal)
        yield f"\n{_parameters(timeline)}\n"
        crew = cleanup.enter_context(arranged(timeline, world, Requests(recipe.save_minutes)))
        memory = Remembered(Path(cleanup.enter_context(tempfile.TemporaryDirectory())), {}, 0, writes=False)
        training = evaluating = 0.0
        for leg in timeline.legs:
            seconds, losses = _try_steps(leg, crew, memory, journal)
            yield f"{leg.prefix.replace('/', ': ')}{1000 * seconds:,.1f} ms a step, beginning with {losses}"
            training += seconds * (leg.stop - leg.start)
            evaluating += _try_evals(leg, crew)

        yield f"Memory: {_peak_bytes(hardware) / 1e9:.1f} GB at the peak, on {hardware.name}."
        yield f"A checkpoint: {decimal(_checkpoint_bytes(timeline))}. {recipe.keep} are kept, and the best."
        yield (
            f"Expected: {duration(training)} for {timeline.steps:,} steps"
            + f", and {duration(evaluating)} for the evals' passes" * bool(evaluating)
            + ", on one process and without compiling."
        )


def _read_everything(timeline: Timeline, journal: Journal) -> Iterator[str]:
    feeds = [feed for leg in timeline.legs for feed in (leg.feed, *leg.evals.values())]
    sources = {id(source.stream.dataset): source for feed in feeds for source in feed.sources.values()}
    problems: dict[str, None] = {}
    for source in sources.values():
        with journal.task(source.name, source.size) as advance:
            count, found = problems_in(source, timeline.hardware.workers, advance)
        problems |= dict.fromkeys(found)
        yield f"Read {count:,} samples of {source.name!r}." if count else f"{source.name!r} has no end, so is not read."
    if problems:
        raise BadFiles(list(problems), f"{len(problems):,} sample{'s' * (len(problems) > 1)} cannot be loaded.")


def _parameters(timeline: Timeline) -> str:
    rows, trained = [("State", "Parameters", "Trained")], {id(p) for p in timeline.optimized if p.requires_grad}
    for name, entry in timeline.holdings.entries.items():
        own = list(entry.parameters()) if isinstance(entry, nn.Module) else [entry] * isinstance(entry, Tensor)
        counts = (sum(p.numel() for p in own if wanted or id(p) in trained) for wanted in (True, False))
        rows += [(name, *(f"{count:,}" for count in counts))] * bool(own)  # type: ignore[list-item]
    return table(rows)


def _try_steps(leg: Leg, crew: Crew, memory: Remembered, journal: Journal) -> tuple[float, str]:
    """The seconds of a step, and the first losses. If there is time, each lazy phase gets its share of the steps."""
    stepper, meter = Stepper(leg, crew, Tiers("this is a trial", journal), memory), Meter(crew.timeline, journal)
    cycle, marks, first = math.lcm(*(phase.every for phase in leg.stage.phases)), [time.perf_counter()], {}
    with contextlib.closing(leg.feed.read(leg.positions, leg.stop - leg.start)) as batches:
        for timed, pieces in enumerate(batches):
            stepper.take(pieces, leg.start + timed, meter)
            if not timed:
                first = meter.read(None)
            _wait_for(crew.timeline.hardware)
            marks.append(time.perf_counter())
            if marks[-1] - marks[1] > (_MOST_SECONDS if timed % cycle else _SECONDS_TO_TIME):
                break
    if any(key.endswith("skipped") for key in first) and crew.timeline.hardware.precision != "fp16":
        raise OnwardError("The trial step was skipped, for the reason above. Check the data and the loss.")
    marks = marks[len(marks) > 2 :]  # the first step also starts things up
    losses = {key: value for key, value in first.items() if key.rpartition("/")[2] in ("loss", "total")}
    return (marks[-1] - marks[0]) / (len(marks) - 1), brief(losses) or "a loss scale that is too high"


def _try_evals(leg: Leg, crew: Crew) -> float:
    """The seconds of all the stage's evaluations, judging by the first two batches of each."""
    seconds = 0.0
    for evaluation, feed in leg.evals.items():
        with (
            crew.timeline.holdings.evaluating(),
            contextlib.closing(measured(crew, leg, evaluation, leg.stop)) as results,
        ):
            began = time.perf_counter()
            samples = sum(piece.size for _, piece, _ in itertools.islice(results, 2))
            _wait_for(crew.timeline.hardware)
            once = (time.perf_counter() - began) * (feed.first.size or samples) / (samples or 1)
        every, steps = leg.interval(evaluation), leg.stop - leg.start
        epochs = leg.epochs_at(leg.stop) - leg.epochs_at(leg.start)
        seconds += once * max(1, math.ceil(steps / every) if isinstance(every, int) else epochs * (every == "epoch"))
    return seconds


def _wait_for(hardware: Hardware) -> None:
    if hardware.device.type != "cpu":
        torch.accelerator.synchronize()


def _peak_bytes(hardware: Hardware) -> int:
    if hardware.device.type != "cpu":
        return hardware.memory_bytes()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _checkpoint_bytes(timeline: Timeline) -> int:
    sizes: list[int] = []
    state = timeline.holdings.state_dict(), [driver.state_dict() for driver in timeline.drivers.values()]
    pack(state, lambda _, tensor: sizes.append(tensor.nbytes))
    return sum(sizes)
