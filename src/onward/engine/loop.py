"""The training loop."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from onward.cluster.watch import pulse
from onward.engine.best import Best
from onward.engine.crew import Crew
from onward.engine.evaluation import evaluate
from onward.engine.memory import Remembered
from onward.engine.meter import Meter
from onward.engine.step import Stepper
from onward.engine.tiers import Tiers
from onward.engine.timeline import Leg
from onward.engine.timing import Timing, tracing
from onward.errors import OnwardError
from onward.picture import Picture
from onward.run.journal import brief
from onward.run.metrics import MetricLog
from onward.run.saver import Saver

#: Evaluation code first runs late. If this much training would be lost to a mistake in it, that is saved beforehand.
_SECONDS_WORTH_SAVING = 60


@dataclass
class Result:
    """A finished run.

    Attributes:
        path: The run directory.
        step: The steps taken.
        metrics: The last logged value under each name.
        best_step, best_score: The best evaluation, if one was asked for.
        ema: From `fit`, the averaged model, if one was asked for.
    """

    path: Path
    step: int
    metrics: dict[str, Any]
    best_step: int | None
    best_score: float | None
    ema: nn.Module | None = field(default=None, repr=False)


class Trainer:
    """Takes a run from wherever it stands to its end. All that a checkpoint holds is listed in `bulk` and `save`,
    and put back by resume.py.
    """

    def __init__(self, crew: Crew, path: Path, tiers: Tiers, about: dict[str, Any]) -> None:
        self.crew, self.world, self.timeline, self.settings = crew, crew.world, crew.timeline, crew.timeline.settings
        self.path, self.tiers, self.about, self.journal = path, tiers, about, tiers.journal
        own_rank = self.world.rank if crew.synchronizer else 0
        self.journal.warns_alone = bool(own_rank)
        self.memory = Remembered(path, about["hardware"], own_rank, writes=crew.writers() is not None)
        self.done = 0
        self.best = Best()
        self.meter = Meter(self.timeline, self.journal)
        self.latest: dict[str, Any] = {}
        self.metrics_bytes = 0
        self.stepper_state: dict[str, Any] | None = None
        self.metrics: MetricLog | None = None
        self.saver: Saver | None = None
        self.timing = Timing(self.world, self.timeline.hardware.workers, self.journal)
        self.unproven_since: float | None = time.monotonic()  # until an evaluation has worked

    @property
    def out_of_patience(self) -> bool:
        return any(e.patience and self.best.stale >= e.patience for e in self.timeline.leg_at(self.done).evals)

    @property
    def finished(self) -> bool:
        return self.done >= self.timeline.steps or self.out_of_patience

    def result(self) -> Result:
        return Result(self.path, self.done, self.latest, self.best.step, self.best.score)

    def run(self) -> None:
        """Train until the run is finished or a signal stops it."""
        with contextlib.ExitStack() as cleanup:
            if writers := self.crew.writers():
                self.saver = Saver(self.path, self.settings.keep, writers, self.metrics, self.journal)
                cleanup.callback(self.saver.close)
            advance = cleanup.enter_context(self.progress())
            for leg in self.timeline.legs:
                if self.done < leg.stop and not (self.finished or self.crew.requests.stop):
                    self.run_stage(leg, advance)
        if self.world.leads and self.saver and self.saver.saved != self.done:
            raise OnwardError(
                f"Step {self.done} could not be saved. Make room in {self.path}, then run the same command."
            )

    @contextlib.contextmanager
    def progress(self) -> Iterator[Callable[[], object]]:
        """Yields what to call after each step."""
        steps, device = self.timeline.steps, self.timeline.hardware.device
        with self.journal.task("train", steps, self.done) as advance:
            if not (self.settings.profile and self.world.leads):
                yield partial(advance, 1)
                return
            with tracing(self.path / "profile.json", steps - self.done, device, self.journal) as trace:
                yield lambda: (advance(1), trace())

    def run_stage(self, leg: Leg, advance: Callable[[], object]) -> None:
        settings, requests, first = self.settings, self.crew.requests, self.done + 1
        for driver in self.timeline.drivers_done_before(leg):
            driver.retire()
        if leg.start:  # the last stage's programs and buffers are in cycles, and would hold the device's memory
            gc.collect()
        stepper = Stepper(leg, self.crew, self.tiers, self.memory)
        if self.stepper_state:
            stepper.load_state_dict(self.stepper_state, self.timeline.leg_at(self.done))
        if self.done == leg.start:
            self.best.stale = 0
        self.timing.restart(self.done)

        with contextlib.closing(leg.feed.read(leg.positions_at(self.done), leg.stop - self.done)) as batches:
            for pieces in self.timing.loaded(self.tiers.begin(leg, batches)):
                stepper.take(pieces, self.done, self.meter)
                self.done += 1
                self.crew.after_step(self.done, last=self.done == leg.stop)
                pulse.beat()
                advance()

                scores = self.evaluate(leg) if leg.evals else {}
                last = self.done == leg.stop or bool(scores and self.out_of_patience)
                if last and self.crew.synchronizer:  # an early stop comes between meetings
                    self.world.copy_leaders(self.timeline.holdings.changing())
                if last or scores or self.done % settings.log_every == 0:
                    self.log(leg, scores, last)
                if last or requests.save or self.done % settings.save_every == 0 or self.best.step == self.done:
                    with self.timing.of("saving"):
                        self.save(stepper)
                if last or requests.stop:
                    break
                if self.done == first:
                    self.warmed_up()
        self.stepper_state = stepper.state_dict()

    def warmed_up(self) -> None:
        """After a stage's first step, whose time was mostly start-up, and which gave the optimizers their state."""
        self.timing.restart(self.done)
        if self.saver:
            self.saver.prepare(self.bulk())

    def bulk(self) -> dict[str, dict[str, Any]]:
        drivers = {name: driver.state_dict() for name, driver in self.timeline.drivers.items()}
        return {"weights": self.timeline.holdings.state_dict(), "training": {"drivers": drivers}}

    def evaluate(self, leg: Leg) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for evaluation in leg.evals_due(self.done):
            self.meter.collect()
            with self.timing.of("evaluation"):
                scores = evaluate(self.crew, leg, evaluation, self.done, self.meter.trained, self.journal)
            if evaluation.best:
                score = self.best.consider(evaluation, scores, self.done)
                for driver in {self.timeline.driver(phase) for phase in leg.stage.phases}:
                    driver.after_score(score)
            row |= scores
            self.unproven_since = None
        if self.unproven_since and leg.evals_due(self.done + 1):
            at_stake = time.monotonic() - self.unproven_since
            self.crew.requests.save |= self.world.from_leader(lambda: at_stake > _SECONDS_WORTH_SAVING)
        return row

    def log(self, leg: Leg, scores: dict[str, Any], last: bool) -> None:
        row: dict[str, Any] = {}
        if last or self.done % self.settings.log_every == 0:
            row = self.meter.read(self.world if self.crew.synchronizer else None)
            row["samples"] = leg.samples_at(self.done)
            samples_a_step = (row["samples"] - leg.samples_at(self.timing.step)) / (self.done - self.timing.step)
            seconds_per_step, shares = self.timing.read(self.done)
            row |= {"time/samples_per_second": samples_a_step / seconds_per_step, **shares}
            row["time/memory_gb"] = self.timeline.hardware.memory_bytes() / 1e9
            seconds_left = (self.timeline.steps - self.done) * seconds_per_step
            self.journal.progress(self.done, self.timeline.steps, row, seconds_left)
        if summary := brief(scores):
            self.journal.info(f"step {self.done}  {summary}" + "  (best)" * (self.best.step == self.done))
        if self.metrics:
            self.metrics.write(self.done, row | scores)
        self.latest |= {key: value for key, value in (row | scores).items() if not isinstance(value, Picture)}

    def save(self, stepper: Stepper) -> None:
        self.crew.requests.saved()
        parts = self.bulk()
        parts["training"] |= {
            "meter": self.meter.state_dict(),
            "stepper": stepper.state_dict(),
            "tiers": self.world.collect(self.tiers.state_dict()),
            "synchronizer": self.crew.synchronizer.state_dict()
            if self.crew.synchronizer and self.world.leads
            else None,
        }
        meta = {
            "finished": self.finished,
            "best": asdict(self.best),
            "latest": self.latest,
            "trained": self.meter.trained,
        }
        if self.saver:
            meta["last weights"] = self.timeline.holdings.sketch() if self.finished and not self.crew.shards else None
            self.saver.save(self.done, meta | self.about, parts)
