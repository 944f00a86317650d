"""One step of a stage: schedules, then phases, then updates."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onward.average import Average
from onward.data.feed import Piece
from onward.data.seeding import key_for, mix, seed_all
from onward.engine.buffers import Buffers, restore_where_not_finite
from onward.engine.capture import Captured, keep_in_place
from onward.engine.crew import Crew
from onward.engine.memory import Remembered, TooLarge, shrink
from onward.engine.meter import Meter
from onward.engine.phase import Context, PhaseRunner
from onward.engine.tiers import Tiers
from onward.engine.timeline import Leg
from onward.engine.verdict import Report
from onward.errors import OnwardError
from onward.plan import Update


class Stepper:
    def __init__(self, leg: Leg, crew: Crew, tiers: Tiers, memory: Remembered) -> None:
        self.leg, self.tiers, self.memory, self.journal = leg, tiers, memory, tiers.journal
        stage, self.device = leg.stage, crew.timeline.hardware.device
        self.key = key_for(leg.settings.seed, "updates")
        self.step = leg.step_on_device(leg.start, self.device)
        averages = [update.change.target for update in stage.updates if isinstance(update.change, Average)]
        wants_means = len(averages) < len(stage.updates)
        once = len(stage.phases) == 1 and all(source.is_fresh for source in leg.feed.sources.values())
        buffers = Buffers(stage.state, averages)
        self.context = Context(stage.state, leg.feed, crew, tiers, buffers, self.step, wants_means, once)
        self.phases = {
            prefix: PhaseRunner(phase, f"{leg.prefix}{prefix}phase", self.context)
            for prefix, phase in leg.phases.items()
        }
        self.drivers = list(dict.fromkeys(runner.driver for runner in self.phases.values()))
        graphs = self.device.type == "cuda"
        self.updates = {
            update: Captured(partial(self._update, update), f"{leg.prefix}update {number}", tiers.failures, graphs)
            for number, update in enumerate(stage.updates, 1)
        }
        self.needs_tensors = bool(stage.updates) or any(runner.takes_step for runner in self.phases.values())
        self.needs_step = self.needs_tensors or any(callable(driver.schedule) for driver in self.drivers)
        self.told: tuple[int, ...] = ()
        if not tiers.never:
            keep_in_place([entry for entry in stage.state.values() if isinstance(entry, Tensor)])
        if (size := memory.sizes.get(leg.prefix)) and size < leg.feed.largest:
            leg.feed.limit(size)
            self.journal.info(f"Passes take at most {size} samples, as larger ones ran out of memory ({memory.path}).")

    def take(self, pieces: Sequence[Piece], index: int, meter: Meter) -> None:
        if self.needs_step:
            self._follow_schedules(index)
        if self.device.type == "cuda" and self.tiers.active:
            torch.compiler.cudagraph_mark_step_begin()

        means: dict[str, Tensor] = {}
        for prefix, runner in self.phases.items():
            if index % runner.every == 0:
                report, pieces = self._run(runner, pieces, index)
                meter.add(prefix, index, report, runner.driver.rates())
                means |= {prefix + name: mean for name, mean in report.means.items()}
        if self.updates:
            self._run_updates(means, index)
        for driver in self.drivers:
            if driver.is_scheduler:
                driver.after_step(self.leg.epochs_at(index + 1) - self.leg.epochs_at(index))
        if self.tiers.active:
            self._tell_tiers(meter)
        elif self.tiers.surveying is not None:
            self.tiers.decide(self.leg)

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

    def _run(self, runner: PhaseRunner, pieces: Sequence[Piece], index: int) -> tuple[Report, Sequence[Piece]]:
        """Run a phase on the same batch, in ever smaller pieces, until it fits."""
        feed, shrunk = self.leg.feed, False
        if feed.is_outdated(pieces):
            pieces = feed.recut(pieces)
        while True:
            try:
                report = runner.run(pieces, index)
                break
            except TooLarge as error:
                cause = str(error)
            shrink(feed, cause)
            if feed.place.in_step:
                self.memory.record(self.leg.prefix, feed.largest)
                raise OnwardError(
                    f"Out of memory ({cause}). With shard=true a step cannot be retried. The same command continues "
                    f"with a smaller micro_batch, {feed.largest}."
                )
            pieces, shrunk = feed.recut(pieces), True
            self.tiers.resized(self.leg, pieces)
        if shrunk:
            self.memory.record(self.leg.prefix, feed.largest)
            self.journal.warn(
                f"Out of memory in step {index + 1} ({cause}). The same batch was taken in pieces of at most "
                f"{feed.largest} samples, as all will be from here on."
            )
        return report, pieces

    def _run_updates(self, means: dict[str, Tensor], index: int) -> None:
        # A mean that is not finite would stay in a running statistic for good.
        before = self.context.buffers.snapshot() if self.context.wants_means else []
        seed_all(mix(self.key, index), self.device)
        for update, captured in self.updates.items():
            if index % update.every == 0:
                given = {} if isinstance(update.change, Average) else means
                if not (self.tiers.active and captured(tuple(given), given)):
                    self._update(update, given)
        restore_where_not_finite(before)

    def _update(self, update: Update, means: dict[str, Tensor]) -> bool:
        with torch.no_grad():
            update.change(self.context.state, means, self.step)
        return True

    def _tell_tiers(self, meter: Meter) -> None:
        if (news := (len(self.tiers.failures), len(meter.trained), self.leg.feed.count)) == self.told:
            return
        self.told = news
        for prefix, runner in self.phases.items():
            if tier := runner.tier():
                self.journal.once(f"Phase {prefix.rstrip('/')} {tier}." if prefix else f"The step {tier}.")
        for captured in self.updates.values():
            if captured.failure:
                self.journal.once(f"{captured.name.capitalize()} runs eagerly: {captured.failure}.")

    def state_dict(self) -> dict[str, Any]:
        return {
            "scalers": {prefix: vars(runner.scaler) for prefix, runner in self.phases.items() if runner.scaler},
            # Their order fixes where each number lies in a message, and so in which order processes add it up.
            "terms": {prefix: runner.peers.known for prefix, runner in self.phases.items() if runner.peers},
            "sources": {name: source.state_dict() for name, source in self.leg.feed.sources.items()},
        }

    def load_state_dict(self, state: dict[str, Any], saved_in: Leg) -> None:
        """From an earlier stage, only the positions of the streams that go on are taken over."""
        for name, source in self.leg.feed.sources.items():
            earlier, saved = saved_in.feed.sources.get(name), state["sources"].get(name)
            if earlier and saved and earlier.stream.dataset is source.stream.dataset:
                source.load_state_dict(saved)
        if saved_in is not self.leg:
            return
        for prefix, runner in self.phases.items():
            for name, value in state["scalers"].get(prefix, {}).items():
                if runner.scaler:
                    getattr(runner.scaler, name).copy_(value)
            if runner.peers:
                runner.peers.known = state["terms"].get(prefix, {})
