"""Keeping freed memory for the next step.

glibc hands memory back to the kernel as soon as it is free, so every step on a CPU faults its activations in again,
page by page. That can be a quarter of the step. Blocks above 128 MiB are still mapped one by one, as in the heap they
would leave large holes when shapes vary.
"""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


@contextlib.contextmanager
def freed_memory_kept() -> Iterator[None]:
    """Does nothing with another C library, or if the user has tuned glibc's."""
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_TRIM", "MALLOC_MMAP")) for name in os.environ
    )
    if tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_MMAP_THRESHOLD, 2**27)  # which older versions refuse
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_MMAP_THRESHOLD, 2**25)  # once set, the two no longer adapt; this is what they adapt up to
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
