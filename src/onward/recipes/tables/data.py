"""Which tables are trained on, and which are scored."""

import hashlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onward import BadFiles, OnwardError
from onward.readers.holdout import holdout_count
from onward.recipes.tables.config import Data, Scoring
from onward.recipes.tables.store import DAMAGED, UNUSABLE, USABLE, Store

_MOST_NAMED = 10


class Part:
    """Some of a store's tables."""

    def __init__(self, store: Store, chosen: NDArray[np.bool_]) -> None:
        self.store, self.numbers, self.index = store, np.flatnonzero(chosen), store.index[chosen]
        self.digest = hashlib.sha256(self.index["digest"].tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self.numbers)


def _parts(store: Store) -> dict[str, Part]:
    return {name: part for name in ("val", "test") if len(part := Part(store, store.index["split"] == name))}


class Survey:
    """`scored` has the parts by their name in the log. `notes` tells the log what was found.

    To score a trained model on `eval.path`, the training data is not needed, and `train` is None.
    """

    def __init__(self, data: Data, scoring: Scoring, is_trained: bool = False) -> None:
        self.data, self.notes = data, list[str]()
        self.train: Part | None = None
        parts = {}
        if scoring.path:
            other = self._open(scoring.path, "eval.path")
            parts = _parts(other) or {"val": Part(other, other.index["split"] == "train")}
        if not (is_trained and parts):
            if not data.path:
                raise OnwardError("Give data.path: a folder or archive with tables in PubTabNet's or SciTSR's format.")
            store = self._open(data.path, "data.path")
            train, own = store.index["split"] == "train", _parts(store)
            if data.holdout is not None or "val" not in own | parts:
                held = self._held_out(store, train)
                train, own = train & ~held, own | {"val": Part(store, held)}
            self.train = Part(store, train & (store.index["state"] == USABLE))
            if not len(self.train):
                problem = f"{data.path} has no usable table outside val and test. Add some, or mend these."
                raise OnwardError("\n".join([problem, *(note for note in self.notes if note.startswith(" "))]))
            self.notes.append(f"Tables to train on: {len(self.train):,}.")
            parts = {name: part for name, part in (own | parts).items() if len(part)}
            for name, part in parts.items():
                if twice := np.isin(part.index["image"], self.train.index["image"]).sum():
                    self.notes.append(f"{twice:,} of the images in {name} also occur in training.")
            parts = parts or {"train": Part(store, train)}
        self.scored = dict(sorted(parts.items(), reverse=True))
        self.notes.append(f"To score: {', '.join(f'{len(part):,} as {name}' for name, part in self.scored.items())}.")

    def _open(self, path: str, setting: str) -> Store:
        store = Store(Path(path).expanduser(), setting, self.data.format)
        total, states = len(store.index), store.index["state"]
        self.notes.append(f"{path}: {total:,} tables in {store.kind}'s format.")
        for state, fate in (
            (DAMAGED, "have a missing or damaged file"),
            (UNUSABLE, "have labels that cannot be trained on, and may score low for that reason"),
        ):
            if not len(numbers := np.flatnonzero(states == state)):
                continue
            named = [f"  {store.record(number).problem}" for number in numbers[:_MOST_NAMED]]
            named += [f"  {store.list_problems()} names them all."] if len(numbers) > _MOST_NAMED else []
            count = f"{len(numbers):,} of {total:,} tables {fate}."
            if state == DAMAGED and (not self.data.skip_bad or len(numbers) == total):
                remedy = " data.skip_bad=true leaves them out of training, and scores them 0." * (len(numbers) < total)
                raise BadFiles([str(store.record(number).problem) for number in numbers.tolist()], count + remedy)
            self.notes += [f"{count} They are left out of training, and count in the scores.", *named]
        return store

    def _held_out(self, store: Store, train: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """By the images' content, so the choice depends neither on the seed nor on names."""
        digests = np.unique(store.index["image"][train])
        count = holdout_count(self.data.holdout, len(digests), "tables", self.notes)
        return train & np.isin(store.index["image"], digests[:count])
