"""Word replacement. It draws from NumPy's global generator, which the engine seeds for each use of a sample."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward.readers.cache import cached
from onward.recipes.uda.corpus import Corpus, ranges
from onward.recipes.uda.tokens import Array

Floats = NDArray[np.float64]

_WORDS_AT_ONCE = 2**19


def word_statistics(corpus: Corpus, rows: NDArray[Any]) -> tuple[Floats, Floats]:
    """For each word, over the given rows: how many have it, and the sum of its shares of their words."""

    def count(folder: Path) -> None:
        size = len(corpus.spelling_bounds) - 1
        totals = np.zeros((2, size))
        starts = corpus.bounds[4 * rows]
        lengths = corpus.bounds[4 * rows + 2] - starts
        cuts = np.flatnonzero(np.diff(lengths.cumsum() // _WORDS_AT_ONCE)) + 1
        for start, length in zip(np.split(starts, cuts), np.split(lengths, cuts), strict=True):
            words, owners = corpus.words[ranges(start, length)], np.repeat(np.arange(len(length)), length)
            pairs = np.sort(owners * size + words)
            totals[0] += np.bincount(pairs[np.diff(pairs, prepend=-1) != 0] % max(size, 1), minlength=size)
            totals[1] += np.bincount(words, 1 / length[owners], minlength=size)
        np.save(folder / "totals.npy", totals)

    folder = cached("words", (corpus.folder.name, hashlib.sha256(rows.tobytes()).digest()), count)
    documents, shares = np.load(folder / "totals.npy")
    return documents, shares


class Uniform:
    """Any word, with probability `rate`, becomes any word of the corpus."""

    def __init__(self, corpus: Corpus, rows: NDArray[Any], rate: float) -> None:
        self.rate, (self.documents, self.shares) = rate, word_statistics(corpus, rows)
        self.cumulative = np.cumsum(self.documents > 0)

    def chances(self, words: Array) -> Floats:
        return np.full(len(words), self.rate * (len(words) >= 3))

    def __call__(self, words: Array) -> Array:
        replaced = np.flatnonzero(np.random.random(len(words)) < self.chances(words))
        words = words.copy()
        if len(replaced):
            draws = np.random.random(len(replaced)) * self.cumulative[-1]
            words[replaced] = np.searchsorted(self.cumulative, draws, side="right")
        return words


class TfIdf(Uniform):
    """The less a word says about its text, the likelier it is replaced, by a word that says little about any."""

    def __init__(self, corpus: Corpus, rows: NDArray[Any], rate: float) -> None:
        super().__init__(corpus, rows, rate)
        self.idf = np.log(len(rows) / np.maximum(self.documents, 1))
        self.scores = self.shares * self.idf
        weights = (self.scores.max(initial=0) - self.scores) * (self.documents > 0)
        if weights.any():
            self.cumulative = np.cumsum(weights)

    def chances(self, words: Array) -> Floats:
        """They add up to `rate` times the number of words, so some may be above 1."""
        _, inverse, counts = np.unique(words, return_inverse=True, return_counts=True)
        scores = counts[inverse] * self.idf[words]
        gaps = scores.max(initial=0) - scores
        return self.rate * len(words) * gaps / (gaps.sum() or 1)
