"""What the log and the run's history say of its start, its end and any failure."""

import contextlib
import signal
import time
import traceback
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from onward.cluster.watch import PeerLost
from onward.cluster.world import World
from onward.engine.driver import Driver
from onward.engine.loop import Trainer
from onward.errors import OnwardError
from onward.run import history
from onward.run.checkpoint import checkpoints_in
from onward.run.fork import origin_of
from onward.run.journal import Journal


@contextlib.contextmanager
def failures(run: Path, world: World, journal: Journal, training: bool = False) -> Iterator[None]:
    """A command that is refused before `training` does not make a failure of the run that is there."""
    try:
        yield
    except BaseException as error:
        cause = history.cause_of(error)
        if isinstance(error, OnwardError):
            journal.record(f"Error: {error}")
        elif isinstance(error, PeerLost):
            journal.record(cause := "Lost contact with another process.")
        else:
            journal.record(f"Failed with {cause}:\n{''.join(traceback.format_tb(error.__traceback__))}")
        if world.leads and (training or max(checkpoints_in(run), default=0) == origin_of(run).get("step", 0)):
            history.record(run, "stopped" if isinstance(error, KeyboardInterrupt) else "failed", None, cause)
        raise


@contextlib.contextmanager
def course(trainer: Trainer) -> Iterator[None]:
    """Around the loop."""
    began, leads = time.monotonic(), trainer.world.leads
    _tell_start(trainer)
    if leads:
        history.record(trainer.path, "started", trainer.done)
    with failures(trainer.path, trainer.world, trainer.journal, training=True):
        yield
    cause = "" if trainer.finished else signal.Signals(trainer.crew.requests.stop or signal.SIGTERM).name
    streak = max(trainer.meter.streaks.values(), default=0)
    trouble = f"its last {streak} updates were skipped" * (streak > 1 and not cause)
    if trouble:
        trainer.journal.warn(f"The run has finished, but {trouble}. If it diverged, lower the learning rate.")
    if leads:
        history.record(trainer.path, "stopped" if cause else "finished", trainer.done, cause or trouble)
    _tell_end(trainer, cause, timedelta(seconds=round(time.monotonic() - began)))


def _tell_start(trainer: Trainer) -> None:
    timeline, journal, size = trainer.timeline, trainer.journal, trainer.world.size
    hardware, modules = timeline.hardware, timeline.holdings.modules
    parameters = sum(parameter.numel() for parameter in timeline.optimized)
    journal.info(
        f"Training {parameters:,} parameters for {timeline.steps:,} steps in {trainer.path}, on {hardware.name} "
        f"({hardware.precision}, processes={size}, threads={trainer.about['threads']}, workers={hardware.workers})."
    )
    if hardware.precision == "fp32" and hardware.device.type == "cuda":
        journal.info("fp32 is kept exact, with TF32 off. precision=tf32 or bf16 is much faster on recent GPUs.")
    for leg in timeline.legs:
        for note in leg.stage.notes:
            journal.once(note)
        if leg.feed.active < size:
            journal.warn(f"A batch has enough for only {leg.feed.active} of the {size} processes. Raise batch_size.")
        for source in leg.feed.sources.values():
            if source.caveat:
                journal.once(source.caveat + " Each process reads all of it, and keeps its share." * (size > 1))
    for driver in timeline.drivers.values():
        if _seems_to_count_epochs(driver, timeline.settings.epochs or 0, timeline.steps):
            journal.warn(
                f"{type(driver.schedule).__name__} advances once a step, but its numbers look like epochs. If they "
                'are, add schedule_unit="epoch".'
            )
    if modules and not any(layer.training for module in modules for layer in module.modules()):
        journal.warn("The model is in evaluation mode and stays so. If dropout should be on, call model.train() first.")


def _seems_to_count_epochs(driver: Driver, epochs: float, steps: int) -> bool:
    spans = [getattr(driver.schedule, name, 0) for name in ("T_max", "step_size")]
    longest = max([*spans, *getattr(driver.schedule, "milestones", ())])
    return not driver.per_epoch and 0 < longest <= epochs < steps / 2


def _tell_end(trainer: Trainer, cause: str, took: timedelta) -> None:
    journal, best, where = trainer.journal, trainer.best, f"at step {trainer.done} after {took}"
    if shares := trainer.timing.summary():
        journal.info(f"Time after the first step: {shares}.")
    if cause:
        journal.info(f"Stopped by {cause} and saved {where}. The same command continues the run.")
        return
    if trainer.out_of_patience:
        journal.info(f"Stopped early {where}, as {best.stale} evaluations brought no new best: {trainer.path}")
    else:
        journal.info(f"Finished {where}: {trainer.path}")
    if best.step:
        journal.info(f"The best score, {best.score:.4g}, is at step {best.step}.")
