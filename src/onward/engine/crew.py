"""How the state is arranged over the processes for the length of a run."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from onward.cluster.batch_norm import SharedStatistics, layers_to_share
from onward.cluster.local_sgd import Synchronizer
from onward.cluster.signals import Requests
from onward.cluster.world import World
from onward.engine.driver import Driver
from onward.engine.peers import Peers
from onward.engine.recompute import recomputing
from onward.engine.timeline import Timeline

if TYPE_CHECKING:
    from onward.cluster.shards import Shards

Returned = TypeVar("Returned")


@dataclass
class Crew:
    """With one process, or with none of the three options, each process simply holds all the state."""

    timeline: Timeline
    world: World
    requests: Requests
    shards: "Shards | None" = None
    norms: SharedStatistics | None = None
    synchronizer: Synchronizer | None = None

    @property
    def exchanges_gradients(self) -> bool:
        return self.world.size > 1 and not self.synchronizer

    @property
    def why_eager(self) -> str | None:
        """The compiler may reorder collectives, differently on each process."""
        return "shard=true" if self.shards else "batch norm is synchronised" if self.norms else None

    def peers(self, driver: Driver) -> Peers | None:
        if not self.exchanges_gradients:
            return None
        return Peers(self.world, driver.flat, self.requests, self.norms, sharded=self.shards is not None)

    def writers(self) -> World | None:
        """Those who save with this process, or None if the leader saves for it."""
        if self.shards or self.synchronizer:
            return self.world.for_another_thread()
        return World() if self.world.leads else None

    def call(self, function: Callable[[], Returned], counts: bool = True) -> Returned:
        """Run code that uses the models. It does not `count` if it only keeps this process in step."""
        if self.norms:
            self.norms.counts = counts
        return self.shards.root(function) if self.shards else function()

    def after_step(self, done: int, last: bool) -> None:
        """Agree on requests to stop or save, unless they came with the gradients. Local SGD meets here."""
        if self.synchronizer:
            if not last and done % (self.timeline.settings.sync_every or 1):
                return
            trained = {id(parameter) for parameter in self.timeline.optimized}
            self.synchronizer.meet([t for t in self.timeline.holdings.changing() if id(t) not in trained])
            self.requests.agree([any(flags) for flags in zip(*self.world.gather(self.requests.own()), strict=True)])
        elif self.world.size == 1:
            self.requests.agree(self.requests.own())

    @contextlib.contextmanager
    def with_one_model(self) -> Iterator[None]:
        """Between meetings of local SGD, all evaluate the leader's weights, which are those that `export` gives."""
        tensors = [tensor.detach() for tensor in self.timeline.holdings.changing()] if self.synchronizer else []
        own = [tensor.clone() for tensor in tensors]
        self.world.copy_leaders(tensors)
        yield
        for tensor, saved in zip(tensors, own, strict=True):
            tensor.copy_(saved)

    def own_slots(self, driver: Driver, slots: dict[int, Any]) -> dict[int, Any]:
        """Saved optimizer state, cut to this process's rows where parameters are sharded."""
        if not self.shards:
            return slots
        return {index: self.shards.slots_for(driver.parameters[index], own) for index, own in slots.items()}


@contextlib.contextmanager
def arranged(timeline: Timeline, world: World, requests: Requests) -> Iterator[Crew]:
    settings, holdings, device = timeline.settings, timeline.holdings, timeline.hardware.device
    crew, several = Crew(timeline, world, requests), world.size > 1
    with contextlib.ExitStack() as undo:
        if (
            several
            and not settings.sync_every
            and (layers := layers_to_share(holdings.modules, settings.sync_batch_norm))
        ):
            crew.norms = SharedStatistics(layers, world, device)
            undo.enter_context(crew.norms.installed())
        if settings.recompute:
            undo.enter_context(recomputing(holdings.trained_modules))
        if several and settings.shard:
            from onward.cluster.shards import Shards  # takes a second to import

            crew.shards = Shards(holdings.modules, world, device)
            undo.enter_context(crew.shards.installed([driver.optimizer for driver in timeline.drivers.values()]))
        holdings.to(device)
        for driver in timeline.drivers.values():
            driver.place()
        if settings.sync_every:
            crew.synchronizer = Synchronizer(timeline.optimized, world, settings.block_momentum)
        yield crew
