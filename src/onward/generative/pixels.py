"""Between bytes and the range in which models work."""

import torch
from torch import Tensor

from onward import keyed


def encode(pixels: Tensor) -> Tensor:
    """Bytes to −1 to 1."""
    return pixels.float() / 127.5 - 1


def decode(x: Tensor) -> Tensor:
    """And back, to the nearest bytes."""
    return (127.5 * x.float() + 128).clamp(0, 255).to(torch.uint8)


def mirrored(x: Tensor, seeds: Tensor, salt: int) -> Tensor:
    """Each image, or with equal chance its mirror image."""
    return torch.where(keyed.uniform(seeds, 1, 1, 1, salt=salt) < 0.5, x.flip(3), x)


def at_a_time(device: torch.device, side: int) -> int:
    """How many images of this side a network takes in one pass without gradients."""
    return min(256, max(1, (2**22 if device.type == "cuda" else 2**18) // side**2))
