"""Keeping freed memory for the next step.

glibc hands large blocks back to the kernel as soon as they are freed, so every step on a CPU faults its activations in
again, page by page. That can be a quarter of the step.
"""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h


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
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # Once set, the thresholds no longer adapt. These are the values that they adapt up to.
        for option, value in ((_MMAP_MAX, 2**16), (_MMAP_THRESHOLD, 2**25), (_TRIM_THRESHOLD, 2**26)):
            libc.mallopt(option, value)
        libc.malloc_trim(0)
