"""Batches that differ only in some of their sizes, as texts padded to the longest do, share one program."""

import hashlib
import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onward.data.batches import layout, mapped

MOST_TENSORS = 16  # a batch with more is a list of ragged samples, whose loop would be unrolled

Sizes = tuple[tuple[int, ...], ...]


class Outline(NamedTuple):
    """A batch: the sizes of its tensors, and a digest of all else. Checkpoints hold these."""

    kind: str
    sizes: Sizes

    @classmethod
    def of(cls, batch: Any) -> "Outline":
        sizes = []

        def blank(tensor: Tensor) -> str:
            sizes.append(tuple(tensor.shape))
            dense = tensor.layout == torch.strided and tensor.is_contiguous()
            return f"{tensor.dtype} {tensor.ndim}" if dense else repr(layout(tensor))

        return cls(digest(layout(mapped(batch, blank))), tuple(sizes))


class Varying(NamedTuple):
    """The program is always compiled for the `example`, so that it is the same whichever batch a restart meets."""

    example: Outline
    dimensions: Sizes  # that vary, for each tensor

    @classmethod
    def among(cls, outlines: Sequence[Outline]) -> "Varying | None":
        if len({outline.kind for outline in outlines}) != 1 or len(outlines[0].sizes) > MOST_TENSORS:
            return None
        dimensions = tuple(
            tuple(dimension for dimension, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1)
            for shapes in zip(*(outline.sizes for outline in outlines), strict=True)
        )
        varying = cls(max(outlines, key=lambda outline: sum(map(math.prod, outline.sizes))), dimensions)
        return varying if any(dimensions) and varying.admits(varying.example) else None

    def admits(self, outline: Outline) -> bool:
        """The compiler takes sizes of 0 and 1 as fixed."""
        return outline.kind == self.example.kind and all(
            size > 1 if dimension in free else size == known[dimension]
            for shape, known, free in zip(outline.sizes, self.example.sizes, self.dimensions, strict=True)
            for dimension, size in enumerate(shape)
        )

    def stand_in(self, batch: Any) -> Any:
        """A batch like the given one, with the example's sizes, to compile for."""
        tensors = zip(self.example.sizes, self.dimensions, strict=True)

        def resized(tensor: Tensor) -> Tensor:
            shape, free = next(tensors)
            tensor = tensor.new_zeros(shape) if free else tensor
            for dimension in free:
                torch._dynamo.mark_dynamic(tensor, dimension)
            return tensor

        return mapped(batch, resized)


@lru_cache(maxsize=256)
def digest(shape: Hashable) -> str:
    return hashlib.blake2b(repr(shape).encode(), digest_size=8).hexdigest()
