"""Which texts go where: the labelled stream, the unlabelled pool, validation and test."""

import dataclasses
import hashlib
import random
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from onward import OnwardError
from onward.recipes.uda import sources
from onward.recipes.uda.augment import TfIdf, Uniform
from onward.recipes.uda.config import Augment, Data, Scoring
from onward.recipes.uda.corpus import Corpus
from onward.recipes.uda.labels import class_numbers
from onward.recipes.uda.sources import Source
from onward.recipes.uda.tokens import Array, Tokeniser

Rows = NDArray[np.int64]

IMDB_LABELS = 500
MOST_HELD_OUT, FEWEST_TO_HOLD_OUT_FROM = 2000, 100


class _Texts(Dataset[Any]):
    def __init__(self, corpus: Corpus, tokeniser: Tokeniser, rows: Rows) -> None:
        self.corpus, self.tokeniser, self.rows = corpus, tokeniser, rows
        self.content = (corpus.digest,)  # a run knows a data set by its arrays and tuples

    def __len__(self) -> int:
        return len(self.rows)

    def input(self, words: Array, first: int) -> Array:
        return self.tokeniser.input(self.corpus.spell(words[:first]), self.corpus.spell(words[first:]))


class Labelled(_Texts):
    """An input, its class, and a seed for dropout."""

    def __init__(self, corpus: Corpus, tokeniser: Tokeniser, rows: Rows, classes: Array) -> None:
        super().__init__(corpus, tokeniser, rows)
        self.classes = classes[rows]

    def __getitem__(self, index: int) -> tuple[Array, int, int]:
        return self.input(*self.corpus.text(self.rows[index])), int(self.classes[index]), random.getrandbits(62)


class Pairs(_Texts):
    """An input, an augmented one, and a seed for the dropout of each."""

    def __init__(self, corpus: Corpus, tokeniser: Tokeniser, rows: Rows, replace: Uniform | None) -> None:
        super().__init__(corpus, tokeniser, rows)
        self.replace = replace

    def __getitem__(self, index: int) -> tuple[Array, Array, int, int]:
        words, first = self.corpus.text(self.rows[index])
        other = (self.replace(words), first) if self.replace else self.corpus.text(self.rows[index], paraphrase=True)
        return self.input(words, first), self.input(*other), random.getrandbits(62), random.getrandbits(62)


class Files:
    """The sources that the settings name, or that lie in the folder that they name."""

    def __init__(self, data: Data, augment: Augment, scoring: Scoring) -> None:
        paths = sources.by_role(Path(data.path).expanduser()) if data.path else {}
        #: A test file that is given later must not change what is trained on.
        self.wants_holdout = not (scoring.validation or paths.keys() & {"validation", "test"})
        given = {"unlabelled": data.unlabelled, "validation": scoring.validation, "test": scoring.test}
        paths |= {role: Path(path).expanduser() for role, path in given.items() if path}
        self.training = [Source(paths["train"], data) if data.path else sources.imdb_reviews(data)]
        self.training += [Source(paths["unlabelled"], data, labelled=False)] if "unlabelled" in paths else []
        if augment.path:
            self.training[-1] = dataclasses.replace(self.training[-1], paraphrases=Path(augment.path).expanduser())
        self.scored: dict[str, Source] = {
            role: Source(paths[role], data) for role in ("validation", "test") if role in paths
        }


