"""Stages and settings resolved into one line of steps: who runs when, on which samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import OneCycleLR

from onward.cluster.world import World
from onward.data.feed import Feed, Place, open_in_order, open_source
from onward.data.seeding import key_for, mix, seed_all
from onward.data.source import Source
from onward.engine.driver import Driver
from onward.engine.hardware import Hardware
from onward.engine.state import Holdings
from onward.errors import OnwardError
from onward.plan import Eval, Phase, Stage, Step
from onward.run.packing import pack
from onward.settings import LENGTHS, Settings

DEFAULT_EVAL_EVERY = 1000


@dataclass(eq=False)
class Leg:
    """A stage in its place: steps `start` to `stop`, with each stream beginning at its `positions` entry."""

    stage: Stage
    prefix: str
    feed: Feed
    phases: dict[str, Phase]  # by prefix in the log
    evals: dict[Eval, Feed]
    positions: dict[str, int]
    start: int
    stop: int
    planned: int  # the steps that `fraction` is a part of: more than are taken, if the run ends before later stages
    samples_before: int
    settings: Settings

    def positions_at(self, index: int) -> dict[str, int]:
        sources = self.feed.sources.items()
        return {name: self.positions[name] + (index - self.start) * source.batch_size for name, source in sources}

    def name_samples(self, index: int) -> str:
        positions = self.positions_at(index)
        return " and ".join(source.name_samples(positions[name]) for name, source in self.feed.sources.items())

    def samples_at(self, index: int) -> int:
        first, start = self.feed.first, self.positions[self.feed.first.name]
        position = start + (index - self.start) * first.batch_size
        return self.samples_before + first.samples_before(position) - first.samples_before(start)

    def epochs_at(self, index: int) -> int:
        first = self.feed.first
        return (self.positions[first.name] + (index - self.start) * first.batch_size) // first.size if first.size else 0

    def step_at(self, index: int) -> Step[float]:
        """The step with its schedule values. The generators are seeded, so a schedule may draw from them."""
        fraction = (index - self.start) / self.planned
        step: Step[float] = Step(index, self.samples_at(index), fraction, self.feed.first.mean_batch)
        seed_all(mix(key_for(self.settings.seed, "schedules"), index))
        for name, schedule in self.stage.schedules.items():
            step.values[name] = float(schedule(step))
        return step

    def step_on_device(self, index: int, device: torch.device) -> Step[Tensor]:
        step = self.step_at(index)
        counts = (torch.tensor(number, device=device) for number in (step.index, step.samples, step.fraction))
        values = {name: torch.tensor(value, device=device) for name, value in step.values.items()}
        return Step(*counts, step.batch_size, values)  # type: ignore[call-arg, arg-type]

    def interval(self, evaluation: Eval) -> int | str:
        by_epochs = self.settings.epochs or self.stage.epochs
        return evaluation.every or self.settings.eval_every or ("epoch" if by_epochs else DEFAULT_EVAL_EVERY)

    def evals_due(self, done: int) -> list[Eval]:
        def due(every: Any) -> bool:
            if every == "epoch":
                return self.epochs_at(done) > self.epochs_at(done - 1)
            return every != "end" and done % every == 0

        return [evaluation for evaluation in self.evals if done == self.stop or due(self.interval(evaluation))]


class Timeline:
    """Everything about a run that is known before it starts. Whatever cannot work is refused here."""

    def __init__(self, stages: Stage | Sequence[Stage], settings: Settings, hardware: Hardware, world: World) -> None:
        stages = stages if isinstance(stages, Sequence) else [stages]
        self.settings, self.hardware = settings, hardware
        self.place = Place(world.rank, world.size, in_step=settings.shard and world.size > 1)
        self.legs: list[Leg] = []
        self.drivers: dict[str, Driver] = {}
        if not stages or not all(isinstance(stage, Stage) for stage in stages):
            raise OnwardError("A run is one onward.Stage or a list of them.")
        for number, stage in enumerate(stages, 1):
            if not self._add(stage, f"stage{number}/" if len(stages) > 1 else "", last=number == len(stages)):
                break
        self.optimized = list({id(p): p for driver in self.drivers.values() for p in driver.parameters}.values())
        updates = [update for leg in self.legs for update in leg.stage.updates]
        self.holdings = Holdings([leg.stage.state for leg in self.legs], updates, self.optimized)
        self.steps = self.legs[-1].stop

    def require_savable(self) -> None:
        """What cannot be saved is refused now, not at the first checkpoint."""
        pack(self.holdings.state_dict(), lambda *_: None)
        pack({f"{key}optimizer": driver.state_dict() for key, driver in self.drivers.items()}, lambda *_: None)

    def driver(self, phase: Phase) -> Driver:
        return next(driver for driver in self.drivers.values() if driver.optimizer is phase.optimizer)

    def leg_at(self, done: int) -> Leg:
        """The stage that took the given step."""
        return next((leg for leg in self.legs if done <= leg.stop), self.legs[-1])

    def drivers_done_before(self, leg: Leg) -> set[Driver]:
        ahead = self.legs[self.legs.index(leg) :]
        return {*self.drivers.values()} - {self.driver(phase) for later in ahead for phase in later.stage.phases}

    def seen_by(self, driver: Driver, done: int) -> tuple[int, int]:
        """How many steps and epochs an optimizer has been through when the run stands at `done`."""
        legs = [leg for leg in self.legs if leg.start < done and driver in map(self.driver, leg.stage.phases)]
        steps = sum(min(leg.stop, done) - leg.start for leg in legs)
        return steps, sum(leg.epochs_at(min(leg.stop, done)) - leg.epochs_at(leg.start) for leg in legs)

    def _add(self, stage: Stage, prefix: str, last: bool) -> bool:
        """Append a stage, and say whether the run goes on after it."""
        settings, device, workers = self.settings, self.hardware.device, self.hardware.workers
        sources = {
            name: open_source(stream, name, settings.batch_size, settings.seed, device)
            for name, stream in stage.streams.items()
        }
        feed = Feed(sources, stage.streams is stage.data, self.place, workers, settings.timeout)
        if settings.micro_batch:
            feed.require(settings.micro_batch)
        evals = {}
        for evaluation in stage.evals:
            # A collate function may draw, so its batches must not depend on the hardware.
            size = min(feed.first.batch_size, 256) if evaluation.data.collate else feed.largest
            size = max(1, size // evaluation.data.group) * evaluation.data.group
            source = open_in_order(evaluation.data, evaluation.name, size, settings.seed, device)
            evals[evaluation] = Feed({evaluation.name: source}, False, Place(), workers, settings.timeout)
            if evaluation.data.collate and not evaluation.data.batch_size:
                evals[evaluation].limit(feed.largest)

        positions = dict.fromkeys(sources, 0)
        for earlier in self.legs:
            positions |= earlier.positions_at(earlier.stop)
        start = self.legs[-1].stop if self.legs else 0
        samples = self.legs[-1].samples_at(start) if self.legs else 0
        position = positions[feed.first.name]
        own, left = _steps(stage, feed.first, position, 0, 0), _steps(settings, feed.first, position, start, samples)
        planned = left if last and left else own
        if not planned:
            raise OnwardError(f"{prefix.rstrip('/') or 'The run'} has no length. Set steps, samples or epochs.")
        length, phases = min(planned, left or planned), _by_prefix(stage.phases)
        leg = Leg(stage, prefix, feed, phases, evals, positions, start, start + length, planned, samples, settings)
        self.legs.append(leg)
        self._add_drivers(leg)
        self._check(leg)
        return length != left

    def _add_drivers(self, leg: Leg) -> None:
        for prefix, phase in leg.phases.items():
            sharing = [other for other in leg.stage.phases if other.optimizer is phase.optimizer]
            scheduled = next((other for other in sharing if other.schedule is not None), phase)
            if all(driver.optimizer is not phase.optimizer for driver in self.drivers.values()):
                self.drivers[leg.prefix + prefix] = Driver(scheduled, self.hardware)
            if phase.schedule not in (None, self.driver(phase).schedule):
                raise OnwardError(
                    "Phases that share an optimizer share its schedule. Give it once, in the first stage that uses it."
                )

    def _check(self, leg: Leg) -> None:
        drivers = [self.driver(phase) for phase in leg.stage.phases]
        by_epoch = "epoch" in map(leg.interval, leg.evals) or any(driver.per_epoch for driver in drivers)
        if by_epoch and not leg.feed.first.size:
            raise OnwardError(f"The stream {leg.feed.first.name!r} has no length, so no epochs. Count in steps.")
        fewest = min(source.smallest_batch // source.stream.group for source in leg.feed.sources.values())
        if self.settings.sync_every and fewest < self.place.size:
            raise OnwardError(
                f"sync_every needs samples for each of the {self.place.size} processes in every step. "
                "Raise batch_size, and give any DataLoader drop_last=True. With Buckets, leave sync_every out."
            )
        for driver in (
            driver for driver in drivers if isinstance(driver.schedule, OneCycleLR) and not driver.per_epoch
        ):
            if driver.schedule.total_steps < (steps := self.seen_by(driver, leg.stop)[0]):
                raise OnwardError(
                    f"OneCycleLR ends after {driver.schedule.total_steps} steps. Give it total_steps={steps}."
                )
        judges = [evaluation for evaluation in leg.evals if evaluation.best]
        if len(judges) > 1:
            raise OnwardError("Only one eval of a stage can name the best checkpoint. Leave best out of the others.")
        for driver in drivers:
            if driver.follows_score and not judges:
                raise OnwardError("ReduceLROnPlateau needs a score to follow. Give validation data, and best=.")
            if driver.follows_score and driver.schedule.mode != judges[0].best:
                raise OnwardError(
                    f"ReduceLROnPlateau has mode={driver.schedule.mode!r}, but best={judges[0].best!r}. Change one."
                )


def _steps(owner: Stage | Settings, source: Source, position: int, steps_done: int, samples_done: int) -> int | None:
    """What remains of a length, in batches of this source."""
    steps, samples, epochs = (getattr(owner, name) for name in LENGTHS)
    if epochs:
        if not source.size:
            raise OnwardError(f"epochs: the stream {source.name!r} has no length. Give steps or samples instead.")
        samples = Fraction(str(epochs)) * source.samples_before(source.size)
    return source.steps_for(samples - samples_done, position) if samples else steps and steps - steps_done


def _by_prefix(phases: Sequence[Phase]) -> dict[str, Phase]:
    if len(phases) == 1 and not phases[0].name:
        return {"": phases[0]}
    names = [phase.name or getattr(phase.loss, "__name__", "phase").strip("<>") for phase in phases]
    return {
        f"{name}/" if names.count(name) == 1 else f"{name}{number}/": phase
        for number, (name, phase) in enumerate(zip(names, phases, strict=True), 1)
    }
