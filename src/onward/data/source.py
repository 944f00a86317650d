"""What the engine needs from a stream, whatever kind of data set is behind it."""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from onward.data import batches
from onward.data.seeding import drawn_since_seeding, key_for, mix, seed_all
from onward.plan import Stream

Span = tuple[int, int]
Cutter = Callable[[int], Sequence[Span]]  # from a batch's size to the spans of it that are wanted


class Loaded(NamedTuple):
    """The wanted pieces of one global batch."""

    position: int
    size: int
    spans: Sequence[Span]
    pieces: list[Any]


class Request(NamedTuple):
    """Every `stride`-th batch from one position in the stream up to another, or to the end of one pass."""

    start: int
    stop: int | None
    stride: int
    cutter: Cutter
    workers: int
    timeout: float


Reader = Generator[Loaded, None, None]


class Source(ABC):
    """One stream, read a global batch at a time."""

    #: Positions in a pass, where known. A batch takes up `batch_size` of them.
    size: int | None = None
    #: Whether batches can be read ahead without touching what `state_dict` returns.
    random_access = True
    #: Whether its batches are copies on the device, which a loss may change without harm to the data.
    is_fresh = False
    #: Which promises hold, if not all do.
    caveat: str | None = None
    #: How many shapes its batches have by design.
    shape_count = 1

    def __init__(self, stream: Stream, name: str, batch_size: int, seed: int, device: torch.device) -> None:
        self.stream, self.name, self.batch_size, self.seed, self.device = stream, name, batch_size, seed, device
        self.sample_key, self.batch_key = key_for(seed, "sample", name), key_for(seed, "batch", name)
        self.mean_batch: float = batch_size
        self.smallest_batch = batch_size if getattr(stream.dataset, "drop_last", True) else 1

    @abstractmethod
    def read(self, request: Request) -> Reader: ...

    @abstractmethod
    def reload(self, loaded: Loaded, cutter: Cutter) -> Loaded:
        """The latest batch again, cut another way."""

    def samples_before(self, position: int) -> int:
        return position

    def steps_for(self, samples: Fraction | int, position: int) -> int:
        """The fewest batches from a position that hold this many samples."""
        return math.ceil(Fraction(samples, self.batch_size))

    def name_samples(self, position: int) -> str:
        return f"items {position} to {position + self.batch_size - 1} of the stream {self.name!r}"

    def state_dict(self) -> Any:
        return None

    def load_state_dict(self, state: Any) -> None:  # noqa: B027
        """Most sources are a function of the position and have nothing to load."""

    def assemble(self, position: int, size: int, spans: Sequence[Span], sample: Callable[[int], Any]) -> Loaded:
        """Collate the given spans of the batch at `position`; `sample` takes an offset in that batch."""
        collate = self.stream.collate
        if collate is None:
            pieces = [batches.collate([sample(i) for i in range(*span)]) for span in spans]
            return Loaded(position, size, spans, pieces)
        sample = functools.cache(sample)

        def collated(start: int, offsets: Iterable[int]) -> Any:
            samples = [sample(offset) for offset in offsets]
            seed_all(mix(self.batch_key, position + start))
            return collate(samples)

        def sliced(start: int, stop: int) -> list[Any] | None:
            whole = collated(start, range(start, stop))
            if stop - start < size and drawn_since_seeding(mix(self.batch_key, position + start)):
                return sliced(0, size)  # masking or mixing must not depend on the number of processes
            if list(spans) == [(start, stop)]:
                return [whole]
            if batches.has_square(whole, stop - start):  # rows might be time steps; another count of samples tells
                other = 2 if stop - start != 2 else 3
                probe = collated(start, [start] * other)
                if batches.has_square(probe, other) or not batches.cut(probe, other, [(0, 1)]):
                    return None
            return batches.cut(whole, stop - start, [(a - start, b - start) for a, b in spans])

        # A user's function may pad across samples, so it sees all of this process's where the result can be sliced.
        parts = sliced(spans[0][0], spans[-1][1]) if spans else []
        return Loaded(position, size, spans, parts or [collated(span[0], range(*span)) for span in spans])


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Load as a worker process would: the rounding of a sum depends on how many threads share it."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
