"""Sources that can only be read in order: iterable data sets and ready `DataLoader`s."""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Generator, Iterator, Sized
from typing import Any

import torch

from onward.cluster.watch import pulse
from onward.data import batches
from onward.data.seeding import mix, seed_all
from onward.data.source import Cutter, Loaded, Reader, Request, Source, one_thread
from onward.data.workers import supervised
from onward.errors import OnwardError
from onward.plan import Stream

_END = object()


class SequentialSource(Source):
    """Passes over an iterable, resumed through its `state_dict` or by replaying the pass up to where it stopped."""

    random_access = False

    def __init__(self, stream: Stream, name: str, batch_size: int, seed: int, device: torch.device) -> None:
        super().__init__(stream, name, batch_size, seed, device)
        self.iterable = stream.dataset
        self.stateful = hasattr(self.iterable, "state_dict") and hasattr(self.iterable, "load_state_dict")
        self.passes = self.offset = 0
        self.latest: Any = None
        self.generator_states = [generator.get_state() for generator in self._generators()]
        try:
            self.size = len(self.iterable) if isinstance(self.iterable, Sized) else None
        except TypeError:  # a DataLoader has __len__ even when its data set has none
            self.size = None
        self.caveat = f"The stream {name!r} is read in order, and resumes " + (
            "through its state_dict, as exactly as that restores it (random draws in its workers are not restored)."
            if self.stateful
            else "by reading its current pass again up to where it stopped: exact if the pass repeats, but not instant."
        )

    @abstractmethod
    def take(self, items: Iterator[Any]) -> Any:
        """What makes up the next batch, or `_END`."""

    @abstractmethod
    def cut(self, position: int, cutter: Cutter) -> Loaded:
        """Pieces of what was taken last."""

    def read(self, request: Request) -> Reader:
        with contextlib.closing(self._items(endless=request.stop is not None)) as items:
            # A pass is read from its beginning, also where other processes get the batches in between.
            for position in itertools.count(0 if request.stop is None else request.start, self.batch_size):
                if position == request.stop:
                    return
                self.latest = self.take(items)
                if self.latest is _END:
                    return
                if position >= request.start and (position - request.start) % (request.stride * self.batch_size) == 0:
                    yield self.cut(position, request.cutter)

    def reload(self, loaded: Loaded, cutter: Cutter) -> Loaded:
        return self.cut(loaded.position, cutter)

    def state_dict(self) -> Any:
        inner = self.iterable.state_dict() if self.stateful else None
        return {"passes": self.passes, "offset": self.offset, "generators": self.generator_states, "inner": inner}

    def load_state_dict(self, state: Any) -> None:
        self.passes, self.offset, self.generator_states = state["passes"], state["offset"], state["generators"]
        if self.stateful:
            self.iterable.load_state_dict(state["inner"])

    def _parts(self) -> list[Any]:
        """The iterable, and what a DataLoader holds that may have a generator or want to know the epoch."""
        held = (getattr(self.iterable, name, None) for name in ("dataset", "sampler", "batch_sampler"))
        return [self.iterable, *held, getattr(getattr(self.iterable, "batch_sampler", None), "sampler", None)]

    def _generators(self) -> list[torch.Generator]:
        return [part.generator for part in self._parts() if type(getattr(part, "generator", None)) is torch.Generator]

    def _pass(self) -> Iterator[Any]:
        """What is left of the current pass, with the global generators seeded for each item."""
        for generator, state in zip(self._generators(), self.generator_states, strict=True):
            generator.set_state(state)
        for part in self._parts():
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.passes)
        key = mix(self.sample_key, self.passes)
        first = self.offset if self.stateful else 0
        seed_all(key)
        with supervised(self.iterable, self.name) as items:
            for offset in itertools.count(first):
                seed_all(mix(key, offset))
                with one_thread():
                    item = next(items, _END)
                if item is _END:
                    return
                pulse.beat()
                if offset == self.offset:
                    self.offset += 1
                    yield item

    def _items(self, endless: bool) -> Generator[Any, None, None]:
        if not endless:
            self.offset = 0
            yield from self._pass()
        while endless:
            yield from self._pass()
            if self.offset == 0:
                raise OnwardError(
                    f"The stream {self.name!r} gave nothing on pass {self.passes + 1}. Check that it has data and can "
                    "be iterated more than once, which a generator cannot, or shorten the run."
                )
            self.passes, self.offset = self.passes + 1, 0
            self.generator_states = [generator.get_state() for generator in self._generators()]


class IterableSource(SequentialSource):
    """An iterable of samples. It is read in this process, since workers would each yield all of it."""

    def take(self, items: Iterator[Any]) -> Any:
        return list(itertools.islice(items, self.batch_size)) or _END

    def cut(self, position: int, cutter: Cutter) -> Loaded:
        return self.assemble(position, len(self.latest), cutter(len(self.latest)), self.latest.__getitem__)


class LoaderSource(SequentialSource):
    """A `DataLoader`, whose batches are taken as they come. Each counts as `batch_size` samples."""

    def __init__(self, stream: Stream, name: str, batch_size: int, seed: int, device: torch.device) -> None:
        super().__init__(stream, name, batch_size, seed, device)
        self.size = self.size and self.size * batch_size
        self.caveat = f"{self.caveat} Its DataLoader's random draws depend on its num_workers."

    def take(self, items: Iterator[Any]) -> Any:
        return next(items, _END)

    def cut(self, position: int, cutter: Cutter) -> Loaded:
        known = batches.length(self.latest, self.batch_size, exact=self.iterable.batch_size is not None)
        size = known or self.batch_size
        spans = cutter(size)
        if list(spans) == [(0, size)]:
            return Loaded(position, size, spans, [self.latest])
        pieces = batches.cut(self.latest, size, spans) if known else None
        if pieces is None:
            raise OnwardError(
                f"The batches of the stream {self.name!r} cannot be sliced, since not every part has one row per "
                "sample. Pass the data set and its collate function in place of the DataLoader."
            )
        return Loaded(position, size, spans, pieces)
