"""Which sample stands at each position of an endless stream, computed without looking at earlier positions."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from onward.buckets import Buckets
from onward.data.seeding import mix
from onward.errors import OnwardError

_ROUNDS = 6
_BLOCK = 2**14  # positions computed at once, so that NumPy's overhead per call is spread over many steps


class _Full:
    """Of orders that have a sample at every position."""

    def samples_before(self, position: int) -> int:
        return position


class Order(_Full):
    """A new permutation for every pass over `size` samples, or independent weighted draws."""

    def __init__(self, key: int, size: int, shuffle: bool = True, weights: Any = None) -> None:
        self.key, self.size, self.shuffle = key, int(size), shuffle
        self.cumulative = None if weights is None else _cumulative(weights, size)
        self._start, self._block = 0, np.empty(0, np.int64)

    def indices(self, start: int, stop: int) -> NDArray[np.int64]:
        if start < self._start or stop > self._start + len(self._block):
            positions = np.arange(start, max(stop, start + _BLOCK), dtype=np.uint64)
            self._start, self._block = start, self._at(positions).astype(np.int64)
        return self._block[start - self._start : stop - self._start]

    def _at(self, positions: NDArray[np.uint64]) -> NDArray[Any]:
        if self.cumulative is not None:
            return np.searchsorted(self.cumulative, (mix(self.key, positions) >> 11) * 2.0**-53, side="right")
        passes, offsets = np.divmod(positions, np.uint64(self.size))
        return _permute(offsets, mix(self.key, passes), self.size) if self.shuffle else offsets


class BucketOrder(_Full):
    """Each bucket has an `Order` of its own. They take turns to fill a batch, evenly and in proportion to size."""

    def __init__(self, key: int, buckets: Any, size: int, batch_size: int, shuffle: bool) -> None:
        buckets = torch.as_tensor(buckets, device="cpu").numpy()
        if buckets.shape != (size,):
            raise OnwardError(f"buckets has shape {buckets.shape}; give one number for each of the {size} samples.")
        sizes = np.unique(buckets, return_counts=True)[1]
        self.members = np.split(np.argsort(buckets, kind="stable"), sizes.cumsum()[:-1])
        self.orders = [Order(mix(key, number), count, shuffle) for number, count in enumerate(sizes.tolist())]
        # In `size` batches, each bucket has as many turns as samples.
        owners, turns = np.repeat(np.arange(len(sizes)), sizes), np.concatenate([np.arange(n) for n in sizes])
        sequence = np.argsort((turns + 0.5) / sizes[owners], kind="stable")
        self.owners, self.turns, self.batch_size = owners[sequence], turns[sequence], batch_size

    def indices(self, start: int, stop: int) -> NDArray[np.int64]:
        """Of the batch that begins at `start`."""
        rounds, slot = divmod(start // self.batch_size, len(self.owners))
        members, order = self.members[self.owners[slot]], self.orders[self.owners[slot]]
        position = (rounds * len(members) + int(self.turns[slot])) * self.batch_size
        return members[order.indices(position, position + stop - start)]


class BudgetOrder:
    """A pass has every sample once: each bucket is shuffled and cut into even batches, and then those are shuffled.

    Each batch takes up `batch_size` positions, however few samples it has.
    """

    def __init__(self, key: int, buckets: Buckets, size: int, batch_size: int, shuffle: bool) -> None:
        if len(buckets.numbers) != size:
            raise OnwardError(f"Buckets has {len(buckets.numbers)} sizes; give one for each of the {size} samples.")
        self.numbers, self.batch_size = buckets.numbers, batch_size
        members = np.bincount(self.numbers)
        counts = -(-members // buckets.batch_sizes(batch_size))
        self.lengths = np.concatenate(
            [np.diff(np.arange(k + 1) * n // k) for n, k in zip(members, counts, strict=True)]
        )
        self.starts = self.lengths.cumsum() - self.lengths
        self.shape_count = len(set(zip(np.repeat(np.arange(len(counts)), counts), self.lengths, strict=True)))
        self.of_samples, self.of_batches = Order(mix(key, 0), size, shuffle), Order(mix(key, 1), counts.sum(), shuffle)
        self._arranged: tuple[int, NDArray[np.int64]] | None = None
        self._counted: tuple[int, NDArray[np.int64]] | None = None

    def indices(self, start: int, stop: int) -> NDArray[np.int64]:
        """Of the batch that begins at `start`."""
        number, size = start // self.batch_size, len(self.numbers)
        passes, (batch,) = number // len(self.lengths), self.of_batches.indices(number, number + 1)
        if not self._arranged or self._arranged[0] != passes:
            shuffled = self.of_samples.indices(passes * size, (passes + 1) * size)
            self._arranged = passes, shuffled[np.argsort(self.numbers[shuffled], kind="stable")]
        return self._arranged[1][self.starts[batch] :][: min(self.lengths[batch], stop - start)]

    def samples_before(self, position: int) -> int:
        count = len(self.lengths)
        passes, slot = divmod(position // self.batch_size, count)
        if slot and (not self._counted or self._counted[0] != passes):
            self._counted = passes, self.lengths[self.of_batches.indices(passes * count, (passes + 1) * count)].cumsum()
        return passes * len(self.numbers) + (int(self._counted[1][slot - 1]) if slot and self._counted else 0)


def _permute(values: NDArray[np.uint64], keys: NDArray[np.uint64], size: int) -> NDArray[np.uint64]:
    """A Feistel network permutes the next power of two; whatever lands beyond `size` goes through it again."""
    bits = max(5, (size - 1).bit_length())  # narrower networks shuffle unevenly
    values, waiting = values.copy(), np.arange(len(values))
    while len(waiting):
        x, key, low = values[waiting], keys[waiting], bits // 2
        for turn in range(_ROUNDS):
            right, high = x & (2**low - 1), bits - low
            x = (right << high) | ((x >> low) ^ (mix(key, right * _ROUNDS + turn) & (2**high - 1)))
            low = high
        values[waiting] = x
        waiting = waiting[x >= size]
    return values


def _cumulative(weights: Any, size: int) -> NDArray[np.float64]:
    values = torch.as_tensor(weights, dtype=torch.float64, device="cpu").numpy()
    if values.shape != (size,):
        raise OnwardError(f"sample_weights has shape {values.shape}; give one weight for each of the {size} samples.")
    if not (np.isfinite(values).all() and values.min() >= 0 and values.max() > 0):
        raise OnwardError("sample_weights must be finite, not negative, and not all zero.")
    running = np.cumsum(values)
    return running / running[-1]
