"""The binomial filters between sizes: [1, 2, 1] or [1, 3, 3, 1] along both axes, on zero-padded images."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def blur(x: Tensor, taps: int, padding: int, stride: int = 1) -> Tensor:
    return (by_convolution if x.is_cpu else by_means)(x, taps, padding, stride)


def doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2)


def smoothly_doubled(x: Tensor) -> Tensor:
    """Zeros between the pixels and then [1, 3, 3, 1], of which repeating each pixel is the first [1, 1]."""
    return blur(doubled(x), 3, 1)


def spread(kernel: Tensor) -> Tensor:
    """The mean of a 3×3 kernel's four shifts by one pixel, which also does the work of a 2×2 mean or repeat."""
    return F.avg_pool2d(F.pad(kernel, [1] * 4), 2, 1)


def by_means(x: Tensor, taps: int, padding: int, stride: int) -> Tensor:
    """Repeated means of 2×2 pixels, which Inductor can fuse with their neighbours. A CPU takes ten times as long."""
    x = F.pad(x, [padding] * 4)  # apart, as CUDA's channels-last pooling has had a wrong gradient with its own
    for turn in range(taps - 1):
        x = F.avg_pool2d(x, 2, stride if turn == taps - 2 else 1)
    return x


# Or its backward pass would be captured as one that has no derivative itself.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def by_convolution(x: Tensor, taps: int, padding: int, stride: int) -> Tensor:
    line = x.new_tensor([math.comb(taps - 1, i) / 2 ** (taps - 1) for i in range(taps)])
    return _Depthwise.apply(x, (line[:, None] * line).repeat(x.shape[1], 1, 1, 1), padding, stride, False)


class _Depthwise(torch.autograd.Function):
    """A symmetric filter, whose derivative is its transpose. Torch's own second derivative loops over the channels."""

    @staticmethod
    def forward(x: Tensor, kernel: Tensor, padding: int, stride: int, transposed: bool) -> Tensor:
        if transposed and stride > 1:
            return F.conv_transpose2d(x, kernel, None, stride, padding, groups=len(kernel))
        return F.conv2d(
            x, kernel, None, stride, kernel.shape[2] - 1 - padding if transposed else padding, 1, len(kernel)
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.kernel, *ctx.geometry, ctx.transposed = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kernel = ctx.kernel.to(gradient.dtype)
        return _Depthwise.apply(gradient, kernel, *ctx.geometry, not ctx.transposed), None, None, None, None
