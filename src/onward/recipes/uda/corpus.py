"""Texts tokenised once, and then mapped from the cache.

Augmentation replaces whole words of the untruncated text. So a text is stored as the numbers of its words, beside a
table that spells each word in the encoder's pieces.
"""

import contextlib
import hashlib
import json
import sys
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward import BadFiles, OnwardError
from onward.readers.cache import cached
from onward.recipes.uda.config import Data
from onward.recipes.uda.sources import Ids, Record, Source
from onward.recipes.uda.tokens import Array, Pieces, Tokeniser, chunks

MAX_CLASSES = 100_000

_ODD = 0x9E3779B97F4A7C15
_LAYOUT = 2  # raise it when the files change
_TYPES = {"words": "i4", "bounds": "i8", "spelling": "i4", "spelling_bounds": "i8", "label": "i4", "hash": "i8"}
_TYPES |= {"paired": "?"}


class _Least(NamedTuple):
    characters: int
    markers: tuple[str, ...]


class Corpus:
    """Each row has four texts, most of them empty: the first, the second of a pair, and a paraphrase of each.

    Attributes:
        label: For each row, its place in `labels`, or −1.
        labels: Each label as it was written, with where it was first seen.
        hash: For each row, a number that repeats of its text share.
        paired: For each row, whether it came with a paraphrase.
        digest: Of the content, however the files were laid out.
    """

    def __init__(self, sources: Sequence[Source], tokeniser: Tokeniser, data: Data | None = None) -> None:
        """With `data`, the unlabelled texts that it calls too short are left out, and counted as `short`."""
        least = _Least(data.min_characters, data.markers) if data and data.min_characters else _Least(0, ())
        inputs = _LAYOUT, [source.identity() for source in sources], tokeniser.definition, least
        self.folder = cached("texts", inputs, lambda folder: _Writer(tokeniser, least).write(folder, sources))
        about = json.loads((self.folder / "about.json").read_bytes())
        self.digest: str = about["digest"]
        self.short: int = about["short"]
        self.labels = {label: sources[number].place(place) for label, number, place in about["labels"]}
        self.words, self.bounds = self._mapped("words"), self._mapped("bounds")
        self.spelling, self.spelling_bounds = self._mapped("spelling"), self._mapped("spelling_bounds")
        self.label, self.hash, self.paired = self._mapped("label"), self._mapped("hash"), self._mapped("paired")

    def _mapped(self, name: str) -> NDArray[Any]:
        path = self.folder / name
        return np.asarray(np.memmap(path, _TYPES[name], "r")) if path.stat().st_size else np.empty(0, _TYPES[name])

    def text(self, row: int, paraphrase: bool = False) -> tuple[Array, int]:
        """The words of a row, and how many of them belong to the first text."""
        start, middle, stop = self.bounds[4 * row + 2 * paraphrase :][:3].tolist()
        return self.words[start:stop], middle - start

    def spell(self, words: Array) -> Array:
        starts = self.spelling_bounds[words]
        return self.spelling[ranges(starts, self.spelling_bounds[words + 1] - starts)]


def ranges(starts: NDArray[Any], lengths: NDArray[Any]) -> NDArray[np.int64]:
    """The ranges of these starts and lengths, end to end."""
    return np.arange(lengths.sum()) + np.repeat(starts - lengths.cumsum() + lengths, lengths)


class _Writer:
    def __init__(self, tokeniser: Tokeniser, least: _Least) -> None:
        self.tokeniser, self.least, self.short = tokeniser, least, 0
        self.keys, self.numbers = np.empty(0, np.uint64), np.empty(0, np.int32)  # of the words so far, sorted by key
        self.labels: dict[str, tuple[int, int, int | str]] = {}
        self.word_count = self.piece_count = 0
        self.digests = {name: hashlib.sha256() for name in ("pieces", "lengths", "paired")}

    def write(self, folder: Path, sources: Sequence[Source]) -> None:
        with contextlib.ExitStack() as closing:
            files = {name: closing.enter_context((folder / name).open("wb")) for name in _TYPES}
            for name in ("bounds", "spelling_bounds"):
                files[name].write(array("q", [0]))
            problems = []
            for number, source in enumerate(sources):
                try:
                    self._add(source, number, files)
                except OnwardError as error:
                    problems.append(str(error))
        if problems:
            raise BadFiles(problems, f"{len(problems)} of {len(sources)} sources of texts cannot be used.")
        digest = hashlib.sha256(b"".join(part.digest() for part in self.digests.values())).hexdigest()
        labels = [(label, number, place) for label, (_, number, place) in self.labels.items()]
        about = {"digest": digest, "labels": labels, "short": self.short}
        (folder / "about.json").write_text(json.dumps(about), encoding="utf-8")

    def _add(self, source: Source, number: int, files: Mapping[str, IO[bytes]]) -> None:
        print(f"Tokenising {source.path}, once.", file=sys.stderr)
        before = self.word_count
        for chunk in chunks(filter(self._keeps, source)):
            for name, values in self._columns(chunk, source, number).items():
                files[name].write(np.asarray(values, _TYPES[name]).tobytes())
        if self.word_count == before:
            short = f" of data.min_characters={self.least.characters}" * bool(self.short)
            raise OnwardError(f"{source.path} holds no text{short}. Check that it is the file that you meant.")

    def _keeps(self, record: Record) -> bool:
        unlabelled = record.label.casefold() in map(str.casefold, self.least.markers)
        short = unlabelled and not isinstance(record.text, Ids) and sum(map(len, record.text)) < self.least.characters
        self.short += short
        return not short

    def _columns(self, chunk: list[Record], source: Source, number: int) -> dict[str, Any]:
        for record in chunk:
            for text in (text for text in (record.text, record.augmented) if isinstance(text, Ids)):
                self.tokeniser.require_own(text, source.place(record.place))
            if record.label:
                self.labels.setdefault(record.label, (len(self.labels), number, record.place))
        if len(self.labels) > MAX_CLASSES:
            raise OnwardError(f"{source.path} has over {MAX_CLASSES:,} different labels. Check data.label.")
        pieces = self.tokeniser.split([text for record in chunk for text in (record.text, record.augmented)])
        paired = np.array([record.augmented is not None for record in chunk])
        for name, values in (("pieces", pieces.ids), ("lengths", np.diff(pieces.bounds)), ("paired", paired)):
            self.digests[name].update(values.tobytes())
        labels = [self.labels[record.label][0] if record.label else -1 for record in chunk]
        return self._words(pieces) | {"label": labels, "hash": [_hash(r) for r in chunk], "paired": paired}

    def _words(self, pieces: Pieces) -> dict[str, Any]:
        """Number the words in the order in which they first appear. A word is known by a 64-bit hash of its pieces."""
        starts = np.flatnonzero(pieces.starts_word)
        lengths = np.diff(starts, append=len(pieces.ids))
        within = ranges(np.zeros_like(starts), lengths).astype(np.uint64)
        scrambled = (pieces.ids.astype(np.uint64) + np.uint64(1) + (within << np.uint64(32))) * np.uint64(_ODD)
        scrambled = (scrambled ^ (scrambled >> np.uint64(29))) * np.uint64(_ODD)
        scrambled ^= scrambled >> np.uint64(32)
        keys, first, inverse = np.unique(np.add.reduceat(scrambled, starts), return_index=True, return_inverse=True)

        slots = np.searchsorted(self.keys, keys)
        known = slots < len(self.keys)
        known[known] = self.keys[slots[known]] == keys[known]
        numbers = np.empty(len(keys), np.int32)
        numbers[known] = self.numbers[slots[known]]
        fresh = np.sort(first[~known])
        numbers[inverse[fresh]] = len(self.keys) + np.arange(len(fresh))
        self.keys = np.insert(self.keys, slots[~known], keys[~known])
        self.numbers = np.insert(self.numbers, slots[~known], numbers[~known])

        columns = {
            "words": numbers[inverse],
            "bounds": self.word_count + np.searchsorted(starts, pieces.bounds[1:]),
            "spelling": pieces.ids[ranges(starts[fresh], lengths[fresh])],
            "spelling_bounds": self.piece_count + lengths[fresh].cumsum(),
        }
        self.word_count += len(starts)
        self.piece_count += len(columns["spelling"])
        return columns


def _hash(record: Record) -> int:
    text = repr(record.text) if isinstance(record.text, Ids) else " ".join(" ".join(record.text).split())
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1
