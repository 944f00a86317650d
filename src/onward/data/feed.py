"""From the streams of a stage to the pieces that one forward pass takes."""

import contextlib
import dataclasses
import math
from collections.abc import Generator, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from onward.data import batches
from onward.data.indexed import DatasetSource, SeedSource, TensorSource, backing_tensors
from onward.data.sequential import IterableSource, LoaderSource
from onward.data.source import Source, Span
from onward.errors import OnwardError
from onward.plan import Seeds, Stream


class Piece(NamedTuple):
    """A part of the global batch, taken from every stream. Its place is that of the first stream's samples."""

    batch: Any
    start: int
    size: int
    share: float


def open_source(stream: Stream, name: str, batch_size: int | None, seed: int, device: torch.device) -> Source:
    """The source that suits a stream's data set; `batch_size` applies if the stream has none."""
    dataset, batch_size = stream.dataset, stream.batch_size or batch_size
    kind: type[Source]
    if isinstance(dataset, DataLoader):
        own = dataset.batch_size or getattr(dataset.batch_sampler, "batch_size", None)
        if own and stream.batch_size not in (None, own):
            raise OnwardError(f"batch_size is {batch_size}, but the DataLoader's is {own}. Leave batch_size out.")
        if stream.collate:
            raise OnwardError("A DataLoader collates its own batches. Give it the function as collate_fn.")
        kind, batch_size = LoaderSource, own or batch_size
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
    if stream.sample_weights is not None and kind not in (TensorSource, DatasetSource):
        raise OnwardError(f"sample_weights needs a map-style data set, which the stream {name!r} is not.")
    source = kind(stream, name, batch_size, seed, device)
    if source.size == 0:
        raise OnwardError(f"The stream {name!r} is empty. Check where its {type(dataset).__name__} looks for data.")
    return source


def open_in_order(stream: Stream, name: str, batch_size: int | None, seed: int, device: torch.device) -> Source:
    """A source for evaluation, which takes each sample once."""
    if isinstance(stream.dataset, Seeds):
        raise OnwardError(f"The eval {name!r} would never end, as Seeds() does not. Use torch.arange(count) as seeds.")
    return open_source(dataclasses.replace(stream, shuffle=False, sample_weights=None), name, batch_size, seed, device)


def _is_map_style(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def even_spans(size: int, count: int, group: int) -> list[Span]:
    """At most `count` spans that cover `size` samples, hold whole groups, and differ by at most one group."""
    groups = math.ceil(size / group)
    count = min(count, groups)
    return [(groups * i // count * group, min(size, groups * (i + 1) // count * group)) for i in range(count)]


class Feed:
    """Reads sources side by side, and cuts each global batch into equally many pieces."""

    def __init__(self, sources: Mapping[str, Source], by_name: bool, micro_batch: int | None, workers: int) -> None:
        self.sources, self.by_name, self.workers = sources, by_name, workers
        self.first = first = next(iter(sources.values()))
        self.count = math.ceil(first.batch_size / (micro_batch or first.batch_size))
        if micro_batch and self.count > 1 and micro_batch % first.stream.group:
            raise OnwardError(
                f"micro_batch is {micro_batch}, which would split the groups of {first.stream.group} in the stream "
                f"{first.name!r}. Use a multiple of {first.stream.group}."
            )
        for source in sources.values():
            if (groups := source.batch_size // source.stream.group) < self.count:
                raise OnwardError(
                    f"micro_batch={micro_batch} makes {self.count} pieces, but a batch of the stream {source.name!r} "
                    f"can be cut into at most {groups}. Raise micro_batch."
                )

    def read(self, starts: Mapping[str, int], steps: int | None) -> Generator[list[Piece], None, None]:
        """The pieces of `steps` batches from the given positions, or of one pass."""
        with contextlib.ExitStack() as cleanup:
            readers = []
            for name, source in self.sources.items():
                stop = None if steps is None else starts[name] + steps * source.batch_size
                cutter = partial(even_spans, count=self.count, group=source.stream.group)
                readers.append(source.read(starts[name], stop, cutter, self.workers))
                cleanup.callback(readers[-1].close)
            for loaded in zip(*readers, strict=True):
                if any(len(other.pieces) != len(loaded[0].pieces) for other in loaded):
                    raise OnwardError("A DataLoader's last batch is too short to be split. Give it drop_last=True.")
                pieces = []
                for i, (start, stop) in enumerate(loaded[0].spans):
                    parts = [stream.pieces[i] for stream in loaded]
                    batch = dict(zip(self.sources, parts, strict=True)) if self.by_name else parts[0]
                    pieces.append(Piece(batch, start, stop - start, (stop - start) / loaded[0].size))
                yield pieces

    def on_device(self, piece: Piece) -> Any:
        """Pieces move one at a time, so that `micro_batch` also bounds the memory that the inputs take."""
        device = self.first.device
        return piece.batch if device.type == "cpu" else batches.to_device(piece.batch, device)
