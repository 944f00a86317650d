"""Bilinear resizing and average pooling along one axis, as matrices.

A matrix can differ from image to image, which keeps padding out. Its product is also deterministic on a GPU, and any
of its rows can be applied alone.
"""

import torch
from torch import Tensor


def bilinear(sources: Tensor | int, targets: Tensor | int, shape: tuple[int, int], like: Tensor) -> Tensor:
    """[..., *shape], which takes `sources` values to `targets`, corners not aligned. Later rows repeat the edge."""
    rows, columns = (torch.arange(n, device=like.device, dtype=_exact(like)) for n in shape)
    places = ((rows[:, None] + 0.5) * sources / targets - 0.5).clamp(min=0).clamp(max=sources - 1)
    return (1 - (places - columns).abs()).clamp(min=0).to(like.dtype)


def pooling(sources: Tensor, bins: int, length: int, like: Tensor) -> Tensor:
    """[..., bins, length], which averages the first `sources` values as adaptive pooling does."""
    numbers, columns = torch.arange(bins, device=like.device)[:, None], torch.arange(length, device=like.device)
    inside = (columns >= numbers * sources // bins) & (columns * bins < (numbers + 1) * sources)
    return (inside.to(_exact(like)) / inside.sum(-1, keepdim=True)).to(like.dtype)


def resized(x: Tensor, size: tuple[int, int]) -> Tensor:
    """[N, C, h, w] to [N, C, *size]."""
    if x.shape[2:] == size:
        return x
    down, across = (bilinear(old, new, (new, old), x) for old, new in zip(x.shape[2:], size, strict=True))
    return down @ (x @ across.T)


def _exact(like: Tensor) -> torch.dtype:
    return torch.promote_types(like.dtype, torch.float32)
