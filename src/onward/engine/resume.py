"""Continuing a run from its newest sound checkpoint, or refusing to."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from onward.cluster.world import World
from onward.engine import experiment
from onward.engine.best import Best
from onward.engine.crew import Crew
from onward.engine.driver import Driver
from onward.engine.experiment import Change, Experiment
from onward.engine.loop import Trainer
from onward.engine.timeline import Timeline
from onward.errors import OnwardError
from onward.run.checkpoint import Checkpoint, Damaged, checkpoints_in
from onward.run.fork import origin_of
from onward.run.journal import Journal
from onward.run.weights import newest_sound
from onward.settings import Settings


def is_same_run(path: Path, old: Experiment, new: Experiment) -> bool:
    """For a run without a name. Other first weights make another run, unless they merely come from an unseeded script
    or from this very run, or the run is waiting to be continued.
    """
    kinds = set(experiment.changes(old, new).values()) - {Change.PLACE}
    if kinds == {Change.FIRST_WEIGHTS}:
        with contextlib.suppress(Damaged, StopIteration):
            meta = next(iter(checkpoints_in(path).values())).meta
            return not meta["finished"] or not _started_elsewhere(meta, new)
        return True
    return not kinds


def objection_to(facts: Experiment, settings: Settings, meta: dict[str, Any]) -> str:
    """Why a run should not take over the checkpoint with this `meta` from a mirror. A new rate is no reason in a run's
    own directory, but here it may well be another run's command, copied with the URL left in.
    """
    old, done = meta["experiment"], meta["step"]
    new = facts | {key: old[key] for key in ("weights", "first weights")}
    changes = experiment.changes(old, new, done, scored=meta["best"]["step"] is not None)
    refused = _refused(changes, settings, Change.OTHER, Change.RATE)
    if new["steps"] < done:
        return f"{_listed(refused | {'steps': Change.LENGTH}, old, new)}\nGive this run its own URL."
    remedy = f"Give this run its own URL. To continue that one with the change, add {_accepting(refused)}"
    return f"{_listed(refused, old, new)}\n{remedy}" if refused else ""


def _refused(changes: Mapping[str, Change], settings: Settings, *kinds: Change) -> dict[str, Change]:
    def accepted(name: str) -> bool:
        return any(name == key or name.startswith(f"{key}.") for key in settings.accept)

    return {key: kind for key, kind in changes.items() if kind in kinds and not accepted(experiment.name_of(key))}


def _accepting(changes: Mapping[str, Change]) -> str:
    return f"accept={','.join(dict.fromkeys(map(experiment.name_of, changes)))}"


def _listed(changes: Mapping[str, Change], old: Experiment, new: Experiment) -> str:
    return "".join(f"\n  {line}" for line in experiment.explain(changes, old, new))


def _started_elsewhere(meta: dict[str, Any], new: Experiment) -> bool:
    first, last = meta["experiment"]["first weights"], meta["last weights"]
    if not (first and new["first weights"]):
        return False
    return not (experiment.same_weights(first, new) or experiment.same_weights(last, new))


class Earlier:
    """The checkpoint that a run continues from, and how the command differs from the one that wrote it."""

    def __init__(self, checkpoint: Checkpoint, timeline: Timeline, world: World, about: dict[str, Any]) -> None:
        self.checkpoint, self.meta, self.timeline, self.about = checkpoint, checkpoint.meta, timeline, about
        self.run, self.done = checkpoint.path.parents[1], self.meta["step"]
        self.old, self.new = self.meta["experiment"], about["experiment"]
        self.inherited = origin_of(self.run).get("step") == self.done  # a fork has not saved a step of its own yet
        self.gives_weights = bool(self.new["weights"])
        if not (self.meta["finished"] and self.gives_weights):
            self.new["weights"] = self.old["weights"]
        self.other_start = _started_elsewhere(self.meta, self.new)
        self.new["first weights"] = self.old["first weights"]
        self.changes = experiment.changes(self.old, self.new, self.done, scored=self.meta["best"]["step"] is not None)
        # Under local SGD each process saved its own weights and optimizer.
        self.rank = world.rank % self.meta["writers"] if self.old["sync_every"] and timeline.settings.sync_every else 0

    @classmethod
    def find(
        cls, run: Path, timeline: Timeline, world: World, about: dict[str, Any], journal: Journal
    ) -> "Earlier | None":
        def verify(checkpoint: Checkpoint) -> None:
            """The processes share the reading."""
            problem, files = None, []
            try:
                files = checkpoint.files("weights", "training")
                for name in files[world.rank :: world.size]:
                    checkpoint.verified(name)
            except Damaged as damage:
                problem = str(damage)
            if problem := next(filter(None, world.gather(problem)), None):
                raise Damaged(problem)
            checkpoint.sound.update(files)

        checkpoint = newest_sound(world.from_leader(lambda: checkpoints_in(run)), verify, journal)
        if checkpoint is None:
            return None
        earlier = cls(checkpoint, timeline, world, about)
        if not earlier.inherited:
            earlier._refuse_another_experiment()
        return earlier

    def load_weights(self) -> None:
        holdings, saved = self.timeline.holdings, self.checkpoint.read("weights", self.rank)
        holdings.start_averages(loaded=[])  # for stages that the run has only now grown to include
        holdings.load_saved(saved, self.checkpoint.path)
        if self.inherited:  # an average that the fork adds
            holdings.start_averages(loaded=[name for name in holdings.entries if name in saved])

    def restore(self, trainer: Trainer) -> None:
        journal, sharded = trainer.journal, trainer.crew.shards is not None
        own = self.checkpoint.read("training", self.rank, later=lambda key: sharded and "/slots/" in key)
        leaders = self.checkpoint.read("training") if self.rank else own
        self._load(trainer, own, leaders)
        if self.other_start and not (self.gives_weights or self.inherited):
            journal.warn(
                "The model has other first weights than this run began with. They are replaced by the checkpoint's; "
                "to train from them, use another directory."
            )
        if self.inherited and self.done >= self.timeline.steps:
            raise OnwardError(f"The fork begins at step {self.done}, so it has no step to take. Give it more steps.")
        if self.inherited and self.meta["finished"]:
            trainer.best.stale = 0
        if trainer.finished:
            self._refuse_stale_weights(trainer)
            return

        for step, damaged in checkpoints_in(self.run).items() if trainer.world.leads else ():
            if step > self.done:
                damaged.path.rename(damaged.path.with_name(f"{damaged.path.name}.damaged-{os.urandom(2).hex()}"))
        journal.info(f"Continuing from step {self.done}.")
        if self.gives_weights:
            journal.info("The run's own checkpoint takes the place of the given weights.")
        for line in experiment.explain(self.changes, self.old, self.new):
            journal.info(f"Changed from step {self.done}: {line}")
        if self.meta["hardware"] != self.about["hardware"]:
            journal.info(
                "The hardware settings differ from the checkpoint's: the samples are the same, but not the bits."
            )
        elif not self.timeline.settings.threads:
            torch.set_num_threads(self.meta["threads"])  # sums round differently with another number of threads

    def _load(self, trainer: Trainer, own: dict[str, Any], leaders: dict[str, Any]) -> None:
        """`own` and `leaders` are what `Trainer.save` calls `training`. They differ only under local SGD."""
        meta, crew = self.meta, trainer.crew
        trainer.done, trainer.metrics_bytes, trainer.latest = self.done, meta["metrics_bytes"], meta["latest"]
        others = (key.rpartition("/")[2] for key, kind in self.changes.items() if kind is Change.OTHER)
        trainer.best = (
            Best() if self.inherited and any(key.startswith("best") for key in others) else Best(**meta["best"])
        )
        trainer.stepper_state = own["stepper"]
        trainer.meter.load_state_dict(own["meter"])
        for name, driver in self.timeline.drivers.items():
            if state := own["drivers"].get(name):
                self._load_driver(driver, name, state, crew)
        if meta["hardware"] == self.about["hardware"] and not (
            self.inherited and Change.OTHER in self.changes.values()
        ):
            trainer.tiers.load_state_dict(leaders["tiers"][crew.world.rank])
        if crew.synchronizer and leaders["synchronizer"]:
            crew.synchronizer.load_state_dict(leaders["synchronizer"])

    def _load_driver(self, driver: Driver, name: str, state: dict[str, Any], crew: Crew) -> None:
        """What the command has changed wins over what was saved. Another optimizer has no use for any of it."""
        options = {
            key.partition("optimizer")[2].lstrip(".") for key in self.changes if key.startswith(f"{name}optimizer")
        }
        another, new_rates = bool(options & {"", "params"}), Change.RATE in self.changes.values()
        if not another:
            driver.load_state_dict(state | {"slots": crew.own_slots(driver, state["slots"])}, new_rates, options)
        if another or new_rates:
            driver.replay(state["scores"], *self.timeline.seen_by(driver, self.done))

    def _refuse_another_experiment(self) -> None:
        if refused := _refused(self.changes, self.timeline.settings, Change.OTHER):
            unseeded = any("data" in key for key in refused) and "recipe" not in self.about["config"]
            raise OnwardError(
                f"{self.run} holds a {'finished' if self.meta['finished'] else 'started'} run of another experiment:"
                f"{_listed(refused, self.old, self.new)}\nUndo the change to continue it, or {self._fork()}\n"
                + "If the script draws or splits its data at random, seed that. " * unseeded
                + f"If the change is harmless, add {_accepting(refused)}"
            )

    def _refuse_stale_weights(self, trainer: Trainer) -> None:
        """Nothing is left to train, so the saved weights must be what was asked for."""
        stopped_early = trainer.out_of_patience and self.done <= self.timeline.steps
        kinds = [Change.RATE] if stopped_early else [Change.RATE, Change.LENGTH]
        if unused := {key: kind for key, kind in self.changes.items() if kind in kinds}:
            raise OnwardError(
                f"{self.run} is already at step {self.done}{' and finished' * self.meta['finished']}, so this change "
                f"would apply to no step:{_listed(unused, self.old, self.new)}\nMake the run longer, or {self._fork()}"
            )

    def _fork(self) -> str:
        source = self.checkpoint.path
        if "recipe" in self.about["config"]:
            return f"start a new run with another --out, or branch off with `onward fork {source} --out DIR`."
        return f"start a new run with another out=; add fork={str(source)!r} to branch off from here."
