"""The weights that a new run begins with."""

from pathlib import Path
from typing import Any

from torch import Tensor

from onward.cluster.world import World
from onward.data.seeding import key_for, seed_all
from onward.engine.state import plain_key, plain_state
from onward.engine.timeline import Timeline
from onward.errors import OnwardError
from onward.readers.weights import read_file
from onward.recipe import Recipe
from onward.run.checkpoint import digest
from onward.run.files import files_named
from onward.run.journal import Journal
from onward.run.weights import locate


class FirstWeights:
    """Those of the file, checkpoint or run at `path`, or else the leader's, which a recipe may first fill. With a named
    run directory, `path` may be gone by the time that the run restarts.
    """

    def __init__(self, path: Path | None, needed: bool) -> None:
        self.path, self.checkpoint, self.identity = path, None, None
        if path and path.is_dir():
            self.checkpoint = locate(path, "last", Journal())
            self.identity = digest(self.checkpoint.verified("weights.safetensors"))[:16]
        elif path and (files := files_named(path)):
            self.identity = "".join(digest(file)[:16] for file in files)
        elif needed:
            self._require()

    def _require(self) -> None:
        if self.path and not self.identity:
            raise OnwardError(f"weights: {self.path} does not exist. Give a weights file, a checkpoint or a run.")

    def apply(self, timeline: Timeline, world: World, journal: Journal) -> None:
        holdings, recipe = timeline.holdings, timeline.settings
        self._require()
        states = self._read(self.path, timeline) if self.path else {}
        own = plain_state(holdings.entries[holdings.main]) if isinstance(recipe, Recipe) and states else {}
        new = [key for key, value in own.items() if _is_same(value, states[holdings.main].get(key))]
        holdings.load_state_dict(states, self.path)
        if isinstance(recipe, Recipe) and not self.path:
            if not recipe.shard:  # with it, a whole model may not fit
                holdings.to(timeline.hardware.device)
            seed_all(key_for(recipe.seed, "first weights"), timeline.hardware.device)
            world.from_leader(lambda: recipe.fill_first_weights(holdings.entries))
        holdings.start_averages(loaded=list(states))
        world.copy_leaders(holdings.tensors(), placed=False)
        if self.path:
            for driver in timeline.drivers.values():
                driver.forget()
            journal.info(f"Starting at step 0 with the weights of {', '.join(states)} from {self.path}.")
        if new:
            journal.info(f"These are not from there, but new: {', '.join(new)}.")

    def _read(self, path: Path, timeline: Timeline) -> dict[str, Any]:
        holdings, recipe = timeline.holdings, timeline.settings
        if not self.checkpoint:
            weights = recipe.weights_from(holdings.entries, path) if isinstance(recipe, Recipe) else read_file(path)
            return {holdings.main: {plain_key(key): value for key, value in weights.items()}}
        saved = self.checkpoint.read("weights")
        if holdings.main not in saved:
            raise OnwardError(
                f"{path} has weights for {list(saved)}, but none named {holdings.main!r}. "
                "Write the right one to a file with `onward export --state`, and give that."
            )
        if isinstance(recipe, Recipe):
            facts = self.checkpoint.meta.get("found", {})
            saved[holdings.main] = recipe.weights_of_run(holdings.entries, saved[holdings.main], facts)
        return {name: state for name, state in saved.items() if name in holdings.entries}


def _is_same(own: Any, given: Any) -> bool:
    return (
        isinstance(own, Tensor) and isinstance(given, Tensor) and own.numel() > 0 and own.data_ptr() == given.data_ptr()
    )
