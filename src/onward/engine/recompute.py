"""`recompute=true`: activation checkpointing. Each block's activations are computed again in the backward pass."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from onward.blocks import blocks_of
from onward.engine.buffers import Buffers, Snapshot
from onward.errors import OnwardError


@contextlib.contextmanager
def recomputing(modules: Sequence[nn.Module]) -> Iterator[None]:
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in modules:
        blocks = [block for block in blocks_of(module) if any(block.children())]
        if blocks:
            forwards |= {block: partial(_checkpointed, block.forward, Buffers({"": block})) for block in blocks}
        else:  # a single layer has nothing inside it to drop, so flat stacks are cut into runs of layers
            stacks = [part for part in module.modules() if type(part).forward is nn.Sequential.forward]
            forwards |= {stack: partial(_in_segments, _segments(stack)) for stack in stacks}
    if not forwards:
        raise OnwardError("recompute: the model has no Sequential or ModuleList whose blocks could be recomputed.")
    own = {block: vars(block).get("forward") for block in forwards}
    for block, forward in forwards.items():
        block.forward = forward
    try:
        yield
    finally:
        for block, earlier in own.items():
            vars(block).update(forward=earlier) if earlier else vars(block).pop("forward")


def _segments(stack: Any) -> list[tuple[Callable[..., Any], Buffers]]:
    """About √n runs, each from a layer with parameters on, since an in-place activation must not begin one."""
    weighted = [i for i, layer in enumerate(stack) if any(True for _ in layer.parameters())]
    starts = [0, *weighted[:: math.isqrt(len(weighted)) or 1][1:], len(stack)]
    runs = [nn.Sequential(*list(stack)[start:stop]) for start, stop in itertools.pairwise(starts)]
    return [(run.forward, Buffers({"": run})) for run in runs]


def _in_segments(segments: Sequence[tuple[Callable[..., Any], Buffers]], x: Any) -> Any:
    for forward, buffers in segments:
        x = _checkpointed(forward, buffers, x)
    return x


def _checkpointed(forward: Callable[..., Any], buffers: Buffers, /, *arguments: Any, **keywords: Any) -> Any:
    if torch.compiler.is_compiling():  # the compiler changes each buffer once by itself
        return checkpoint(forward, *arguments, use_reentrant=False, **keywords)
    if not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return forward(*arguments, **keywords)
    contexts = contextlib.nullcontext(), _Rewound(buffers)
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False, context_fn=lambda: contexts)


class _Rewound:
    """The second run sees the buffers that the first saw, and leaves no trace in them."""

    def __init__(self, buffers: Buffers) -> None:
        self.then = buffers.snapshot()
        self.now: Snapshot = []

    def __enter__(self) -> None:
        self.now = [(owner, name, owner[name]) for owner, name, _ in self.then]
        for owner, name, saved in self.then:
            owner[name] = saved.clone()

    def __exit__(self, *_: object) -> None:
        for owner, name, current in self.now:
            owner[name] = current
