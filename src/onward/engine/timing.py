"""Where the time of a run goes, as its host sees it."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.profiler import ProfilerActivity, record_function

from onward.cluster.world import World
from onward.run.files import replacing
from onward.run.journal import Journal

Item = TypeVar("Item")

KINDS = ("compute", "loading", "communication", "saving", "evaluation")

_SECONDS_TO_JUDGE, _TOO_MUCH_LOADING = 10, 0.3
_SETTLING_STEPS, _TRACED_STEPS = 5, 5


class Timing:
    """Whatever is none of the other kinds is compute."""

    def __init__(self, world: World, workers: int, journal: Journal) -> None:
        self.world, self.workers, self.journal = world, workers, journal
        self.whole, self.has_warned = Counter[str](), False
        self.restart(0)

    def restart(self, step: int) -> None:
        """Forget the time since the last row."""
        self.step, self.since, self.waited = step, time.perf_counter(), self.world.waited
        self.spent = dict.fromkeys(KINDS, 0.0)

    def loaded(self, batches: Iterable[Item]) -> Iterator[Item]:
        asked = time.perf_counter()
        for batch in batches:
            self.spent["loading"] += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    @contextlib.contextmanager
    def of(self, kind: str) -> Iterator[None]:
        """For what comes between steps, with any communication that it takes."""
        started, waited = time.perf_counter(), self.world.waited
        with record_function(kind):
            yield
        self.spent[kind] += time.perf_counter() - started
        self.waited += self.world.waited - waited

    def read(self, step: int) -> tuple[float, dict[str, float]]:
        """Since the last call: the seconds that a step took, evaluation aside, and each kind's share of all."""
        spent, seconds, steps = self.spent, time.perf_counter() - self.since, step - self.step
        spent["communication"] = self.world.waited - self.waited
        spent["compute"] = seconds - sum(spent.values())
        self.whole.update(spent)
        self.restart(step)
        training = self.whole.total() - self.whole["evaluation"]
        if (
            training > _SECONDS_TO_JUDGE
            and self.whole["loading"] > _TOO_MUCH_LOADING * training
            and not self.has_warned
        ):
            self.has_warned = True
            self.journal.warn(
                f"Loading limits the speed: it takes {self.whole['loading'] / training:.0%} of the time. "
                f"With cores to spare, raise workers from {self.workers}, or a DataLoader's num_workers."
            )
        return (seconds - spent["evaluation"]) / steps, {f"time/{kind}": spent[kind] / seconds for kind in KINDS}

    def summary(self) -> str:
        shares = ((kind, self.whole[kind] / (self.whole.total() or 1)) for kind in KINDS)
        return ", ".join(f"{share:.0%} {kind}" for kind, share in shares if share >= 0.005)


@contextlib.contextmanager
def tracing(path: Path, steps: int, device: torch.device, journal: Journal) -> Iterator[Callable[[], None]]:
    """Yields what to call after each of the coming `steps`. A few of them, after the first, are traced into a file."""

    def write(profiler: Any) -> None:
        try:
            with replacing(path) as temporary:
                profiler.export_chrome_trace(str(temporary))
            journal.info(f"Open {path} at https://ui.perfetto.dev to see the steps that were traced.")
        except (OSError, RuntimeError) as error:
            journal.warn(f"Could not write {path}: {error}")

    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    settling = min(_SETTLING_STEPS, steps - 1)
    schedule = torch.profiler.schedule(
        wait=max(0, settling - 1), warmup=min(1, settling), active=_TRACED_STEPS, repeat=1
    )
    with torch.profiler.profile(activities=activities, schedule=schedule, on_trace_ready=write) as profiler:
        yield profiler.step
