"""A network for small images that learns in a minute or two on a CPU."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onward import OnwardError, keyed
from onward.recipes.imm.config import Network
from onward.recipes.imm.process import Salt

_TIME_FREQUENCIES, _TIME_SCALE = 8, 1000
# Most pixels are exactly ±1, which a plain tanh would reach only with an infinite input.
_OVERSHOOT = 1.05


class DigitNetwork(nn.Module):
    """G(x, τ₁, τ₂, class): a gated residual MLP from the low spatial frequencies of `x` to a clean image.

    The output is smooth and confined to the range of pixels, which suits the `identity` parametrisation alone. The
    others ask for the noise as well, and a network narrower than the image returns that as speckle.
    """

    reading: Tensor
    writing: Tensor
    frequencies: Tensor

    def __init__(self, config: Network, shape: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        channels, side, _ = shape
        if max(config.frequencies_in, config.frequencies_out) > side:
            raise OnwardError(f"frequencies_in and frequencies_out can be at most {side}, the side of the images.")
        self.classes = classes
        self.hidden = config.hidden
        self.dropout = config.dropout

        self.register_buffer("reading", _cosine_basis(config.frequencies_in, side), persistent=False)
        writing = _cosine_basis(config.frequencies_out, side).T * math.sqrt(side / config.frequencies_out)
        self.register_buffer("writing", writing.contiguous(), persistent=False)
        # Slow waves only: training hardly ever visits the exact times at which sampling starts and ends.
        frequencies = torch.arange(1, _TIME_FREQUENCIES + 1) * (math.pi / 2 / _TIME_SCALE)
        self.register_buffer("frequencies", frequencies, persistent=False)

        self.condition = nn.Linear(4 * _TIME_FREQUENCIES + classes + 1, config.embedding, bias=False)
        nn.init.normal_(self.condition.weight[:, 4 * _TIME_FREQUENCIES :], std=0.5)
        # One layer for each use, not slices of a wide one, so that all blocks compile to the same kernels.
        self.modulation = nn.ModuleList(
            _zero_linear(config.embedding, 2 * config.width) for _ in range(config.depth + 1)
        )
        self.first = nn.Linear(channels * config.frequencies_in**2, config.width, bias=False)
        self.up = nn.ModuleList(nn.Linear(config.width, 2 * config.hidden, bias=False) for _ in range(config.depth))
        self.down = nn.ModuleList(_zero_linear(config.hidden, config.width) for _ in range(config.depth))
        self.last = _zero_linear(config.width, channels * config.frequencies_out**2)

    def forward(
        self, x: Tensor, tau1: Tensor, tau2: Tensor, labels: Tensor, seeds: Tensor, edits: Tensor | None = None
    ) -> Tensor:
        angles = (torch.stack([tau1, tau2], 1)[:, :, None] * self.frequencies).flatten(1)
        one_hot = labels[:, None] == torch.arange(self.classes + 1, device=labels.device)
        condition = F.silu(self.condition(torch.cat([angles.sin(), angles.cos(), one_hot.to(angles.dtype)], 1)))
        # The hidden units of different blocks are unrelated, so one mask serves them all.
        dropout = self.dropout if self.training else 0.0
        mask = keyed.dropout(x.new_ones(len(x), self.hidden), dropout, seeds, salt=Salt.DROPOUT)

        h = self.first(_transform(x, self.reading).flatten(1))
        for i, (up, down) in enumerate(zip(self.up, self.down, strict=True)):
            gate, value = up(_modulate(h, self.modulation[i](condition))).chunk(2, 1)
            h = h + down(F.silu(gate) * value * mask)
        spectrum = self.last(_modulate(h, self.modulation[-1](condition)))
        side = self.writing.shape[1]
        image = _transform(spectrum.view(*x.shape[:2], side, side), self.writing)
        return _OVERSHOOT * torch.tanh(image - 1)


def _cosine_basis(count: int, side: int) -> Tensor:
    """The first `count` rows of the orthonormal discrete cosine transform."""
    return F.normalize(torch.cos(torch.arange(count)[:, None] * (torch.arange(side) + 0.5) * (math.pi / side)), dim=1)


def _transform(x: Tensor, basis: Tensor) -> Tensor:
    """Apply `basis` to the rows and to the columns of square images."""
    return F.linear(F.linear(x, basis).mT.contiguous(), basis)


def _modulate(h: Tensor, modulation: Tensor) -> Tensor:
    scale, shift = modulation.chunk(2, 1)
    return F.layer_norm(h, h.shape[1:]) * (1 + scale) + shift


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer
