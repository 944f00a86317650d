"""Arithmetic that must not follow the run's `precision`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def float32(device: torch.device) -> Iterator[None]:
    """Neither mixed precision nor TF32, for results that are cached or compared between runs."""
    with torch.autocast(device.type, enabled=False), tf32(False) if device.type == "cuda" else contextlib.nullcontext():
        yield


def unmixed(like: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Mixed precision off, in a form that can be compiled."""
    return torch.autocast(like.device.type, enabled=False)


@contextlib.contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Torch has two interfaces for this. Writing the old sets both, but reading it fails once the new was written."""
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    before = matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
