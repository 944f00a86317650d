"""The weights that a new run begins with."""

from pathlib import Path

from onward.cluster.world import World
from onward.engine.state import plain_key
from onward.engine.timeline import Timeline
from onward.errors import OnwardError
from onward.run.checkpoint import digest
from onward.run.journal import Journal
from onward.run.weights import locate, read_file


class FirstWeights:
    """Those of the file, checkpoint or run at `path`, or else the leader's. With a named run directory, `path` may be
    gone by the time that the run restarts.
    """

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

    def apply(self, timeline: Timeline, world: World, journal: Journal) -> None:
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
        world.copy_leaders(holdings.tensors(), placed=False)
        if self.path:
            for driver in timeline.drivers.values():
                driver.forget()
            journal.info(f"Starting at step 0 with the weights of {', '.join(states)} from {self.path}.")
