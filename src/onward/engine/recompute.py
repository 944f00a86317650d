"""`recompute=true`: activation checkpointing. Each block's activations are computed again in the backward pass."""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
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
            del block.forward
            if earlier:
                block.forward = earlier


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
    compiling = torch.compiler.is_compiling()
    if not compiling and (not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active()):
        return forward(*arguments, **keywords)
    arguments, keywords = tuple(map(_as_it_is_now, arguments)), {k: _as_it_is_now(v) for k, v in keywords.items()}
    if compiling:  # the compiler changes each buffer once by itself
        return checkpoint(forward, *arguments, use_reentrant=False, **keywords)
    contexts = contextlib.nullcontext(), _Rewound(buffers)
    # Passed by position, where torch looks for the devices whose generators it must rewind.
    return checkpoint(
        lambda arguments, keywords: forward(*arguments, **keywords),
        arguments,
        keywords,
        use_reentrant=False,
        context_fn=lambda: contexts,
    )


def _as_it_is_now(argument: Any) -> Any:
    """DenseNet grows a list after passing it, and a Hugging Face block would fill its generation cache twice."""
    if type(argument) in (list, dict):
        return type(argument)(argument)
    return None if type(argument).__module__ == "transformers.cache_utils" else argument


class _Rewound:
    """The second run sees the buffers and the generators that the first saw, and leaves no trace in them."""

    def __init__(self, buffers: Buffers) -> None:
        self.then = buffers.snapshot()
        self.now: Snapshot = []
        self.draws_then = self.draws_now = random.getstate(), np.random.get_state()

    def __enter__(self) -> None:
        self.now = [(owner, name, owner[name]) for owner, name, _ in self.then]
        self.draws_now = random.getstate(), np.random.get_state()
        self._go_to([(owner, name, saved.clone()) for owner, name, saved in self.then], self.draws_then)

    def __exit__(self, *_: object) -> None:
        self._go_to(self.now, self.draws_now)

    @staticmethod
    def _go_to(buffers: Snapshot, draws: tuple[Any, Any]) -> None:
        for owner, name, tensor in buffers:
            owner[name] = tensor
        random.setstate(draws[0])
        np.random.set_state(draws[1])
