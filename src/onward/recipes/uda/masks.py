"""Dropout that is a function of a seed, at the cost of one copy.

Each vector's mask is a window on a fixed random ring, at a place that its seed picks. Hashing every element, as
`onward.keyed` does, takes longer than a small encoder's matrix products unless it is compiled.
"""

import torch
from torch import Tensor, nn

_RING = 2**16
_ODD = 0x9E3779B97F4A7C15


def _int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def spread(seeds: Tensor, count: int, axis: int) -> Tensor:
    """`count` unrelated seeds from each one, along a new axis."""
    numbers = torch.arange(1, count + 1, device=seeds.device).view(count, *[1] * (seeds.ndim - axis))
    mixed = (seeds.unsqueeze(axis) * _int64(_ODD) ^ numbers) * _int64(_ODD)
    return mixed ^ (mixed >> 29)


class SeededDropout(nn.Module):
    ring: Tensor

    def __init__(self, p: float, widest: int) -> None:
        super().__init__()
        self.p = p
        ranks = torch.randperm(_RING, generator=torch.Generator().manual_seed(0))
        ring = (ranks >= round(p * _RING)) / (1 - p)
        self.register_buffer("ring", ring[torch.arange(_RING + widest) % _RING], persistent=False)

    def forward(self, x: Tensor, seeds: Tensor, salt: int) -> Tensor:
        """There is a seed for each vector along the last dimension. Give each use its own `salt`."""
        if not (self.training and self.p):
            return x
        starts = (seeds.flatten() * _int64(pow(_ODD, salt + 1, 2**64)) >> 48) & (_RING - 1)
        return x * self.ring.to(x.dtype).unfold(0, x.shape[-1], 1).index_select(0, starts).view_as(x)
