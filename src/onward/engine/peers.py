"""What the processes exchange in a phase: terms, gradients, and whether any ran out of memory or must stop."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from onward.cluster.batch_norm import SharedStatistics
from onward.cluster.signals import Requests
from onward.cluster.world import World
from onward.engine.memory import TooLarge, retriable
from onward.engine.terms import Term, Terms
from onward.errors import OnwardError


class FlatGradients:
    """One optimizer's gradients side by side, with room behind them, so that one all-reduce carries everything."""

    def __init__(self, parameters: Sequence[Tensor], device: torch.device) -> None:
        self.candidates, self.device, self.on_host = parameters, device, device.type == "cpu"
        self.dtype = functools.reduce(torch.promote_types, (p.dtype for p in parameters), torch.float32)
        self._allocate(1024)

    def _allocate(self, room: int) -> None:
        self.trainable = [parameter.requires_grad for parameter in self.candidates]
        self.parameters = list(itertools.compress(self.candidates, self.trainable))
        self.length = sum(parameter.numel() for parameter in self.parameters)
        self.flat = torch.zeros(self.length + room, dtype=self.dtype, device=self.device)
        parts = self.flat[: self.length].split([parameter.numel() for parameter in self.parameters])
        # A gradient has its parameter's strides, which fused optimizers rely on.
        self.views = [
            part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for parameter, part in zip(self.parameters, parts, strict=True)
        ]

    def kinds(self) -> list[bool]:
        """For each parameter, whether it has a gradient here; then, whether that is sparse."""
        if self.trainable != [parameter.requires_grad for parameter in self.candidates]:  # a layer was thawed or frozen
            self._allocate(1024)
        gradients = [parameter.grad for parameter in self.parameters]
        return [g is not None for g in gradients] + [g is not None and g.is_sparse for g in gradients]

    def pack(self, tail: Tensor, factor: Any) -> Tensor:
        if len(self.flat) < self.length + len(tail):
            self._allocate(len(tail))
        present = [(view, p.grad) for view, p in zip(self.views, self.parameters, strict=True) if p.grad is not None]
        if len(present) < len(self.views):
            self.flat.zero_()
        if self.on_host and factor is not None:  # a CPU pays by the pass over memory, a GPU by the kernel
            for view, gradient in present:
                torch.mul(gradient.to_dense().to(self.dtype), factor, out=view)
        elif present:
            torch._foreach_copy_([view for view, _ in present], [gradient.to_dense() for _, gradient in present])
            if factor is not None:
                self.flat[: self.length].mul_(factor)
        message = self.flat[: self.length + len(tail)]
        message[self.length :] = tail
        return message

    def unpack(self, kinds: Sequence[float]) -> None:
        """A parameter that no process used keeps no gradient, so that the optimizer leaves it alone, as on one."""
        for i, (parameter, view) in enumerate(zip(self.parameters, self.views, strict=True)):
            if kinds[i]:
                gradient = view if view.dtype == parameter.dtype else _cast(view, parameter.dtype)
                parameter.grad = gradient.to_sparse(1) if kinds[len(self.views) + i] else gradient


def _cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    return (values if dtype.is_complex else values.real).to(dtype)


class Peers:
    """One phase's dealings with the other processes.

    Messages are laid out by a list of the terms that any process has returned so far. A process that has no samples,
    or ran out of memory, can therefore still take part, and it gets the same terms back as all the others.
    """

    def __init__(
        self, world: World, flat: FlatGradients, requests: Requests, norms: SharedStatistics | None, sharded: bool
    ) -> None:
        self.world, self.flat, self.requests, self.norms, self.sharded = world, flat, requests, norms, sharded
        #: Whether the passes themselves hold collectives, so that all processes must make the same ones.
        self.lockstep = sharded or norms is not None
        self.known: dict[str, tuple[tuple[int, ...], bool]] = {}  # each term's shape, and whether it is trained
        self.failure: str | None = None

    @property
    def trained(self) -> list[str]:
        return [name for name, (_, trained) in self.known.items() if trained]

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Running out of memory in this block is kept for the next exchange, which raises it on all processes."""
        try:
            with retriable():
                yield
        except TooLarge as error:
            if self.sharded:  # the others are waiting inside the pass
                raise
            self.failure = f"process {self.world.rank}: {error}"

    def add(self, terms: Terms, gradients: bool = False, factor: Any = None, alike: bool = True) -> tuple[Terms, bool]:
        """Sum terms over all processes, and gradients × `factor` if asked. Also says whether all were `alike`."""
        if self.norms:
            self.norms.finish()
        while True:
            own = {name: (tuple(term.total.shape), term.weight is not None) for name, term in terms.items()}
            news = any(self.known.get(name) not in (kind, (kind[0], True)) for name, kind in own.items())
            flags: list[float] = [self.failure is not None, news, not alike]
            numbers, tensors = self._describe({} if news else terms)
            parts: list[list[Any]] = [flags, self.requests.own(), numbers, self.flat.kinds() if gradients else []]
            (flags, requests, numbers, kinds), values = self._sum(parts, tensors, gradients, factor)
            self.requests.agree(requests)
            if flags[0]:
                causes, self.failure = self.world.gather(self.failure), None
                raise TooLarge(next(filter(None, causes)))
            if not flags[1]:
                break
            self._learn(self.world.gather(own))
        if gradients:
            self.flat.unpack(kinds)
        return self._rebuild(numbers, values), not flags[2]

    def _learn(self, reports: Sequence[dict[str, tuple[tuple[int, ...], bool]]]) -> None:
        shapes: dict[str, tuple[int, ...]] = {}
        for name, (shape, trained) in itertools.chain.from_iterable(report.items() for report in reports):
            if shapes.setdefault(name, shape) != shape:
                raise OnwardError(
                    f"The term {name!r} keeps shape {shape} on one process and {shapes[name]} on another."
                )
            self.known[name] = shape, trained or name in self.trained

    def _describe(self, terms: Terms) -> tuple[list[float], list[Tensor]]:
        """Counts that the host knows stay numbers, so that reading their sums needs no wait for the device."""
        numbers: list[float] = []
        tensors: list[Tensor] = []
        zero = self.flat.flat.new_zeros(1).real
        for name, (shape, _) in self.known.items():
            total, count, weight = terms.get(name) or (zero.expand(math.prod(shape)), 0, None)
            on_device = [value.detach().reshape(1) if isinstance(value, Tensor) else zero for value in (count, weight)]
            tensors += [total.detach().reshape(-1), *on_device]
            numbers += [name in terms, weight is not None, isinstance(count, Tensor)]
            numbers += [0 if isinstance(value, Tensor) else value or 0 for value in (count, weight)]
        return numbers, tensors

    def _sum(
        self, parts: list[list[Any]], tensors: list[Tensor], gradients: bool, factor: Any
    ) -> tuple[list[list[float]], Tensor]:
        """On a CPU this is one all-reduce. On a GPU the hosts agree first, and the device's needs no waiting for."""
        flat = self.flat
        on_cpu = flat.on_host
        numbers = torch.tensor([number for part in parts for number in part], dtype=torch.float64, device="cpu")
        tail = torch.cat([t.to(flat.dtype) for t in [flat.flat[:0], *tensors, *[numbers] * on_cpu]])
        if not on_cpu:
            self.world.add(numbers)
        if on_cpu or not numbers[:2].any():
            message = self.world.add(flat.pack(tail, factor) if gradients else tail)
            tail = message[len(message) - len(tail) :].real.clone()
        summed = iter((tail[-len(numbers) :] if on_cpu else numbers).tolist())
        return [list(itertools.islice(summed, len(part))) for part in parts], tail

    def _rebuild(self, numbers: Sequence[float], values: Tensor) -> Terms:
        terms, start = {}, 0
        for i, (name, (shape, _)) in enumerate(self.known.items()):
            present, weighted, counted_on_device, count, weight = numbers[5 * i : 5 * i + 5]
            end = start + math.prod(shape)
            if present:
                terms[name] = Term(
                    values[start:end].view(shape),
                    values[end] + count if counted_on_device else count,
                    (values[end + 1] + weight) / weighted if weighted else None,
                )
            start = end + 2
        return terms
