"""From the streams of a stage to the pieces that one forward pass takes."""

import dataclasses
import itertools
import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from onward.buckets import Buckets
from onward.data import batches
from onward.data.indexed import DatasetSource, SeedSource, TensorSource, backing_tensors
from onward.data.sequential import IterableSource, LoaderSource
from onward.data.source import Loaded, Reader, Request, Source, Span
from onward.errors import OnwardError
from onward.plan import Seeds, Stream


class Piece(NamedTuple):
    """A part of the global batch, taken from every stream. Its place is that of the first stream's samples."""

    batch: Any
    start: int
    size: int
    share: float  # of the global batch; 0 for a pass that only keeps this process in step with the others
    origin: Sequence[Loaded]


def open_source(stream: Stream, name: str, batch_size: int | None, seed: int, device: torch.device) -> Source:
    """The source that suits a stream's data set; `batch_size` applies if the stream has none."""
    dataset, batch_size = stream.dataset, stream.batch_size or batch_size
    kind: type[Source]
    if isinstance(dataset, DataLoader):
        own = dataset.batch_size or getattr(dataset.batch_sampler, "batch_size", None)
        if own and stream.batch_size not in (None, own):
            raise OnwardError(f"batch_size is {batch_size}, but the DataLoader's is {own}. Leave batch_size out.")
        if isinstance(getattr(dataset.batch_sampler, "sampler", dataset.sampler), DistributedSampler):
            raise OnwardError("The engine divides each batch among the processes. Drop the DistributedSampler.")
        if stream.collate:
            raise OnwardError("A DataLoader collates its own batches. Give it the function as collate_fn.")
        kind, batch_size = LoaderSource, own or batch_size
    elif isinstance(dataset, tuple) and len(dataset) < 5 and all(hasattr(part, "shape") for part in dataset):
        raise OnwardError(f"The stream {name!r} got a tuple of arrays. If they are columns, use TensorDataset(x, y).")
    elif isinstance(dataset, Seeds):
        kind = SeedSource
    elif isinstance(dataset, str | bytes) or not (isinstance(dataset, Iterable) or _is_map_style(dataset)):
        raise OnwardError(
            f"The stream {name!r} got a {type(dataset).__name__}. Give it a data set with __len__ and __getitem__, "
            "an iterable one, a DataLoader or a tensor."
        )
    elif _is_map_style(dataset):
        kind = TensorSource if backing_tensors(dataset) and not stream.collate else DatasetSource
    else:
        kind = IterableSource

    if batch_size is None:
        raise OnwardError(f"The stream {name!r} has no batch size. Set batch_size.")
    if batch_size % stream.group:
        raise OnwardError(
            f"batch_size is {batch_size}, but the stream {name!r} comes in groups of {stream.group}. "
            f"Use a multiple of {stream.group}."
        )
    for option in ("sample_weights", "buckets"):
        if getattr(stream, option) is not None and kind not in (TensorSource, DatasetSource):
            raise OnwardError(f"{option} needs a map-style data set, which the stream {name!r} is not.")
    if isinstance(stream.buckets, Buckets) and stream.group > 1:
        raise OnwardError(f"Buckets make batches of any size, so the stream {name!r} cannot have groups. Drop group.")
    source = kind(stream, name, batch_size, seed, device)
    if source.size == 0:
        raise OnwardError(f"The stream {name!r} is empty. Check where its {type(dataset).__name__} looks for data.")
    return source


def open_in_order(stream: Stream, name: str, batch_size: int | None, seed: int, device: torch.device) -> Source:
    """A source for evaluation, which takes each sample once."""
    if isinstance(stream.dataset, Seeds):
        raise OnwardError(f"The eval {name!r} would never end, as Seeds() does not. Use torch.arange(count) as seeds.")
    if stream.buckets is not None:
        raise OnwardError(f"The eval {name!r} takes its samples in order. Leave out its buckets.")
    return open_source(dataclasses.replace(stream, shuffle=False, sample_weights=None), name, batch_size, seed, device)


