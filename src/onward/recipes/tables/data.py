"""Which tables are trained on, and which are scored."""

import hashlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.tables.config import Data, Scoring
from onward.recipes.tables.store import DAMAGED, UNUSABLE, USABLE, Store

MOST_HELD_OUT, FEWEST_TO_HOLD_OUT_FROM = 500, 20

_MOST_NAMED = 10


class Part:
    """Some of a store's tables."""

    def __init__(self, store: Store, chosen: NDArray[np.bool_]) -> None:
        self.store, self.numbers, self.index = store, np.flatnonzero(chosen), store.index[chosen]
        self.digest = hashlib.sha256(self.index["digest"].tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self.numbers)


class Survey:
    """`scored` has the parts by their name in the log. `notes` tells the log what was found."""

    def __init__(self, data: Data, scoring: Scoring) -> None:
        if not data.path:
            raise OnwardError("Give data.path: a folder or archive with tables in PubTabNet's or SciTSR's format.")
        self.data, self.notes = data, list[str]()
        store = self._open(data.path, "data.path")
        train, val, test = (store.index["split"] == split for split in ("train", "val", "test"))
        if data.holdout is not None or not (val.any() or scoring.path):
            val = self._held_out(store, train)
        self.train = Part(store, train & ~val & (store.index["state"] == USABLE))
        if not len(self.train):
            problems = [note for note in self.notes if note.startswith(" ")]
            raise OnwardError(
                "\n".join([f"{data.path} has no usable table outside val and test. Add some.", *problems])
            )
        parts = {"val": Part(store, val), "test": Part(store, test)}
        if scoring.path:
            other = self._open(scoring.path, "eval.path")
            splits = other.index["split"]
            parts = {"val": Part(other, splits == next(split for split in ("val", "test", "train") if split in splits))}
        self.scored = {name: part for name, part in parts.items() if len(part)} or {"train": Part(store, train)}
        counts = ", ".join(f"{len(part):,} as {name}" for name, part in self.scored.items())
        self.notes.append(f"{len(self.train):,} tables to train on; to score, {counts}.")
        for name, part in parts.items():
            if twice := np.isin(part.index["image"], self.train.index["image"]).sum():
                self.notes.append(f"{twice:,} of the images in {name} also occur in training.")

    def _open(self, path: str, setting: str) -> Store:
        store = Store(Path(path).expanduser(), setting, self.data.format)
        total, states = len(store.index), store.index["state"]
        self.notes.append(f"{path}: {total:,} tables in {store.kind}'s format.")
        for state, fate in (
            (DAMAGED, "have a missing or damaged file"),
            (UNUSABLE, "have labels that cannot be trained on"),
        ):
            if not len(numbers := np.flatnonzero(states == state)):
                continue
            named = [f"  {record.problem}" for record in store.records(numbers[:_MOST_NAMED])]
            named += [f"  {store.folder / 'problems.txt'} names them all."] * (len(numbers) > _MOST_NAMED)
            count = f"{len(numbers):,} of {total:,} tables {fate}."
            if state == DAMAGED and (not self.data.skip_bad or len(numbers) == total):
                remedy = " data.skip_bad=true leaves them out of training, and scores them 0." * (len(numbers) < total)
                raise OnwardError("\n".join([count + remedy, *named]))
            self.notes += [f"{count} They are left out of training, and count in the scores.", *named]
        return store

    def _held_out(self, store: Store, train: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """By the images' content, so the choice depends neither on the seed nor on names."""
        digests, count = np.unique(store.index["image"][train]), self.data.holdout
        if count is None:
            count = min(len(digests) // 10, MOST_HELD_OUT) if len(digests) >= FEWEST_TO_HOLD_OUT_FROM else 0
        if count and count >= len(digests):
            raise OnwardError(f"data.holdout={count} would leave none of the {len(digests)} tables. Lower it.")
        if count:
            self.notes.append(f"{count:,} tables are kept out of training, to validate on (data.holdout).")
        return train & np.isin(store.index["image"], digests[:count])
