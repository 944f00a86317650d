"""Every seed is derived from what it is for, so no generator's state is ever saved.

These functions are part of the checkpoint format: changing one changes the samples of every resumed run.
"""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

Bits = TypeVar("Bits", int, NDArray[np.uint64])

_64_BITS = 2**64 - 1


def key_for(*purpose: object) -> int:
    """64 bits that stand for a purpose, such as `(seed, "order", stream name)`."""
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest())


def mix(key: Any, counter: Bits) -> Bits:
    """The `counter`-th output of the SplitMix64 generator started at `key`."""
    x = (key + (counter + 1) * 0x9E3779B97F4A7C15) & _64_BITS
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _64_BITS
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _64_BITS
    return x ^ (x >> 31)


def seed_all(key: int, device: torch.device | None = None) -> None:
    """Seed torch, NumPy and `random`. All three are Mersenne Twisters, so equal seeds would give related draws."""
    torch.default_generator.manual_seed(key & 0xFFFFFFFF)  # torch.manual_seed is a hundred times slower
    np.random.seed(key >> 32)
    random.seed(key)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(key >> 1)


def drawn_since_seeding(key: int) -> bool:
    """Whether any of the three generators was used after `seed_all(key)`."""
    now = torch.get_rng_state(), np.random.random(), random.random()
    seed_all(key)
    return not torch.equal(now[0], torch.get_rng_state()) or now[1:] != (np.random.random(), random.random())


@contextlib.contextmanager
def generators_preserved(device: torch.device) -> Iterator[None]:
    """Hand the global generators back as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
