"""Running out of memory: recognising it, and remembering the size of piece that fits."""

import contextlib
import gc
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from onward.data.feed import Feed
from onward.errors import OnwardError
from onward.run.files import write_text

_MESSAGES = ("DefaultCPUAllocator: ", "MPS backend out of memory")  # these two allocators raise a plain RuntimeError


class TooLarge(Exception):
    """A forward or backward pass ran out of memory, here or on another process. No weight has changed."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return type(error) is RuntimeError and any(message in str(error) for message in _MESSAGES)


@contextlib.contextmanager
def retriable() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise TooLarge(str(error).partition("\n")[0][:200]) from None
        raise


def shrink(feed: Feed, cause: str) -> None:
    """Halve the pieces. Call this outside the `except` block, whose traceback holds on to the failed pass."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if not feed.halve():
        raise OnwardError(
            f"Out of memory with {feed.largest} sample(s) of the stream {feed.first.name!r} in a pass, the fewest that "
            f"the batch can be cut into ({cause}). Try recompute=true, precision=bf16, or smaller inputs."
        )


class Remembered:
    """`memory.json`: for each stage, the largest piece known to fit on the hardware that the file names."""

    def __init__(self, run: Path, hardware: dict[str, Any], own_rank: int, writes: bool) -> None:
        """`own_rank` is 0 unless this process cuts its batches by itself, as under local SGD."""
        self.path = run / (f"memory-{own_rank}.json" if own_rank else "memory.json")
        self.hardware, self.writes = hardware, writes
        self.sizes: dict[str, int] = {}
        with contextlib.suppress(OSError, ValueError, LookupError):
            saved = json.loads(self.path.read_text(encoding="utf-8"))
            self.sizes = saved["micro_batch"] if saved["hardware"] == hardware else {}

    def record(self, stage: str, size: int) -> None:
        self.sizes[stage] = size
        if self.writes:
            with contextlib.suppress(OSError):
                write_text(self.path, json.dumps({"hardware": self.hardware, "micro_batch": self.sizes}, indent=1))
