"""The processes of a run, and the collectives between them. With one process, each collective does nothing."""

import atexit
import contextlib
import functools
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous

from onward.cluster.attempt import fresh_keys
from onward.cluster.placement import Placement, find_placement
from onward.cluster.watch import PeerLost, Watch, pulse
from onward.errors import OnwardError

Value = TypeVar("Value")

# Hangs are found by `Watch`. This only ends a deadlock, and must outlast one process's compilation or scoring.
_LONGEST_WAIT = timedelta(hours=6)
_BUCKET_BYTES = 2**26
_SMALL_BYTES = 2**20


class World:
    def __init__(self, rank: int = 0, size: int = 1, host: Any = None, spare: Any = None) -> None:
        self.rank, self.size = rank, size
        self.host, self.spare = host, spare  # gloo groups, by which hosts agree without waiting for their GPUs
        self.waited = 0.0  # seconds in collectives

    @property
    def leads(self) -> bool:
        """Whether this is the process that logs and keeps the run directory."""
        return self.rank == 0

    def for_another_thread(self) -> "World":
        return World(self.rank, self.size, self.spare)

    def add(self, tensor: Tensor) -> Tensor:
        """Replace a tensor by its sum over all processes."""
        if self.size > 1:
            with self._waiting():
                if tensor.is_cpu and tensor.nbytes <= _SMALL_BYTES and self.size.bit_count() == 1:
                    self._add_by_doubling(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
                else:
                    dist.all_reduce(tensor, group=self.host if tensor.is_cpu else None)
        return tensor

    def _add_by_doubling(self, tensor: Tensor) -> None:
        """A small message costs by the hop, and this makes log₂ N where gloo's ring makes 2(N − 1). Partners add the
        same two numbers, so all end with the same bits.
        """
        theirs = torch.empty_like(tensor)
        for bit in range(self.size.bit_length() - 1):
            partner = self.rank ^ (1 << bit)
            for transfer in self.host.recv([theirs], partner, 0), self.host.send([tensor], partner, 0):
                transfer.wait()
            tensor.add_(theirs)

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            with self._waiting():
                dist.all_gather_object(values, value, self.host)
        return values

    def collect(self, value: Value) -> list[Value]:
        """Every process's value on the leader, and nothing on the others."""
        values = [value] * self.size * self.leads
        if self.size > 1:
            with self._waiting():
                dist.gather_object(value, values if self.leads else None, 0, self.host)
        return values

    def from_leader(self, make: Callable[[], Value]) -> Value:
        """Call `make` on the leader alone, and give all its result."""
        box: list[Any] = [make() if self.leads else None]
        if self.size > 1:
            with self._waiting():
                dist.broadcast_object_list(box, 0, self.host)
        return box[0]

    def barrier(self) -> None:
        self.add(torch.zeros(1, device="cpu"))

    def copy_leaders(self, tensors: Sequence[Tensor], placed: bool = True) -> None:
        """Overwrite tensors with the leader's. Hosts carry those not yet `placed` on the run's device."""
        for flat in flattened(tensors) if self.size > 1 else ():
            message = flat if placed else flat.cpu()
            with self._waiting():
                dist.broadcast(message.view(torch.uint8), 0, self.host if message.is_cpu else None)
            flat.copy_(message)

    def average(self, tensors: Sequence[Tensor]) -> None:
        for flat in flattened(tensors):
            self.add(flat).div_(self.size)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            with pulse.patient():
                yield
            self.waited += time.perf_counter() - started
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise PeerLost(str(error)) from error


def flattened(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Tensors joined into a few long ones, in an order that their shapes fix. Changes to those are copied back."""
    buckets: dict[Any, list[list[Tensor]]] = {}
    filled: dict[Any, int] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        if filled.get(kind, _BUCKET_BYTES) >= _BUCKET_BYTES:
            buckets.setdefault(kind, []).append([])
            filled[kind] = 0
        buckets[kind][-1].append(tensor.detach())
        filled[kind] += tensor.nbytes
    for bucket in (bucket for of_kind in buckets.values() for bucket in of_kind):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        yield flat
        parts = flat.split([tensor.numel() for tensor in bucket])
        torch._foreach_copy_(bucket, [part.view_as(tensor) for part, tensor in zip(parts, bucket, strict=True)])


def placement() -> Placement:
    if dist.is_available() and dist.is_initialized():  # by the user's script, or by an earlier run in it
        local = find_placement(os.environ)
        known = local.size == dist.get_world_size()
        return local if known else Placement(dist.get_rank(), dist.get_world_size(), dist.get_rank())
    return find_placement(os.environ)


def join(place: Placement, backend: str, device: torch.device, timeout: float) -> World:
    """Meet the other processes. The groups last until the script ends, so that it can train again."""
    if place.size == 1:
        return World()
    if backend == "auto":
        backend = "nccl" if device.type == "cuda" else "gloo"
    if backend == "nccl" and device.type != "cuda":
        raise OnwardError("backend: nccl needs CUDA GPUs. Use backend=auto.")
    if not dist.is_initialized():
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
        if place.local_size == place.size and loopback:  # one machine: nothing need listen on the network
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        host = f"[{place.address}]" if ":" in place.address else place.address
        try:
            url = f"tcp://{host}:{place.port}"
            store, _, _ = next(rendezvous(url, place.rank, place.size, timeout=timedelta(seconds=timeout)))
            if "TORCHELASTIC_RUN_ID" in os.environ:
                store = fresh_keys(store, place.rank, place.size, timeout)
            dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=_LONGEST_WAIT)
        except (RuntimeError, TimeoutError) as error:
            raise OnwardError(
                f"Process {place.rank} of {place.size} could not meet the others at {host}:{place.port}: "
                f"{str(error).splitlines()[0]}\nCheck that all were started and can reach it, or raise timeout."
            ) from None
        atexit.register(_leave)
    world = World(place.rank, place.size, *_host_groups(dist.group.WORLD))
    world.add(torch.zeros(1, device=device))  # NCCL takes its memory at first use, which must not be at the peak
    return world


@functools.cache
def _host_groups(_default_group: Any) -> tuple[Any, ...]:
    with _threads_that_wait_their_turn():
        return tuple(dist.new_group(backend="gloo", timeout=_LONGEST_WAIT) for _ in range(2))


@contextlib.contextmanager
def _threads_that_wait_their_turn() -> Iterator[None]:
    """With every core busy, gloo's threads pre-empt the one that holds their lock, then spin for a whole time slice.

    Under Linux's batch policy they do not pre-empt. Threads inherit the policy of the one that starts them.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _leave() -> None:
    _host_groups.cache_clear()
    if dist.is_initialized() and not pulse.failed:  # after a failure, NCCL would wait for collectives that never end
        dist.destroy_process_group()


@contextlib.contextmanager
def watched(world: World, timeout: float, record: Callable[[str], None]) -> Iterator[None]:
    """If the block fails or hangs on one process, it ends on all. `record` is told of a hang."""
    if world.size == 1:
        yield
        return
    # The store may outlive a restart, so each run has keys of its own.
    prefix = world.from_leader(lambda: f"onward/{os.urandom(8).hex()}")
    store = dist.distributed_c10d._get_default_store().clone()
    store.set_timeout(timedelta(seconds=timeout))
    watch = Watch(dist.PrefixStore(prefix, store), world.rank, world.size, timeout, record)  # type: ignore[attr-defined]
    watch.thread.start()
    try:
        yield
        world.barrier()
    except BaseException as error:
        if (first := watch.blame(error)) is error:
            raise
        raise first from None
    finally:
        watch.stop()
    world.barrier()  # the leader may hold the store, and must stay until nobody watches it
