"""Batches are nests of tuples, lists, dicts and dataclasses: build, move, measure and slice them."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from copy import copy as shallow_copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

_NUMBERS = (int, float, np.number, np.bool_)


def _children(nest: Any) -> list[Any] | None:
    """The parts of a container, or None for a leaf."""
    if isinstance(nest, Tensor):
        return None
    if isinstance(nest, tuple | list):
        return list(nest)
    if isinstance(nest, Mapping):
        return list(nest.values())
    if dataclasses.is_dataclass(nest):
        return [getattr(nest, field.name) for field in dataclasses.fields(nest)]
    return None


def _rebuild(like: Any, children: list[Any]) -> Any:
    """A container of the same kind as `like`."""
    if isinstance(like, tuple | list):
        return type(like)(*children) if hasattr(like, "_fields") else type(like)(children)
    if isinstance(like, Mapping):
        built = shallow_copy(like) if isinstance(like, MutableMapping) else {}
        for key, child in zip(like, children, strict=True):
            built[key] = child
        return built
    built = shallow_copy(like)
    for field, child in zip(dataclasses.fields(like), children, strict=True):
        object.__setattr__(built, field.name, child)
    return built


def collate(samples: Sequence[Any]) -> Any:
    """Stack what has one shape, as torch does. Strings, ragged tensors and lists of numbers stay a list of samples."""
    first = samples[0]
    if isinstance(first, Tensor | np.ndarray):
        if isinstance(first, np.ndarray) and first.dtype.kind not in "biufc":
            return list(samples)
        tensors = [s if isinstance(s, Tensor) else torch.from_numpy(np.array(s)) for s in samples]
        return default_collate(tensors) if all(t.shape == first.shape for t in tensors) else tensors
    if all(isinstance(sample, _NUMBERS) for sample in samples):
        return torch.as_tensor(np.array(samples))
    parts = [_children(sample) for sample in samples]
    if any(part is None or len(part) != len(parts[0] or ()) for part in parts):
        return list(samples)
    if isinstance(first, list) and all(isinstance(item, (*_NUMBERS, str)) for item in first):
        return list(samples)  # token ids or words, which must not change form when their lengths happen to agree
    if isinstance(first, Mapping):
        parts = [[sample[key] for key in first] for sample in samples]
    return _rebuild(first, [collate(column) for column in zip(*parts, strict=True)])


def to_device(batch: Any, device: torch.device, copy: bool = False) -> Any:
    if isinstance(batch, Tensor):
        dtype = torch.float32 if device.type == "mps" and batch.dtype == torch.float64 else batch.dtype
        return batch.to(device, dtype, non_blocking=device.type == "cuda", copy=copy)
    if callable(getattr(batch, "to", None)) and not isinstance(batch, Mapping):
        return batch.to(device)
    children = _children(batch)
    return batch if children is None else _rebuild(batch, [to_device(child, device, copy) for child in children])


def mapped(batch: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(batch, Tensor):
        return change(batch)
    children = _children(batch)
    return batch if children is None else _rebuild(batch, [mapped(child, change) for child in children])


def has_square(batch: Any, size: int) -> bool:
    """Whether some tensor has this size in both of its first two dimensions."""
    if isinstance(batch, Tensor | np.ndarray):
        return batch.shape[:2] == (size, size)
    return any(has_square(child, size) for child in _children(batch) or ())


def layout(batch: Any) -> Hashable:
    """Everything about a batch that compiled code takes as fixed."""
    if isinstance(batch, Tensor):
        return tuple(batch.shape), batch.stride() if batch.layout == torch.strided else None, batch.dtype
    children = _children(batch)
    if children is None:
        return batch if isinstance(batch, int | float | str | None) else type(batch).__name__
    return tuple(batch) if isinstance(batch, Mapping) else None, *map(layout, children)


def length(batch: Any, expected: int, exact: bool) -> int | None:
    """How many samples someone else's batch holds, if it shows. With `exact`, only a last batch may be shorter."""
    lengths = _lengths(batch)
    if isinstance(batch, list | tuple) and any(isinstance(child, Tensor) for child in batch):
        lengths = lengths[1:]  # the first counts columns
    candidates = [expected, *reversed(lengths)]
    return next((n for n in candidates if n > 0 and (n <= expected or not exact) and _slicer(batch, n)), None)


def _lengths(nest: Any) -> list[int]:
    """The lengths met on the way down to the first value. One of them counts the samples."""
    if isinstance(nest, Tensor | np.ndarray):
        return list(nest.shape[:1])
    below = next(filter(None, map(_lengths, _children(nest) or ())), [])
    return [len(nest), *below] if isinstance(nest, list | tuple) else below


def cut(batch: Any, size: int, spans: Sequence[tuple[int, int]]) -> list[Any] | None:
    """Slice a batch of `size` samples, or return None if it does not show where its samples lie."""
    slicer = _slicer(batch, size)
    return None if slicer is None else [slicer(slice(*span)) for span in spans]


def _slicer(nest: Any, size: int) -> Callable[[slice], Any] | None:
    if isinstance(nest, Tensor | np.ndarray) and nest.ndim:
        return nest.__getitem__ if len(nest) == size else None
    children = _children(nest)
    if children is None:
        return (lambda _: nest) if isinstance(nest, (*_NUMBERS, Tensor, str, type(None))) else None
    slicers = [_slicer(child, size) for child in children]
    if isinstance(nest, list | tuple) and len(nest) == size and not hasattr(nest, "_fields"):
        columns = all(slicers) and any(size in _lengths(child) for child in children)
        if not columns:
            return nest.__getitem__
        # As many columns as samples, or samples as long as the batch? Only a tuple says that it is a record.
        if isinstance(nest, list) and len({layout(child) for child in children}) == 1:
            return None
    if not all(slicers):
        return None
    return lambda span: _rebuild(nest, [slicer(span) for slicer in slicers if slicer])
