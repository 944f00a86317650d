"""Using a checkpoint of a recipe: its settings, its models and its scores."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from onward.cluster.placement import Placement
from onward.cluster.signals import Requests
from onward.cluster.world import World
from onward.config import Config
from onward.data.seeding import key_for, seed_all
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
                "`onward export` writes its weights to a file that the script can load."
            )
        for key in (assignment.partition("=")[0] for assignment in overrides):
            if key in saved.get("sample", ()):
                raise OnwardError(f"{key} is a setting of training. To change how samples are drawn, use sample.{key}.")
        here = {"device": "auto", "threads": None, "workers": None}  # this may be another machine
        self.recipe, _ = Config().merge(saved | here, str(checkpoint.path)).override(overrides).recipe()
        vars(self.recipe).update(found_facts=checkpoint.meta.get("found", {}), is_trained=True)
        self.hardware = Hardware.choose(self.recipe, Placement())

    def _load(self, holdings: Holdings) -> None:
        saved = self.checkpoint.read("weights")
        holdings.load_state_dict(
            {name: saved[name] for name in holdings.entries if name in saved}, self.checkpoint.path
        )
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
