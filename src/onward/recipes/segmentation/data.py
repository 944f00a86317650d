"""Which pairs go where, and what their values mean."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from onward import BadFiles, OnwardError
from onward.readers.holdout import holdout_count
from onward.readers.tree import Tree
from onward.recipes.segmentation import classes, masks
from onward.recipes.segmentation.classes import Class
from onward.recipes.segmentation.config import Data, Scoring
from onward.recipes.segmentation.masks import Checked, Reading
from onward.recipes.segmentation.pairs import Layout, Pair


class Examples:
    """Sound pairs. A target is a class's number, or −1 where a pixel is unlabelled."""

    def __init__(self, tree: Tree, checked: Sequence[Checked], reading: Reading, values: list[int]) -> None:
        self.tree, self.checked, self.reading = tree, checked, reading
        self.targets = np.full(2**16, -1, np.int32)
        self.targets[values] = range(len(values))
        self.digest = hashlib.sha256(repr((values, [entry.digest for entry in checked])).encode()).hexdigest()

    def __len__(self) -> int:
        return len(self.checked)

    def read(self, index: int) -> tuple[Image.Image, NDArray[np.int32]]:
        image, (values, *_) = masks.read_pair(self.tree, self.checked[index].pair, self.reading)
        return image, self.targets[values]


class Survey:
    """All that the data holds. `notes` says so, for the log. A trained model's `known` classes are kept."""

    def __init__(self, data: Data, scoring: Scoring, known: dict[str, Any] | None = None) -> None:
        if not data.path:
            raise OnwardError("Give data.path: a folder or zip with .odgt lists, or with images/ and masks/ in it.")
        self.data, self.notes = data, list[str]()
        layout = Layout(Path(data.path).expanduser(), "data.path")
        table = classes.read_table(layout, data)
        self.reading = Reading({entry.colour: entry.value for entry in table if entry.colour}, data.threshold)
        pairs = layout.named_list(data.train, "data.train") if data.train else layout.split("train")
        if not pairs:
            raise OnwardError(f"{data.path} has only validation or test images. Add some under train/, or a list.")
        tree, validation = _validation(layout, scoring.validation, table)
        train, scored = masks.check(layout.tree, pairs, self.reading), masks.check(tree, validation, self.reading)

        if not (seen := _pixels(train + scored)):  # no pair could be read
            self._sound(layout.tree, train, set())
        if known:
            self.classes, self.ignored = [Class(*entry) for entry in known["classes"]], known["ignored"]
        else:
            self.classes, self.ignored = classes.settle(table, seen, data, listed=bool(layout.lists or data.train))
        values = [entry.value for entry in self.classes]
        train = self._sound(layout.tree, train, {*values, *self.ignored})
        scored = self._sound(tree, scored, {*values, *self.ignored}) if scored else []
        self.digest = hashlib.sha256(repr(sorted(entry.digest for entry in train)).encode()).hexdigest()
        if known and known["images"] != self.digest and not scoring.validation:
            raise OnwardError(
                "data.path holds other images than the run was trained on. To score them, add eval.validation=PATH."
            )
        if scored and data.holdout:
            raise OnwardError("data.holdout: the data has validation images of its own. Leave it out.")
        if not scored:
            train, scored = self._hold_out(train)
        self.train = Examples(layout.tree, train, self.reading, values)
        self.validation = Examples(tree, scored, self.reading, values) if scored else None
        counts = _pixels(train)
        self.pixels = [counts[value] for value in values]
        if sum(map(bool, self.pixels)) < 2 and not known:
            raise OnwardError(
                f"The training masks hold the values {sorted(counts)[:20]}, and {self.ignored} mean unlabelled, so "
                "fewer than two classes occur. Give the class table an id for each value, or set data.ignore."
            )
        if not (layout.lists or data.train) and (unused := len(layout.split("test"))):
            self.notes.append(f"{unused:,} images are passed over, as they are marked for testing or in no list.")
        self._tell(train, scored)

    def facts(self) -> dict[str, Any]:
        return {"classes": self.classes, "ignored": self.ignored, "pixels": self.pixels, "images": self.digest}

    def _sound(self, tree: Tree, checked: list[Checked], allowed: set[int]) -> list[Checked]:
        def problem(entry: Checked) -> str | None:
            if entry.problem or not (strange := entry.pixels.keys() - allowed):
                return entry.problem
            values = [entry.value for entry in self.classes]
            return (
                f"{tree.place(entry.pair.mask or '')} holds the value {min(strange)}, but the {len(values)} classes "
                f"run from {min(values)} to {max(values)}. Add it to the classes, or to data.ignore."
            )

        problems = [text for entry in checked if (text := problem(entry))]
        count = f"{len(problems):,} of {len(checked):,} pairs"
        if len(problems) == len(checked) or (problems and not self.data.skip_bad):
            remedy = " data.skip_bad=true leaves them out." * (len(problems) < len(checked))
            raise BadFiles(problems, f"{count} cannot be used.{remedy}")
        if problems:
            self.notes += [f"Left out {count} (data.skip_bad):", *(f"  {text}" for text in problems[:100])]
        return [entry for entry in checked if not problem(entry)]

    def _hold_out(self, train: list[Checked]) -> tuple[list[Checked], list[Checked]]:
        """By content, so the choice depends neither on the seed nor on names, and copies stay on one side."""
        digests = sorted({entry.digest for entry in train})
        held = set(digests[: holdout_count(self.data.holdout, len(digests), "images", self.notes)])
        return [e for e in train if e.digest not in held], [e for e in train if e.digest in held]

    def _tell(self, train: list[Checked], scored: list[Checked]) -> None:
        names = ", ".join(entry.name for entry in self.classes[:20]) + ", …" * (len(self.classes) > 20)
        unlabelled = " and ".join(map(str, self.ignored)) or "no value"
        self.notes.append(f"{len(train):,} training images, {len(scored):,} for validation.")
        self.notes.append(f"{len(self.classes)} classes: {names}. Unlabelled: {unlabelled} (data.ignore).")
        if absent := [entry.name for entry, count in zip(self.classes, self.pixels, strict=True) if not count]:
            self.notes.append(f"{len(absent)} classes occur in no training mask, such as {', '.join(absent[:5])}.")
        if twice := len({entry.digest for entry in train} & {entry.digest for entry in scored}):
            self.notes.append(f"{twice:,} of the validation images also occur in training.")
        if not scored:
            self.notes.append("Nothing is held out, so only the training images are scored. Give eval.validation.")


def _pixels(checked: list[Checked]) -> Counter[int]:
    counts: Counter[int] = Counter()
    for entry in checked:
        counts.update(entry.pixels)
    return counts


def _validation(layout: Layout, name: str | None, table: list[Class]) -> tuple[Tree, list[Pair]]:
    if not name:
        return layout.tree, layout.split("validation")
    if name.lower().endswith(".odgt"):
        return layout.tree, layout.named_list(name, "eval.validation")
    other = Layout(Path(name).expanduser(), "eval.validation")
    if table and classes.read_table(other, Data()) not in ([], table):
        raise OnwardError(f"eval.validation: {name} has another class table than the training data. Use the same ids.")
    return other.tree, other.split("validation") or other.split("test") or other.split("train")
