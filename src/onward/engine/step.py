"""One step of a stage: schedules, then phases, then updates."""

import hashlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from onward.data.batches import layout
from onward.data.feed import Piece
from onward.data.seeding import key_for, mix, seed_all
from onward.engine.buffers import Buffers
from onward.engine.capture import Captured, keep_in_place
from onward.engine.meter import Meter
from onward.engine.phase import Context, PhaseRunner
from onward.engine.timeline import Leg, Timeline
from onward.plan import Update
from onward.run.journal import Journal


class Stepper:
    def __init__(self, timeline: Timeline, leg: Leg, eager: str | None, failures: dict[str, str], journal: Journal):
        self.leg, self.eager, self.journal = leg, eager, journal
        stage, settings, hardware = leg.stage, timeline.settings, timeline.hardware
        self.device = hardware.device
        self.key = key_for(settings.seed, "step")
        self.layouts: list[str] | None = None  # those that are compiled; chosen once, then carried by checkpoints
        self.step = leg.step_on_device(leg.start, self.device)
        self.context = Context(
            stage.state, leg.feed, hardware, Buffers(stage.state), settings.seed, self.step,
            wants_means=bool(stage.updates), failures=failures, compiles=self._compiles,
        )  # fmt: skip
        self.phases: dict[str, PhaseRunner] = {}
        for prefix, phase in leg.phases.items():
            driver, clip = timeline.driver(phase), phase.clip or settings.clip
            self.phases[prefix] = PhaseRunner(phase, leg.prefix + prefix + "phase", driver, clip, self.context)
            self.phases[prefix].only_own_gradients = len(timeline.drivers) > 1
        self.drivers = list(dict.fromkeys(runner.driver for runner in self.phases.values()))
        self.updates = [
            Captured(partial(self._update, update), f"{leg.prefix}update {i + 1}", failures, self.device.type == "cuda")
            for i, update in enumerate(stage.updates)
        ]
        self.needs_tensors = bool(stage.updates) or any(runner.takes_step for runner in self.phases.values())
        self.needs_step = self.needs_tensors or any(callable(driver.schedule) for driver in self.drivers)
        self._told: tuple[int, int] | None = None
        if not eager:
            keep_in_place([entry for entry in stage.state.values() if isinstance(entry, Tensor)])

    def take(self, pieces: Sequence[Piece], index: int, meter: Meter) -> None:
        if self.needs_step:
            self._follow_schedules(index)
        if self.device.type == "cuda" and not self.eager:
            torch.compiler.cudagraph_mark_step_begin()

        reports = {}
        for prefix, runner in self.phases.items():
            if index % runner.every == 0:
                reports[prefix] = report = runner.run(pieces, index)
                meter.add(prefix, index, report.names, report.row, runner.driver.rates())

        if self.updates:
            means = {prefix + name: mean for prefix, report in reports.items() for name, mean in report.means.items()}
            before = self.context.buffers.snapshot()
            seed_all(mix(self.key, 2 * index + 1), self.device)
            for update, captured in zip(self.leg.stage.updates, self.updates, strict=True):
                if index % update.every == 0 and (self.eager or captured(tuple(means), means) is None):
                    self._update(update, means)
            for report in reports.values() if before else ():  # the means of a skipped phase are not finite
                self.context.buffers.restore(before, unless=report.ok)

        for driver in self.drivers:
            if driver.is_scheduler:
                driver.after_step(self.leg.epochs_at(index + 1) - self.leg.epochs_at(index))
        if not self.eager and (news := (len(self.context.failures), len(meter.prefixes))) != self._told:
            self._told = news
            self._tell_tiers(meter.prefixes)

    def _follow_schedules(self, index: int) -> None:
        step = self.leg.step_at(index)
        for driver in self.drivers:
            driver.before_step(step)
        if self.needs_tensors:
            self.step.index.fill_(step.index)
            self.step.samples.fill_(step.samples)
            self.step.fraction.fill_(step.fraction)
            for name, value in step.values.items():
                self.step.values[name].fill_(value)

    def _update(self, update: Update, means: dict[str, Tensor]) -> bool:
        with torch.no_grad():
            update.change(self.context.state, means, self.step)
        return True

    def choose_layouts(self, batches: Iterator[list[Piece]]) -> Iterator[list[Piece]]:
        """Compile for the shapes of the stage's first batch, unless the next ones show that shapes vary."""
        if not self.eager and self.layouts is None:
            look_ahead = all(source.random_access for source in self.leg.feed.sources.values())
            first = list(itertools.islice(batches, 3 if look_ahead else 1))
            seen = [[_digest(layout(piece.batch)) for piece in pieces] for pieces in first]
            self.layouts = seen[0] if all(layouts == seen[0] for layouts in seen) else []
            batches = itertools.chain(first, batches)
        if not self.eager and not self.layouts:
            self.eager = "batches differ in shape or hold Python values; pad them to one size to have them compiled"
        self.journal.info(f"Steps run eagerly: {self.eager}." if self.eager else "Compiling the step.")
        return batches

    def _compiles(self, shape: Hashable) -> bool:
        if self.eager:
            return False
        if _digest(shape) in (self.layouts or ()):
            return True
        self.journal.once("A batch that differs in shape from the first runs eagerly.")
        return False

    def _tell_tiers(self, prefixes: Any) -> None:
        for prefix, runner in self.phases.items():
            if runner.whole.programs or runner.forward.programs or runner.forward.failure or runner.whole.failure:
                subject = f"Phase {prefix.rstrip('/')}" if prefix else "The step"
                self.journal.once(f"{subject} {runner.tier()}.")
        for captured in self.updates:
            if captured.failure:
                self.journal.once(f"{captured.name.capitalize()} runs eagerly: {captured.failure}.")

    def state_dict(self) -> dict[str, Any]:
        return {
            "layouts": self.layouts,
            "scalers": {prefix: vars(runner.scaler) for prefix, runner in self.phases.items() if runner.scaler},
            "sources": {name: source.state_dict() for name, source in self.leg.feed.sources.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.layouts = state["layouts"]
        for prefix, runner in self.phases.items():
            for name, value in state["scalers"].get(prefix, {}).items() if runner.scaler else ():
                getattr(runner.scaler, name).copy_(value)
        for name, source in self.leg.feed.sources.items():
            source.load_state_dict(state["sources"][name])


@lru_cache(maxsize=256)
def _digest(shape: Hashable) -> str:
    return hashlib.blake2b(repr(shape).encode(), digest_size=8).hexdigest()
