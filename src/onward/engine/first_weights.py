"""The weights that a new run begins with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from onward.cluster.world import World
from onward.data.seeding import key_for, seed_all
from onward.engine.state import plain_key, plain_state
from onward.engine.timeline import Timeline
from onward.errors import OnwardError
from onward.readers.weights import misfits, read_file, require_fit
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
        own = {name: plain_state(e) for name in states if isinstance(e := holdings.entries[name], nn.Module | Tensor)}
        new = [
            key for key, value in own.get(holdings.main, {}).items() if _is_same(value, states[holdings.main].get(key))
        ]
        if left_out := misfits(own, states):
            states = self._fitted(own, states, recipe.partial_weights)
        holdings.load_state_dict(states, self.path)
        if isinstance(recipe, Recipe) and not self.path:
            if not recipe.shard:  # with it, a whole model may not fit
                holdings.to(timeline.hardware.device)
            seed_all(key_for(recipe.seed, "first weights"), timeline.hardware.device)
            world.from_leader(lambda: recipe.fill_first_weights(holdings.entries))
        holdings.start_averages(loaded=list(states))
        world.copy_leaders(holdings.tensors(), placed=False)
        used = [driver.optimizer for driver in timeline.drivers.values() if driver.has_stepped]
        if used and not self.path:
            journal.warn(
                "The optimizer has taken steps before, so this new run goes on from the model as it is now. For a "
                "fresh start, build both again: in a notebook, in the cell that trains them."
            )
        if self.path:
            for optimizer in used:
                optimizer.state.clear()
            journal.info(f"Starting at step 0 with the weights of {', '.join(states)} from {self.path}.")
        if new:
            journal.info(f"These are not from there, but new: {', '.join(new)}.")
        if left_out:
            journal.info("\n".join([f"{len(left_out)} tensors do not fit, and were not loaded:", *left_out]))

    def _fitted(self, own: dict[str, Any], states: dict[str, Any], allowed: bool) -> dict[str, Any]:
        """The given weights where they fit, and the models' own elsewhere."""
        fitting = {
            name: {k: v for k, v in states[name].items() if k in state and _shape(v) == _shape(state[k])}
            for name, state in own.items()
        }
        if not (allowed and next(iter(fitting.values()))):
            offer = ", or add partial_weights=true to load what fits" * bool(next(iter(fitting.values())))
            require_fit(own, states, self.path, f"Build the model that wrote them{offer}.")
        return states | {name: own[name] | fitting[name] for name in own}

    def _read(self, path: Path, timeline: Timeline) -> dict[str, Any]:
        holdings, recipe = timeline.holdings, timeline.settings
        if not self.checkpoint:
            weights = recipe.weights_from(holdings.entries, path) if isinstance(recipe, Recipe) else read_file(path)
            by_model = _by_model(weights, holdings.main).items()
            return {name: {plain_key(key): value for key, value in state.items()} for name, state in by_model}
        saved = self.checkpoint.read("weights")
        if holdings.main not in saved:
            raise OnwardError(
                f"{path} has weights for {list(saved)}, but none named {holdings.main!r}. "
                "Write the right one to a file with `onward export --state`, and give that."
            )
        if isinstance(recipe, Recipe):
            facts = self.checkpoint.meta.get("found", {})
            saved |= _by_model(recipe.weights_of_run(holdings.entries, saved[holdings.main], facts), holdings.main)
        return {name: saved[name] for name in holdings.entries if name in saved}


def _by_model(weights: Mapping[str, Any], main: str) -> dict[str, Any]:
    several = isinstance(weights.get(main), Mapping)
    return {main: weights[main], **weights} if several else {main: weights}


def _shape(value: Any) -> object:
    return getattr(value, "shape", None)


def _is_same(own: Any, given: Any) -> bool:
    return (
        isinstance(own, Tensor) and isinstance(given, Tensor) and own.numel() > 0 and own.data_ptr() == given.data_ptr()
    )