class Split:
    """The training corpus, divided. `notes` says how, for the log."""

    def __init__(self, files: Files, tokeniser: Tokeniser, data: Data, classes: list[str], seed: int) -> None:
        self.tokeniser, self.data, self.classes = tokeniser, data, classes
        self.corpus = corpus = Corpus(files.training, tokeniser, data)
        self.numbers = class_numbers(corpus, classes, data)
        held = self._held_out(files.wants_holdout)
        self.free = np.flatnonzero(~np.isin(corpus.hash, corpus.hash[held]))
        self.labelled = Labelled(corpus, tokeniser, self._chosen(seed), self.numbers)

        counts = np.bincount(self.labelled.classes, minlength=len(classes))
        listed = ", ".join(f"{name} {count:,}" for name, count in zip(classes[:20], counts, strict=False))
        self.notes = [
            f"{len(self.labelled):,} labels in {len(classes)} classes: {listed}{', …' * (len(classes) > 20)}."
        ]
        if corpus.short:
            self.notes.append(f"{corpus.short:,} unlabelled texts are left out as too short (data.min_characters).")
        if empty := int((corpus.bounds[2::4] == corpus.bounds[:-1:4]).sum()):
            self.notes.append(f"{empty:,} rows have no text.")
        self.scored = {role: self._scored(source) for role, source in files.scored.items()}
        if len(held):
            if "validation" in self.scored:
                raise OnwardError(f"data.holdout: {files.scored['validation'].path} is there to validate on. Drop one.")
            self.scored = {"validation": Labelled(corpus, tokeniser, held, self.numbers)} | self.scored
            self.notes.append(f"{len(held):,} more are kept out of training, to validate on (data.holdout).")

    def _held_out(self, wanted: bool) -> Rows:
        """The texts with the lowest hashes, so the choice depends neither on the seed nor on the order of the rows."""
        labelled = np.flatnonzero(self.numbers >= 0)
        distinct = labelled[np.unique(self.corpus.hash[labelled], return_index=True)[1]]
        count = self.data.holdout
        if count is None:
            count = min(len(distinct) // 5, MOST_HELD_OUT) if wanted and len(distinct) >= FEWEST_TO_HOLD_OUT_FROM else 0
        last_of_class = len(distinct) - 1 - np.unique(self.numbers[distinct[::-1]], return_index=True)[1]
        spare = np.delete(distinct, last_of_class)
        if self.data.holdout and count > len(spare):
            raise OnwardError(f"data.holdout={count} would leave a class without a label. At most {len(spare)} can go.")
        return spare[:count]

    def _chosen(self, seed: int) -> Rows:
        rows, count = self.free[self.numbers[self.free] >= 0], self.data.labels
        count = IMDB_LABELS if count is None and not self.data.path else count
        if not len(rows):
            raise OnwardError("No training text has a label of any class. Check data.label and data.no_label.")
        if count is None:
            return rows
        if count < (least := len(np.unique(self.numbers[rows]))):
            raise OnwardError(f"data.labels={count} is too few for {least} classes. Raise it, or set data.labels=none.")
        keys = [hashlib.blake2b(b"%d %d" % (seed, text), digest_size=8).digest() for text in self.corpus.hash[rows]]
        rows = rows[np.argsort(keys, kind="stable")]
        by_class = np.argsort(self.numbers[rows], kind="stable")
        classes = self.numbers[rows[by_class]]
        turn = np.arange(len(rows)) - np.searchsorted(classes, classes)  # each class gives one in turn
        return np.sort(rows[by_class[np.argsort(turn, kind="stable")[:count]]])

    def _scored(self, source: Source) -> Labelled:
        corpus = Corpus([source], self.tokeniser)
        numbers = class_numbers(corpus, self.classes, self.data)
        rows = np.flatnonzero(numbers >= 0)
        if not len(rows):
            raise OnwardError(f"{source.path} has no labels to score. Move it away; `onward predict` needs none.")
        seen = int(np.isin(corpus.hash[rows], self.corpus.hash[self.free]).sum())
        self.notes.append(
            f"{len(rows):,} texts of {source.path} are scored"
            + f"; {len(numbers) - len(rows):,} have no label" * (len(rows) < len(numbers))
            + f"; {seen:,} of them also occur in training" * bool(seen)
            + "."
        )
        return Labelled(corpus, self.tokeniser, rows, numbers)

    def pool(self, augment: Augment) -> Pairs:
        """Every training text, labelled or not; or those that came with a paraphrase."""
        paired = self.free[self.corpus.paired[self.free]]
        if not len(paired) and (augment.method == "pairs" or self.data.augmented):
            raise OnwardError(
                f"No training file has the column {self.data.augmented or 'augmented'!r} of paraphrases. Name it with "
                "data.augmented, give augment.path, or make it with `onward backtranslate`."
            )
        if len(paired) and augment.method in ("auto", "pairs"):
            rest = len(self.free) - len(paired)
            self.notes.append(
                f"Consistency is learnt on {len(paired):,} ready-made pairs"
                + f"; {rest:,} texts have none" * bool(rest)
                + "."
            )
            return Pairs(self.corpus, self.tokeniser, paired, None)
        kind = Uniform if augment.method == "uniform" else TfIdf
        unlabelled = len(self.free) - len(self.labelled)
        self.notes.append(
            f"Consistency is learnt on {len(self.free):,} texts, {unlabelled:,} of them unlabelled, with "
            f"{augment.rate:.0%} of the words replaced ({kind.__name__.lower()})."
        )
        return Pairs(self.corpus, self.tokeniser, self.free, kind(self.corpus, self.free, augment.rate))
