"""The training loop."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from onward.engine.evaluation import Best, evaluate
from onward.engine.meter import Meter
from onward.engine.step import Stepper
from onward.engine.timeline import Leg, Timeline
from onward.errors import OnwardError
from onward.picture import Picture
from onward.run.journal import Journal, brief
from onward.run.metrics import MetricLog
from onward.run.saver import Saver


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
    ema: nn.Module | None = None


class Trainer:
    """Takes a run from wherever it stands to its end. All that a checkpoint holds is listed in `save`."""

    def __init__(self, timeline: Timeline, path: Path, eager: str | None, about: dict[str, Any], journal: Journal):
        self.timeline, self.settings, self.path = timeline, timeline.settings, path
        self.eager, self.about, self.journal = eager, about, journal
        self.done = 0
        self.best = Best()
        self.meter = Meter(journal)
        self.latest: dict[str, Any] = {}
        self.failures: dict[str, str] = {}
        self.metrics_bytes = 0
        self.stepper_state: dict[str, Any] | None = None

    @property
    def out_of_patience(self) -> bool:
        return any(e.patience and self.best.stale >= e.patience for e in self.timeline.leg_at(self.done).evals)

    @property
    def finished(self) -> bool:
        return self.done >= self.timeline.steps or self.out_of_patience

    def result(self) -> Result:
        return Result(self.path, self.done, self.latest, self.best.step, self.best.score)

    def run(self) -> None:
        self.metrics = MetricLog(self.path, self.done, self.metrics_bytes)
        self.saver = Saver(self.path, self.settings.keep, self.metrics, self.journal)
        with contextlib.closing(self.saver), self.journal.task("train", self.timeline.steps, self.done) as advance:
            for leg in self.timeline.legs:
                if self.done < leg.stop and not self.finished:
                    self.run_stage(leg, advance)
        if self.saver.saved != self.done:
            raise OnwardError(f"The last step could not be saved. Make room in {self.path}, then run the same command.")

    def run_stage(self, leg: Leg, advance: Callable[[int], None]) -> None:
        settings = self.settings
        stepper = Stepper(self.timeline, leg, self.eager, self.failures, self.journal)
        if self.stepper_state and self.done > leg.start:
            stepper.load_state_dict(self.stepper_state)
        self.clock = time.perf_counter(), self.done
        first = self.done + 1

        with contextlib.closing(leg.feed.read(leg.positions_at(self.done), leg.stop - self.done)) as batches:
            for pieces in stepper.choose_layouts(batches):
                stepper.take(pieces, self.done, self.meter)
                self.done += 1
                advance(1)

                scores = self.evaluate(leg) if leg.evals else {}
                last = self.done == leg.stop or bool(scores and self.out_of_patience)
                if last or scores or self.done % settings.log_every == 0:
                    self.log(leg, scores, last)
                if last or self.done % settings.save_every == 0 or self.best.step == self.done:
                    self.save(stepper)
                if last:
                    break
                if self.done == first:  # that step's time was mostly start-up
                    self.clock = time.perf_counter(), self.done

    def evaluate(self, leg: Leg) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for evaluation in leg.evals_due(self.done):
            started = time.perf_counter()
            scores = evaluate(self.timeline, leg, evaluation, self.done, self.journal)
            if evaluation.best:
                score = self.best.consider(evaluation, scores, self.done)
                for driver in {self.timeline.driver(phase) for phase in leg.stage.phases}:
                    driver.after_score(score)
            row |= scores
            self.clock = self.clock[0] + time.perf_counter() - started, self.clock[1]  # not training time
        return row

    def log(self, leg: Leg, scores: dict[str, Any], last: bool) -> None:
        row: dict[str, Any] = {}
        if last or self.done % self.settings.log_every == 0:
            row = self.meter.read() | {"samples": leg.samples_at(self.done)}
            (since, step), self.clock = self.clock, (time.perf_counter(), self.done)
            seconds_per_step = (self.clock[0] - since) / (self.done - step)
            row["time/samples_per_second"] = leg.feed.first.batch_size / seconds_per_step
            row["time/memory_gb"] = self.timeline.hardware.memory_bytes() / 1e9
            self.journal.progress(
                self.done, self.timeline.steps, row, (self.timeline.steps - self.done) * seconds_per_step
            )
        if summary := brief(scores):
            self.journal.info(f"step {self.done}  {summary}" + "  (best)" * (self.best.step == self.done))
        self.metrics.write(self.done, row | scores)
        self.latest |= {key: value for key, value in (row | scores).items() if not isinstance(value, Picture)}

    def save(self, stepper: Stepper) -> None:
        holdings = self.timeline.holdings
        meta = {"finished": self.finished, "best": asdict(self.best), "latest": self.latest, "eager": self.failures}
        training = {
            "drivers": {name: driver.state_dict() for name, driver in self.timeline.drivers.items()},
            "meter": self.meter.state_dict(),
            "stepper": stepper.state_dict(),
        }
        self.saver.save(self.done, meta | self.about, {"weights": holdings.state_dict(), "training": training})

    def load(self, meta: dict[str, Any], training: dict[str, Any], new_rates: bool, same_hardware: bool) -> None:
        self.done, self.metrics_bytes = meta["step"], meta["metrics_bytes"]
        self.best, self.latest = Best(**meta["best"]), meta["latest"]
        self.meter.load_state_dict(training["meter"])
        for name, driver in self.timeline.drivers.items():
            if name in training["drivers"]:
                driver.load_state_dict(training["drivers"][name], new_rates)
        self.stepper_state = training["stepper"] | ({} if same_hardware else {"layouts": None})
        self.failures = meta["eager"] if same_hardware else {}
