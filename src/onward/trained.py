"""Using a checkpoint: its settings, its models and its scores."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onward.cluster.placement import Placement
from onward.cluster.signals import Requests
from onward.cluster.world import World
from onward.config import Config
from onward.data.seeding import generators_preserved, key_for, seed_all
from onward.engine.crew import Crew
from onward.engine.evaluation import evaluate
from onward.engine.hardware import Hardware
from onward.engine.state import Holdings
from onward.engine.timeline import Timeline
from onward.errors import OnwardError
from onward.plan import State
from onward.recipe import Recipe
from onward.run.checkpoint import Checkpoint
from onward.run.journal import Journal
from onward.run.weights import locate


def load(
    run: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    at: str | int = "last",
    name: str | None = None,
    device: str | torch.device | None = None,
) -> nn.Module:
    """A run's trained model, in evaluation mode: the main one, or its average if it has one.

    Args:
        run: A run directory or one of its checkpoints.
        model: What to fill. A run of `fit` or `train` needs it, since a checkpoint holds no code.
        at: "last", "best" or a step.
        name: Another of the run's models, such as "model" for the weights that were not averaged.
        device: Left out, the CPU, or wherever the given model is.
    """
    checkpoint = locate(Path(run).expanduser(), str(at), Journal())
    saved, name = checkpoint.read("weights"), name or checkpoint.meta["preferred"]
    if name not in saved:
        raise OnwardError(f"name: {checkpoint.path} has no {name!r}. Choose one of {', '.join(saved)}.")
    if model is None:
        with generators_preserved(torch.device("cpu")):
            model = first_state(Trained(checkpoint, ["device=cpu"]).recipe).get(name)
    if not isinstance(model, nn.Module):
        raise OnwardError(f"onward.load gives a torch.nn.Module, which {name!r} is not. Use `onward export --state`.")
    Holdings([{name: model}]).load_saved(saved, checkpoint.path)
    return model.eval() if device is None else model.eval().to(device)


def first_state(recipe: Recipe) -> State:
    """A recipe's models as the seed makes them. The generators stay seeded, for whatever its stages draw."""
    seed_all(key_for(recipe.seed, "state"))
    return recipe.state()


class Trained:
    def __init__(self, checkpoint: Checkpoint, overrides: Sequence[str]) -> None:
        self.checkpoint, self.step = checkpoint, checkpoint.meta["step"]
        saved = checkpoint.meta["config"]
        if "recipe" not in saved:
            raise OnwardError(
                f"{checkpoint.path} was trained by a script, which alone can build its model. "
                "There, `onward.load(run, model)` fills it; `onward export` writes its weights to a file."
            )
        for key in (assignment.partition("=")[0] for assignment in overrides):
            if key in saved.get("sample", ()):
                raise OnwardError(f"{key} is a setting of training. To change how samples are drawn, use sample.{key}.")
        here = {"device": "auto", "threads": None, "workers": None}  # this may be another machine
        self.recipe, _ = Config().merge(saved | here, str(checkpoint.path)).override(overrides).recipe()
        vars(self.recipe).update(found_facts=checkpoint.meta.get("found", {}), is_trained=True)
        self.hardware = Hardware.choose(self.recipe, Placement())

    def _load(self, holdings: Holdings) -> None:
        holdings.load_saved(self.checkpoint.read("weights"), self.checkpoint.path)
        holdings.to(self.hardware.device)

    def scores(self, journal: Journal) -> dict[str, Any]:
        with self.hardware.configured(self.recipe):
            timeline = Timeline(self.recipe.stages(first_state(self.recipe)), self.recipe, self.hardware, World())
            leg = timeline.leg_at(self.step)
            if not leg.evals:
                raise OnwardError(f"{type(self.recipe).__name__} has no evals. Add an onward.Eval to its stage.")
            for note in leg.stage.notes:
                journal.info(note)
            self._load(timeline.holdings)
            crew = Crew(timeline, World(), Requests(self.recipe.save_minutes))
            scores: dict[str, Any] = {}
            with self.hardware.suited_to(timeline.holdings.parameters.values()):
                for evaluation in leg.evals:
                    scores |= evaluate(crew, leg, evaluation, self.step, self.checkpoint.meta["trained"], journal)
            return scores

    @contextlib.contextmanager
    def state(self) -> Iterator[State]:
        """The trained models, on the device, in evaluation mode and without gradients."""
        with self.hardware.configured(self.recipe):
            state = first_state(self.recipe)
            holdings = Holdings([state])
            self._load(holdings)
            with self.hardware.suited_to(holdings.parameters.values()), holdings.evaluating(), self.hardware.autocast():
                yield state
