"""Layers whose weights are scaled as they run, so that all learn at one rate.

Images are channels-last throughout. A gain after a leaky ReLU equals one before it, so gains ride on the weights.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onward import winograd
from onward.precision import unmixed

EPSILON = 1e-8
ROOT_2 = math.sqrt(2)

_MAPPING_RATE = 0.01


def leaky(x: Tensor, clamp: float | None = None) -> Tensor:
    """In place."""
    x = F.leaky_relu_(x, 0.2)
    return x if clamp is None else x.clamp(-clamp, clamp)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype)[..., None, None]


def with_deviation(x: Tensor, group: int) -> Tensor:
    """Appends a channel with the standard deviation within each run of `group` samples."""
    groups = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(0, (-1, group))
    deviation = ((groups - groups.mean(1, keepdim=True)).square().mean(1) + EPSILON).sqrt().mean((1, 2, 3))
    column = deviation.to(x.dtype).view(-1, 1, 1, 1, 1).expand(-1, group, *x.shape[2:], 1).flatten(0, 1)
    return torch.cat([x.permute(0, 2, 3, 1), column], 3).permute(0, 3, 1, 2)


def unit_length(x: Tensor) -> Tensor:
    return x * (x.square().mean(1, keepdim=True) + EPSILON).rsqrt()


class Scaled(nn.Module):
    """A weight and a bias, stored as N(0, 1/rate²) and 0.

    Args:
        gain: On the weight alone, as version 1 has it before an activation.
        after: On both, as version 2 has it after one.
    """

    def __init__(self, *shape: int, gain: float = 1, after: float = 1, rate: float = 1, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape) / rate)
        self.bias = nn.Parameter(torch.zeros(shape[0])) if bias else None
        self.bias_scale = rate * after
        self.scale = self.bias_scale * gain / math.sqrt(math.prod(shape[1:]))

    def scaled_bias(self) -> Tensor:
        assert self.bias is not None
        return self.bias * self.bias_scale if self.bias_scale != 1 else self.bias


def activated(version: int) -> dict[str, float]:
    """Where each version puts the √2 that makes up for a leaky ReLU."""
    return {"gain" if version == 1 else "after": ROOT_2}


class Dense(Scaled):
    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        with unmixed(x):
            return torch.addmm(self.bias, x.to(self.bias.dtype), self.weight.T, beta=self.bias_scale, alpha=self.scale)


class Conv(Scaled):
    def forward(self, x: Tensor, stride: int = 1) -> Tensor:
        weight, bias = self.weight * self.scale, None if self.bias is None else self.scaled_bias()
        if weight.shape[2] == 3 and stride == 1:
            return winograd.convolve(x, weight, bias=bias)
        return F.conv2d(x, weight, bias, stride)


class Mapping(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int, version: int) -> None:
        super().__init__()
        widths = [inputs, *[width] * (depth - 1)]
        self.layers = nn.ModuleList(Dense(width, n, rate=_MAPPING_RATE, **activated(version)) for n in widths)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = leaky(layer(x))
        return x


def one_hot(labels: Tensor, classes: int) -> Tensor:
    return labels[:, None] == torch.arange(classes, device=labels.device)


def sides_up_to(side: int) -> list[int]:
    return [2**power for power in range(2, side.bit_length())]
