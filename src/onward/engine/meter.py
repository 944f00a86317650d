"""Training metrics. Each step leaves a small tensor on the device; the host reads them only to log or to save."""

import itertools
import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from onward.cluster.world import World
from onward.engine.timeline import Timeline
from onward.engine.verdict import Report
from onward.errors import OnwardError
from onward.run.journal import Journal

MAX_UNREAD = 4096
MAX_SKIPS_IN_A_ROW = 50
MAX_WARNINGS = 20  # later skips are only counted


@dataclass
class _Tally:
    """One phase since the last logged row."""

    sums: dict[str, list[float]] = field(default_factory=dict)
    rates: list[float] = field(default_factory=list)
    skipped: int = 0

    def add(self, name: str, total: float, count: float) -> None:
        sums = self.sums.setdefault(name, [0.0, 0.0])
        sums[0] += total
        sums[1] += count


class Meter:
    def __init__(self, timeline: Timeline, journal: Journal) -> None:
        self.timeline, self.journal, self.warnings = timeline, journal, 0
        self.unread: list[tuple[str, int, tuple[str, ...], Tensor, list[float]]] = []
        self.tallies: dict[str, _Tally] = {}
        self.streaks: dict[str, int] = {}
        self.trained: dict[str, tuple[str, ...]] = {}  # for each phase, the terms that make up its loss

    def add(self, prefix: str, index: int, report: Report, rates: list[float]) -> None:
        self.trained[prefix] = report.trained
        self.unread.append((prefix, index, report.names, report.row, rates))
        if len(self.unread) >= MAX_UNREAD:
            self.collect()

    def collect(self) -> None:
        """Add up step by step in Python floats, so that the sums do not depend on when this is called."""
        unread, self.unread = self.unread, []
        numbers = iter(torch.cat([entry[3] for entry in unread]).tolist() if unread else ())
        for prefix, index, names, _, rates in unread:
            totals, counts = (list(itertools.islice(numbers, len(names))) for _ in range(2))
            tally = self.tallies.get(prefix) or self.tallies.setdefault(prefix, _Tally())
            tally.rates = rates
            if next(numbers):
                self.streaks[prefix] = 0
                for name, total, count in zip(names, totals, counts, strict=True):
                    tally.add(name, total, count)
            else:
                tally.skipped += 1
                self._skipped(prefix, index, dict(zip(names, totals, strict=True)))

    def _skipped(self, prefix: str, index: int, totals: dict[str, float]) -> None:
        streak = self.streaks[prefix] = self.streaks.get(prefix, 0) + 1
        bad = [prefix + name for name, total in totals.items() if not math.isfinite(total) and name != "grad_norm"]
        bad = bad[1:] or bad  # the total says nothing new if one of its terms is named
        cause = f"{', '.join(bad)} not finite" if bad else f"the gradient of {prefix}loss is not finite"
        leg = self.timeline.leg_at(index + 1)
        if streak >= min(MAX_SKIPS_IN_A_ROW, self.timeline.steps):
            raise OnwardError(
                f"Stopped after {streak} skipped updates in a row, the last in step {index + 1}: {cause} for "
                f"{leg.name_samples(index)}. Check the data and the loss, or lower the learning rate."
            )
        if streak == 1 and (bad or "loss_scale" not in totals):  # with fp16, an overflow is how the scale is found
            self.warnings += 1
            if self.warnings <= MAX_WARNINGS:
                self.journal.warn(f"Skipped the update of step {index + 1}: {cause} for {leg.name_samples(index)}.")

    def read(self, others: World | None) -> dict[str, float]:
        """The means since the last call, each over all that its steps counted, here and on any `others`."""
        self.collect()
        tallies, self.tallies = self.tallies, {}
        if others:
            tallies, every = {}, others.gather(tallies)
            for prefix, tally in (item for own in every for item in own.items()):
                merged = tallies.setdefault(prefix, _Tally(rates=tally.rates))
                merged.skipped += tally.skipped
                for name, (total, count) in tally.sums.items():
                    merged.add(name, total, count)
        row: dict[str, float] = {}
        for prefix, tally in tallies.items():
            row |= {prefix + name: total / (count or 1) for name, (total, count) in tally.sums.items()}
            several = len(tally.rates) > 1
            row |= {f"{prefix}lr/{i}" if several else f"{prefix}lr": rate for i, rate in enumerate(tally.rates)}
            if tally.skipped:
                row[f"{prefix}skipped"] = tally.skipped
        return row

    def state_dict(self) -> dict[str, Any]:
        self.collect()
        return {"tallies": {prefix: asdict(tally) for prefix, tally in self.tallies.items()}, "streaks": self.streaks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tallies = {prefix: _Tally(**tally) for prefix, tally in state["tallies"].items()}
        self.streaks = state["streaks"]
