"""Batches of samples of about one size, as many as a budget allows."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from onward.errors import OnwardError


class Buckets:
    """For `Stream(buckets=)`. The stream's `batch_size` is then the most samples in a batch.

    Args:
        sizes: For each sample its length, or a row such as its height and width.
        step: A bucket spans this much along each side, counted from the smallest sample. One number, or one a side.
        budget: The most tokens or pixels in a global batch, padding included. A sample above it comes alone.
        kinds: A further number for each sample. Those that differ in it never share a bucket.

    Attributes:
        shapes: For each sample, its bucket's largest size along each side. Pad it to that, and batches have few shapes.
    """

    def __init__(self, sizes: Any, step: Any, budget: int, *, kinds: Any = None) -> None:
        sizes, step = _whole_numbers("sizes", sizes, 1), _whole_numbers("step", step, 1)
        rows = sizes[:, None] if sizes.ndim == 1 else sizes
        if rows.ndim != 2 or step.shape not in ((), rows.shape[1:]):
            raise OnwardError("Buckets: sizes has a number or a row for each sample, and step one number or one row.")
        keys = (rows - rows.min(0)) // step
        if kinds is not None:
            if (kinds := _whole_numbers("kinds", kinds, 0)).shape != (len(rows),):
                raise OnwardError(f"Buckets: kinds has shape {kinds.shape}; give one number for each of the sizes.")
            keys = np.column_stack([keys, kinds])
        self.budget = int(_whole_numbers("budget", budget, 1))
        self.numbers = np.unique(keys, axis=0, return_inverse=True)[1].reshape(-1)
        self.largest = np.zeros((self.numbers.max() + 1, rows.shape[1]), np.int64)
        np.maximum.at(self.largest, self.numbers, rows)
        self.shapes = self.largest[self.numbers].reshape(sizes.shape)

    def batch_sizes(self, most: int) -> NDArray[np.int64]:
        """For each bucket, the samples that a batch has room for."""
        return np.minimum((self.budget // self.largest.prod(1)).clip(1, most), np.bincount(self.numbers))


def _whole_numbers(name: str, values: Any, least: int) -> NDArray[np.int64]:
    try:
        array = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values, np.float64)
    except (TypeError, ValueError):
        array = np.empty(0)
    if not (array.size and (array >= least).all() and (array < 2**53).all() and (array == array.round()).all()):
        raise OnwardError(f"Buckets: {name} takes whole numbers of at least {least}, in rows of one length.")
    return array.astype(np.int64)