def _is_map_style(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def even_spans(size: int, count: int, group: int) -> list[Span]:
    """At most `count` spans that cover `size` samples, hold whole groups, and differ by at most one group."""
    groups = math.ceil(size / group)
    count = min(count, groups)
    return [(groups * i // count * group, min(size, groups * (i + 1) // count * group)) for i in range(count)]


class Place(NamedTuple):
    """This process's part in a batch."""

    rank: int = 0
    size: int = 1
    in_step: bool = False  # whether every process must make equally many passes, with empty ones if need be


class Feed:
    """Reads sources side by side. Each global batch is divided among the processes, and each share into pieces."""

    def __init__(
        self, sources: Mapping[str, Source], by_name: bool, place: Place, workers: int, timeout: float
    ) -> None:
        self.sources, self.by_name, self.place, self.workers, self.timeout = sources, by_name, place, workers, timeout
        self.first = next(iter(sources.values()))
        if len(sources) > 1 and any(isinstance(source.stream.buckets, Buckets) for source in sources.values()):
            raise OnwardError("A stream with Buckets must be its stage's only one. Draw the rest with each sample.")
        #: Processes beyond this many get no samples, since some stream would have no group for them.
        self.active = min(place.size, *(source.batch_size // source.stream.group for source in sources.values()))
        self.limit(self.first.batch_size)

    def limit(self, micro_batch: int) -> None:
        """Cut as finely as it takes to have at most this many samples of the first stream in a piece, if possible."""
        sources = list(self.sources.values())
        shares = [[_size(span) for span in even_spans(s.batch_size, self.active, s.stream.group)] for s in sources]
        group = self.first.stream.group
        counts = [
            min(math.ceil(sizes[0] / micro_batch), *(n // s.stream.group for n, s in zip(sizes, sources, strict=True)))
            for sizes in zip(*shares, strict=True)
        ]
        self.count = counts[self.place.rank] if self.place.rank < self.active else 0
        self.rounds = max(counts)
        self.largest = max(math.ceil(n / group / count) * group for n, count in zip(shares[0], counts, strict=True))

    def require(self, micro_batch: int) -> None:
        """The same for the user's setting, which is refused if it cannot be kept."""
        group = self.first.stream.group
        if micro_batch < self.first.batch_size and micro_batch % group:
            raise OnwardError(
                f"micro_batch is {micro_batch}, which would split the groups of {group} in the stream "
                f"{self.first.name!r}. Use a multiple of {group}."
            )
        self.limit(micro_batch)
        if self.largest > micro_batch:
            raise OnwardError(
                f"micro_batch={micro_batch} would leave some piece without a sample of every stream. "
                f"Raise it to {self.largest}."
            )

    def halve(self) -> bool:
        before, group = self.largest, self.first.stream.group
        self.limit(math.ceil(before / group / 2) * group)
        return self.largest < before

    def read(
        self, starts: Mapping[str, int], steps: int | None, deal: Place | None = None
    ) -> Generator[list[Piece], None, None]:
        """The pieces of `steps` batches from the given positions, or of one pass. With `deal`, whole batches go to the
        processes in turn.
        """
        readers: dict[str, Reader] = {}
        turn, stride = (deal.rank, deal.size) if deal else (0, 1)
        cut_for = self.count
        try:
            for number in itertools.count(turn, stride):
                for name, source in self.sources.items():
                    # Workers keep the cut that they were started with.
                    if name not in readers or (cut_for != self.count and source.random_access):
                        if name in readers:
                            readers[name].close()
                        stop = None if steps is None else starts[name] + steps * source.batch_size
                        start = starts[name] + number * source.batch_size
                        cutter = partial(self._spans, source.stream.group)
                        readers[name] = source.read(Request(start, stop, stride, cutter, self.workers, self.timeout))
                cut_for = self.count
                loaded = [batch for reader in readers.values() for batch in itertools.islice(reader, 1)]
                if not loaded:
                    return
                yield self._pieces(loaded)
        finally:
            for reader in readers.values():
                reader.close()

    def is_outdated(self, pieces: Sequence[Piece]) -> bool:
        """Whether a batch was read ahead under another limit."""
        if not pieces or len(pieces) == self.count or self.place.in_step:
            return False
        return len(pieces) != len(self._spans(self.first.stream.group, pieces[0].origin[0].size))

    def recut(self, pieces: Sequence[Piece]) -> list[Piece]:
        """The same batch again, in the pieces of the present limit."""
        if not pieces:
            return []
        origins = zip(self.sources.values(), pieces[0].origin, strict=True)
        return self._pieces([s.reload(loaded, partial(self._spans, s.stream.group)) for s, loaded in origins])

    def _spans(self, group: int, size: int) -> list[Span]:
        shares = even_spans(size, self.active, group)
        if self.place.rank >= len(shares):
            return [(0, min(size, group))] * self.place.in_step
        start, stop = shares[self.place.rank]
        return [(start + a, start + b) for a, b in even_spans(stop - start, self.count, group)]

    def _pieces(self, loaded: Sequence[Loaded]) -> list[Piece]:
        first = loaded[0]
        if any(len(other.pieces) != len(first.pieces) for other in loaded):
            raise OnwardError("A DataLoader's last batch is too short to be split. Give it drop_last=True.")
        pieces = []
        for i, span in enumerate(first.spans):
            parts = [stream.pieces[i] for stream in loaded]
            batch = dict(zip(self.sources, parts, strict=True)) if self.by_name else parts[0]
            pieces.append(Piece(batch, span[0], _size(span), _size(span) / first.size, loaded))
        if self.place.in_step:
            has_share = self.place.rank < min(self.active, math.ceil(first.size / self.first.stream.group))
            own = pieces if has_share else []
            pieces = own + [pieces[0]._replace(share=0)] * (self.rounds - len(own))
        return pieces

    def on_device(self, piece: Piece) -> Any:
        """A copy, as a loss may change its batch and another pass may need it. Pieces move one at a time, so that
        `micro_batch` also bounds the memory that the inputs take.
        """
        return batches.to_device(piece.batch, self.first.device, copy=True)


def _size(span: Span) -> int:
    return span[1] - span[0]
