"""Batch norm over the samples of all processes, on any device and with any shapes."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from onward.cluster.world import World
from onward.errors import OnwardError


class SharedStatistics:
    """Every message has one size, and a slot for "I am done". So a process that has no samples, has fewer pieces than
    the others, or has run out of memory can answer with zeros until all are done, and nobody is left waiting.
    """

    def __init__(self, layers: Sequence[_BatchNorm], world: World, device: torch.device) -> None:
        self.layers, self.world, self.device = layers, world, device
        self.width = 2 * max(layer.num_features for layer in layers) + 1
        self.numbers = {layer: number for number, layer in enumerate(layers, 1)}
        self.counts = True  # False during a pass that only keeps this process in step with the others
        self.mixed = torch.zeros((), dtype=torch.bool, device=device)

    def add(self, values: Tensor, tag: int) -> Tensor:
        """`tag` says which layer is asking, and in which direction. Its variance over the senders must be 0."""
        label = [values.new_full((1,), number) for number in (1, tag, tag**2, 0)]
        sums = self.world.add(torch.cat([F.pad(values, (0, self.width - len(values))), *label]))
        self.mixed |= sums[-4] * sums[-2] != sums[-3] ** 2
        return sums[: len(values)]

    def finish(self) -> None:
        """Answer until every process has finished its passes."""
        done = F.pad(torch.ones(1, dtype=torch.float64, device=self.device), (self.width + 3, 0))
        while self.world.add(done.clone())[-1] < self.world.size:
            pass
        if self.mixed:
            raise OnwardError(
                "The processes called different batch-norm layers at the same time, so their statistics cannot be "
                "shared. Call the same layers in the same order for every sample, or do not synchronise them."
            )

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        for layer in self.layers:
            layer.forward = partial(self._forward, layer)  # type: ignore[method-assign]
        try:
            yield
        finally:
            for layer in self.layers:
                del layer.forward

    def _forward(self, layer: Any, x: Tensor) -> Tensor:
        if not layer.training:
            return type(layer).forward(layer, x)
        channels, exact = x.shape[1], x.to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = (s.double() for s in torch.var_mean(exact, [0, *range(2, x.ndim)], correction=0))
        own = torch.cat([mean, variance + mean.square(), mean.new_ones(1)]) * (x.numel() // channels * self.counts)
        sums = _Sum.apply(own, self, self.numbers[layer])
        count = sums[-1].detach().clamp(min=1)
        mean = sums[:channels] / count
        variance = (sums[channels:-1] / count - mean.square()).clamp(min=0)

        if layer.track_running_stats:
            with torch.no_grad():
                seen = layer.num_batches_tracked.add_(1)
                rate = 1 / seen if layer.momentum is None else layer.momentum
                unbiased = variance * count / (count - 1).clamp(min=1)
                for running, value in ((layer.running_mean, mean), (layer.running_var, unbiased)):
                    running.add_((value - running) * rate)

        def per_channel(values: Tensor) -> Tensor:
            return values.to(exact.dtype).view(channels, *[1] * (x.ndim - 2))

        scale = (variance + layer.eps).rsqrt() * (1 if layer.weight is None else layer.weight)
        y = (exact - per_channel(mean)) * per_channel(scale)
        y = (y if layer.bias is None else y + per_channel(layer.bias)).to(x.dtype)
        # timm's BatchNormAct2d is a batch norm that ends in these two.
        return layer.act(layer.drop(y)) if hasattr(layer, "act") else y


class _Sum(torch.autograd.Function):
    """A sum over processes, whose gradient is the sum of theirs."""

    @staticmethod
    def forward(values: Tensor, shared: SharedStatistics, tag: int) -> Tensor:
        return shared.add(values, tag).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.shared, ctx.tag = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _Sum.apply(gradient, ctx.shared, -ctx.tag), None, None


def layers_to_share(modules: Sequence[nn.Module], every: bool) -> list[_BatchNorm]:
    """All batch norms, or only those that the user made a `SyncBatchNorm`."""
    kind = _BatchNorm if every else nn.SyncBatchNorm
    return list(dict.fromkeys(part for module in modules for part in module.modules() if isinstance(part, kind)))
