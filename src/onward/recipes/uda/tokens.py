"""From texts to word pieces, and from word pieces to one input of the encoder."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.readers.extras import optional
from onward.recipes.uda.sources import Ids, Record

Array = NDArray[np.int32]

_CHUNK_CHARACTERS, _CHUNK_ROWS = 2**19, 4096  # the tokeniser holds about 100 bytes for each piece


class Pieces(NamedTuple):
    """Several texts end to end, without special tokens."""

    ids: Array
    starts_word: NDArray[np.bool_]
    bounds: NDArray[np.int64]  # text i is ids[bounds[i] : bounds[i + 1]]


class _Template(NamedTuple):
    """The special tokens before, between and after the texts, and the segment of each of those five runs."""

    specials: list[list[int]]
    types: list[list[int]]
    text_types: list[int]


class Tokeniser:
    def __init__(self, definition: str, pad: int, max_length: int, keep: Literal["tail", "head"]) -> None:
        self.definition, self.pad, self.max_length, self.keep = definition, pad, max_length, keep
        self.backend = optional("tokenizers", "uda").Tokenizer.from_str(definition)
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = True  # "[SEP]" in a user's text is text
        self.templates = [self._template("a"), self._template("a", "b")]

    def _template(self, *texts: str) -> _Template:
        encoding = self.backend.encode(*texts)
        template = _Template([[]], [[]], [])
        tokens = zip(encoding.ids, encoding.type_ids, encoding.special_tokens_mask, strict=True)
        for special, run in itertools.groupby(tokens, key=lambda token: token[2]):
            ids, types, _ = map(list, zip(*run, strict=True))
            if special:
                template.specials[-1], template.types[-1] = ids, types
            else:
                template.text_types.append(types[0])
                template.specials.append([])
                template.types.append([])
        return template

    def split(self, texts: Sequence[tuple[str, str] | Ids | None]) -> Pieces:
        """The pieces of each entry's two texts. None stands for two empty ones."""
        written = [text for pair in texts if pair and not isinstance(pair, Ids) for text in pair if text]
        encodings = iter(self.backend.encode_batch(written, add_special_tokens=False))
        ids: list[int] = []
        words: list[int] = []
        bounds = [0]
        for pair in texts:
            for text in self._without_specials(pair) if isinstance(pair, Ids) else pair or ("", ""):
                if isinstance(text, list):
                    ids += text
                    words += np.cumsum(~self.continues[text]).tolist()
                elif text:
                    ids += (encoding := next(encodings)).ids
                    words += encoding.word_ids
                bounds.append(len(ids))
        starts = np.append(np.diff(np.array(words, np.int64), prepend=-1) != 0, True)
        starts[bounds] = True
        return Pieces(np.array(ids, np.int32), starts[:-1], np.array(bounds))

    @cached_property
    def continues(self) -> NDArray[np.bool_]:
        """Which pieces go on with a word, as WordPiece marks them. In other vocabularies each counts as a word."""
        prefix = json.loads(self.definition)["model"].get("continuing_subword_prefix")
        vocabulary = self.backend.get_vocab()
        continues = np.zeros(max(vocabulary.values()) + 1, bool)
        continues[[i for piece, i in vocabulary.items() if prefix and piece.startswith(prefix)]] = True
        return continues

    def _without_specials(self, text: Ids) -> tuple[list[int], list[int]]:
        second = text.types.count(1)
        (before, *between, after), first = self.templates[second > 0].specials, len(text.ids) - second
        if second:
            return text.ids[len(before) : first - len(between[0])], text.ids[first : len(text.ids) - len(after)]
        return text.ids[len(before) : first - len(after)], []

    def require_own(self, text: Ids, place: str) -> None:
        before, after = self.templates[0].specials
        framed = text.ids[: len(before)] == before and text.ids[len(text.ids) - len(after) :] == after
        if not (framed and min(text.ids, default=0) >= 0 and max(text.ids, default=0) < len(self.continues)):
            raise OnwardError(
                f"{place}: these ids are not from the encoder's vocabulary, where a text begins with {before}, ends "
                f"with {after} and has ids below {len(self.continues):,}. Set model.name to the encoder that made them."
            )

    def input(self, first: Array, second: Array) -> Array:
        """Three rows of `max_length`: ids, segments, and 1 where there is no padding."""
        template = self.templates[len(second) > 0]
        room = self.max_length - sum(map(len, template.specials))
        # As if the longer text lost one piece at a time, and the second on a tie.
        kept = min(len(first), max(room - len(second), (room + 1) // 2))
        texts = self._cut(first, kept), self._cut(second, min(len(second), room - kept))
        result, end = np.zeros((3, self.max_length), np.int32), 0
        runs = zip(template.specials, template.types, texts, template.text_types, strict=False)
        for specials, types, text, text_type in (*runs, (template.specials[-1], template.types[-1], first[:0], 0)):
            start, middle, end = end, end + len(specials), end + len(specials) + len(text)
            result[0, start:middle], result[0, middle:end] = specials, text
            result[1, start:middle], result[1, middle:end] = types, text_type
        result[0, end:], result[2, :end] = self.pad, 1
        return result

    def _cut(self, pieces: Array, count: int) -> Array:
        return pieces[:count] if self.keep == "head" else pieces[len(pieces) - count :]


def chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Runs of records that are large enough to tokenise quickly, and small enough to need little memory."""
    chunk: list[Record] = []
    size = 0
    for record in records:
        chunk.append(record)
        size += sum(map(len, (*record.text, *(record.augmented or ()))))
        if size >= _CHUNK_CHARACTERS or len(chunk) >= _CHUNK_ROWS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
