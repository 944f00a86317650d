"""Sources whose every batch is a function of its position: map-style data sets, tensors and seeds."""

import bisect
import math
import sys
from abc import abstractmethod
from collections.abc import Generator
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from onward.buckets import Buckets
from onward.data import batches
from onward.data.order import BucketOrder, BudgetOrder, Order
from onward.data.seeding import key_for, mix, seed_all
from onward.data.source import Cutter, Loaded, Reader, Request, Source, one_thread
from onward.data.workers import end_with_parent, supervised
from onward.plan import Stream

_MOST_NAMED = 64


class IndexedSource(Source):
    def __init__(self, stream: Stream, name: str, batch_size: int, seed: int, device: torch.device) -> None:
        super().__init__(stream, name, batch_size, seed, device)
        self.size = len(stream.dataset) if hasattr(stream.dataset, "__len__") else None
        key = key_for(seed, "order", name)
        self.order: Order | BucketOrder | BudgetOrder = Order(
            key, self.size or 1, stream.shuffle, stream.sample_weights
        )
        if isinstance(stream.buckets, Buckets) and self.size:
            self.order = order = BudgetOrder(key, stream.buckets, self.size, batch_size, stream.shuffle)
            self.size, self.shape_count = len(order.lengths) * batch_size, order.shape_count
            self.mean_batch, self.smallest_batch = float(order.lengths.mean()), int(order.lengths.min())
        elif stream.buckets is not None and self.size:
            self.order = BucketOrder(key, stream.buckets, self.size, batch_size, stream.shuffle)

    @abstractmethod
    def load(self, position: int, size: int, cutter: Cutter) -> Loaded: ...

    def read(self, request: Request) -> Reader:
        yield from _Batches(self, request)

    def reload(self, loaded: Loaded, cutter: Cutter) -> Loaded:
        return self.load(loaded.position, loaded.size, cutter)

    def samples_before(self, position: int) -> int:
        return self.order.samples_before(position)

    def steps_for(self, samples: Fraction | int, position: int) -> int:
        ends = range(position, position + (math.ceil(samples) + 1) * self.batch_size, self.batch_size)
        return bisect.bisect_left(ends, self.samples_before(position) + samples, key=self.samples_before)

    def name_samples(self, position: int) -> str:
        indices = self.order.indices(position, position + self.batch_size).tolist()
        listed = ", ".join(map(str, indices[:_MOST_NAMED])) + ", …" * (len(indices) > _MOST_NAMED)
        return f"samples {listed} of the stream {self.name!r}" if self.size else super().name_samples(position)

    def send(self, values: Any) -> Tensor:
        tensor = torch.from_numpy(values)
        return batches.to_device(tensor.pin_memory() if self.device.type == "cuda" else tensor, self.device)


class _Batches(Dataset[Loaded]):
    """A stretch of a stream as a data set of whole batches, which a `DataLoader` can spread over workers."""

    def __init__(self, source: IndexedSource, request: Request) -> None:
        self.source, self.cutter = source, request.cutter
        self.positions = range(request.start, request.stop or source.size or 0, request.stride * source.batch_size)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Loaded:
        source, position = self.source, self.positions[index]
        stop = min(position + source.batch_size, self.positions.stop)
        return source.load(position, source.samples_before(stop) - source.samples_before(position), self.cutter)

    def __iter__(self) -> Generator[Loaded, None, None]:
        # Not Python's fallback on __getitem__, which would take a data set's IndexError for the end.
        return (self[index] for index in range(len(self)))


class DatasetSource(IndexedSource):
    """Any map-style data set. The generators are seeded for each sample by its position in the stream."""

    def load(self, position: int, size: int, cutter: Cutter) -> Loaded:
        indices = self.order.indices(position, position + size).tolist()
        keys = mix(self.sample_key, np.arange(position, position + size, dtype=np.uint64)).tolist()

        def sample(offset: int) -> Any:
            seed_all(keys[offset])
            try:
                return self.stream.dataset[indices[offset]]
            except Exception as error:
                error.add_note(f"while loading sample {indices[offset]} of the stream {self.name!r}")
                raise

        with one_thread():
            return self.assemble(position, size, cutter(size), sample)

    def read(self, request: Request) -> Reader:
        stretch = _Batches(self, request)
        if not (request.workers and len(stretch)):
            yield from stretch
            return
        loader = DataLoader(
            stretch,
            batch_size=None,
            collate_fn=_as_it_is,
            num_workers=min(request.workers, len(stretch)),
            pin_memory=self.device.type == "cuda",
            timeout=request.timeout,
            worker_init_fn=end_with_parent,
            # Forked workers need neither a main guard in the script nor a data set that pickles.
            multiprocessing_context="fork" if sys.platform == "linux" else None,
        )
        with supervised(loader, self.name) as loaded:
            yield from loaded


def _as_it_is(loaded: Any) -> Any:
    return loaded


class TensorSource(IndexedSource):
    """Tensors, indexed a batch at a time, and kept on the device if they take under a quarter of its free memory."""

    def __init__(self, stream: Stream, name: str, batch_size: int, seed: int, device: torch.device) -> None:
        super().__init__(stream, name, batch_size, seed, device)
        dataset, self.subsets = stream.dataset, []
        while isinstance(dataset, Subset):
            indices, dataset = torch.as_tensor(dataset.indices, device="cpu").numpy(), dataset.dataset
            self.subsets.append(np.where(indices < 0, indices + len(dataset), indices))  # type: ignore[arg-type]
        self.bare = isinstance(dataset, Tensor)

    @cached_property
    def is_fresh(self) -> bool:  # type: ignore[override]
        return self.tensors[0].device == self.device

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        tensors = backing_tensors(self.stream.dataset) or ()
        fits = self.device.type == "cuda" and sum(t.nbytes for t in tensors) < torch.cuda.mem_get_info()[0] / 4
        return tuple(tensor.to(self.device if fits else "cpu") for tensor in tensors)

    def load(self, position: int, size: int, cutter: Cutter) -> Loaded:
        indices = self.order.indices(position, position + size)
        for subset in self.subsets:
            indices = subset[indices]
        spans, pieces = cutter(size), []
        for start, stop in spans:
            rows = torch.from_numpy(indices[start:stop]) if self.tensors[0].is_cpu else self.send(indices[start:stop])
            columns = tuple(tensor.index_select(0, rows) for tensor in self.tensors)
            pieces.append(columns[0] if self.bare else columns)
        return Loaded(position, size, spans, pieces)


def backing_tensors(dataset: Any) -> tuple[Tensor, ...] | None:
    """The tensors behind a data set that does nothing but index them."""
    if isinstance(dataset, Tensor):
        return (dataset,)
    getitem = getattr(type(dataset), "__getitem__", None)
    if getitem is Subset.__getitem__:
        return backing_tensors(dataset.dataset)
    return dataset.tensors if getitem is TensorDataset.__getitem__ else None


class SeedSource(IndexedSource):
    is_fresh = True

    def load(self, position: int, size: int, cutter: Cutter) -> Loaded:
        seeds = mix(self.sample_key, np.arange(position, position + size, dtype=np.uint64)).view(np.int64)
        spans = cutter(size)
        return Loaded(position, size, spans, [self.send(seeds[start:stop].copy()) for start, stop in spans])
