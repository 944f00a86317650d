"""Where a run's first weights come from: its own newest checkpoint, or else what the user gave."""

import os
from pathlib import Path
from typing import Any

import torch

from onward.engine import experiment
from onward.engine.loop import Trainer
from onward.engine.state import plain_key
from onward.engine.timeline import Timeline
from onward.errors import OnwardError
from onward.run.checkpoint import Checkpoint, checkpoints_in, digest
from onward.run.journal import Journal
from onward.run.weights import locate, newest_sound, read_file


class Start:
    """The weights for a new run. In a named directory they may be gone by the time that the run restarts."""

    def __init__(self, path: Path | None, needed: bool) -> None:
        self.path, self.checkpoint, self.identity = path, None, None
        if path and path.is_dir():
            self.checkpoint = locate(path, "last", Journal())
            self.identity = digest(self.checkpoint.verified("weights.safetensors"))[:16]
        elif path and path.exists():
            self.identity = digest(path)[:16]
        elif needed:
            self._require()

    def _require(self) -> None:
        if self.path and not self.identity:
            raise OnwardError(f"weights: {self.path} does not exist. Give a weights file, a checkpoint or a run.")

    def apply(self, timeline: Timeline, journal: Journal) -> None:
        holdings, states = timeline.holdings, {}
        self._require()
        if self.checkpoint:
            saved = self.checkpoint.read("weights")
            states = {name: state for name, state in saved.items() if name in holdings.entries}
            if holdings.main not in states:
                raise OnwardError(
                    f"{self.path} has weights for {list(saved)}, but none named {holdings.main!r}. "
                    "Write the right one to a file with `onward export --state`, and give that."
                )
        elif self.path:
            states = {holdings.main: {plain_key(key): value for key, value in read_file(self.path).items()}}
        holdings.load_state_dict(states, self.path)
        holdings.start_averages(loaded=list(states))
        if self.path:
            for driver in timeline.drivers.values():
                driver.optimizer.state.clear()
            journal.info(f"Starting at step 0 with the weights of {', '.join(states)} from {self.path}.")


def resume(trainer: Trainer, start: Start) -> bool:
    """Load the run's newest sound checkpoint, if it has any."""
    journal, holdings, settings = trainer.journal, trainer.timeline.holdings, trainer.settings
    found = newest_sound(trainer.path, lambda c: (c.meta, c.read("weights"), c.read("training")), journal)
    if found is None:
        return False
    checkpoint, (meta, weights, training) = found
    old, new = meta["experiment"], trainer.about["experiment"]
    if not (meta["finished"] and start.identity):
        new["weights"] = old["weights"]
    changes = experiment.differences(old, new)
    _refuse_others(changes, trainer, checkpoint)

    same_hardware = meta["hardware"] == trainer.about["hardware"]
    holdings.load_state_dict(
        {name: state for name, state in weights.items() if name in holdings.entries}, checkpoint.path
    )
    trainer.load(meta, training, any(map(experiment.is_rate, changes)), same_hardware)
    if trainer.finished:
        _refuse_stale([key for key in changes if not experiment.is_place(key)], trainer, meta)
        return True

    for step, damaged in checkpoints_in(trainer.path).items():
        if step > trainer.done:
            damaged.path.rename(damaged.path.with_name(f"{damaged.path.name}.damaged-{os.urandom(2).hex()}"))
    journal.info(
        f"Continuing from step {trainer.done}." + " Its own checkpoint takes the place of weights." * bool(start.path)
    )
    for line in experiment.explain(changes, old, new):
        journal.info(f"Changed from step {trainer.done}: {line}")
    if same_hardware and not settings.threads:
        torch.set_num_threads(meta["threads"])  # sums round differently with another number of threads
    elif not same_hardware:
        journal.info(
            "The hardware settings differ from the checkpoint's, so results agree to rounding, not to the bit."
        )
    return True


def _refuse_others(changes: list[str], trainer: Trainer, checkpoint: Checkpoint) -> None:
    old, new, done = checkpoint.meta["experiment"], trainer.about["experiment"], checkpoint.meta["step"]

    def allowed(key: str) -> bool:
        name = experiment.name_of(key)
        return (
            experiment.is_rate(key)
            or experiment.is_length(key)
            or experiment.is_place(key)
            or experiment.not_yet_begun(key, done, old, new)
            or any(name == accepted or name.startswith(f"{accepted}.") for accepted in trainer.settings.accept)
        )

    if refused := [key for key in changes if not allowed(key)]:
        lines = "".join(f"\n  {line}" for line in experiment.explain(refused, old, new))
        raise OnwardError(
            f"{trainer.path} holds a {'finished' if checkpoint.meta['finished'] else 'started'} run of another "
            f"experiment:{lines}\nUndo the change to continue it, or {_fork(trainer, checkpoint.path)}"
        )


def _refuse_stale(changes: list[str], trainer: Trainer, meta: dict[str, Any]) -> None:
    """Nothing is left to train, so the saved weights must be what was asked for."""
    if trainer.out_of_patience and trainer.done <= trainer.timeline.steps:
        changes = [key for key in changes if not experiment.is_length(key)]
    changes = [key for key in changes if experiment.is_rate(key) or experiment.is_length(key)]
    if changes:
        lines = "".join(
            f"\n  {line}" for line in experiment.explain(changes, meta["experiment"], trainer.about["experiment"])
        )
        raise OnwardError(
            f"{trainer.path} is already at step {trainer.done}{' and finished' * meta['finished']}, so this change "
            f"would apply to no step:{lines}\nMake the run longer, or {_fork(trainer, trainer.path)}"
        )


def _fork(trainer: Trainer, source: Path) -> str:
    if "recipe" in trainer.about["config"]:
        return f"start a new run with another --out; add --weights {source} to fork from these weights."
    return f"start a new run with another out=; add weights={str(source)!r} to fork from these weights."
