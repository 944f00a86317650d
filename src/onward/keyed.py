"""Random numbers that are a pure function of a per-sample seed.

Row i of every result depends on `seeds[i]` and `salt` alone, so it is the same in any batch, on any device, compiled
or not, and as often as it is asked for. `onward.Seeds` is a data set of such seeds. Give each use its own `salt`.
"""

import math

import torch
from torch import Tensor


def _int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser. The masks turn torch's arithmetic shifts into logical ones."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * _int32(0x85EBCA6B)
    x = (x ^ ((x >> 13) & 0x7FFFF)) * _int32(0xC2B2AE35)
    return x ^ ((x >> 16) & 0xFFFF)


def uniform(seeds: Tensor, *shape: int, salt: int = 0) -> Tensor:
    """float32 values strictly between 0 and 1, of shape `(len(seeds), *shape)`, from int64 seeds."""
    first = _mix(seeds.to(torch.int32) ^ _int32((salt + 1) * 0x9E3779B9))
    # Without the constant, a small seed's `second` would cancel the inner mix of counter 0.
    second = _mix((seeds >> 32).to(torch.int32) ^ first ^ _int32(0x68E31DA4))
    keys = torch.stack([first, second], 1)  # stored, or compiled code would derive them again for every element
    counter = torch.arange(math.prod(shape), dtype=torch.int32, device=seeds.device)
    bits = _mix(_mix(counter ^ keys[:, :1]) ^ keys[:, 1:])
    return (((bits & 0x7FFFFF).float() + 0.5) * 2.0**-23).view(len(seeds), *shape)


def normal(seeds: Tensor, *shape: int, salt: int = 0) -> Tensor:
    """Standard normal float32 values of shape `(len(seeds), *shape)`, by the Box-Muller transform."""
    radius, angle = uniform(seeds, 2, *shape, salt=salt).unbind(1)
    return (-2 * radius.log()).sqrt() * (2 * math.pi * angle).cos()


def dropout(x: Tensor, p: float, seeds: Tensor, *, salt: int = 0) -> Tensor:
    """Dropout whose mask for `x[i]` is fixed by `seeds[i]`, so that two passes can share it."""
    if p == 0:
        return x
    return x * (uniform(seeds, *x.shape[1:], salt=salt) > p) * (1 / (1 - p))
