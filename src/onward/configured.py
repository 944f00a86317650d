"""Training the recipe that a `Config` names."""

from pathlib import Path

from onward.config import Config
from onward.engine.start import Start, launch
from onward.run.fork import Fork
from onward.trained import first_state


def train_recipe(config: Config, name: str, out: Path | None, weights: Path | None, fork: Fork | None = None) -> None:
    """What each process of a run does, however it was started."""
    recipe, found_as = config.recipe()
    launch(recipe.stages(first_state(recipe)), recipe, Start(out, weights, fork, found_as, name))
