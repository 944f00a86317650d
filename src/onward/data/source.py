"""What the engine needs from a stream, whatever kind of data set is behind it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from onward.data import batches
from onward.data.seeding import key_for, mix, seed_all
from onward.plan import Stream

Span = tuple[int, int]
Cutter = Callable[[int], Sequence[Span]]  # from a batch's size to the spans of it that are wanted


class Loaded(NamedTuple):
    """The wanted pieces of one global batch."""

    size: int
    spans: Sequence[Span]
    pieces: list[Any]


Reader = Generator[Loaded, None, None]


class Source(ABC):
    """One stream, read a global batch at a time."""

    #: Samples in a pass, where known.
    size: int | None = None
    #: Whether batches can be read ahead without touching what `state_dict` returns.
    random_access = True
    #: Which promises hold, if not all do.
    caveat: str | None = None

    def __init__(self, stream: Stream, name: str, batch_size: int, seed: int, device: torch.device) -> None:
        self.stream, self.name, self.batch_size, self.seed, self.device = stream, name, batch_size, seed, device
        self.sample_key, self.batch_key = key_for(seed, "sample", name), key_for(seed, "batch", name)

    @abstractmethod
    def read(self, start: int, stop: int | None, cutter: Cutter, workers: int) -> Reader:
        """The batches from one position in the stream up to another, or to the end of one pass."""

    def state_dict(self) -> Any:
        return None

    def load_state_dict(self, state: Any) -> None:  # noqa: B027
        """Most sources are a function of the position and have nothing to load."""

    def assemble(self, position: int, size: int, spans: Sequence[Span], sample: Callable[[int], Any]) -> Loaded:
        """Collate the given spans of the batch at `position`; `sample` takes an offset in that batch."""
        collate = self.stream.collate
        if collate is None:
            return Loaded(size, spans, [batches.collate([sample(i) for i in range(*span)]) for span in spans])
        # A user's function may pad, mix or mask across samples, so it sees the whole batch whenever the result can
        # be sliced afterwards.
        samples = [sample(i) for i in range(size)]

        def collated(start: int, stop: int) -> Any:
            seed_all(mix(self.batch_key, position + start))
            return collate(samples[start:stop])

        whole = collated(0, size)
        pieces = [whole] if list(spans) == [(0, size)] else batches.cut(whole, size, spans)
        return Loaded(size, spans, pieces or [collated(*span) for span in spans])


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Load as a worker process would: the rounding of a sum depends on how many threads share it."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
