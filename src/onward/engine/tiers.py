"""Which batches take the compiled path. Each decision is made once, and travels in the checkpoints."""

import hashlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from onward.data.batches import layout
from onward.data.feed import Feed, Piece
from onward.engine.capture import COMPILER_FAILED
from onward.run.journal import Journal

MOST_SHAPES = 64  # each keeps a program, and on a GPU a graph


class Tiers:
    def __init__(self, eager: str | None, journal: Journal) -> None:
        self.eager, self.journal = eager, journal  # `eager` is why nothing is compiled
        self.failures: dict[str, str] = {}  # why each function that could not be compiled was not
        self.chosen: dict[str, list[str]] = {}  # the compiled layouts, for each stage and size of piece
        self.layouts: list[str] = []
        self.room = 0  # for layouts that are taken on as they come

    def begin(self, stage: str, feed: Feed, batches: Iterator[list[Piece]]) -> Iterator[list[Piece]]:
        """Compile for the shapes of the stage's first batch, unless the next ones show that shapes vary. Buckets have
        a bounded set of shapes, each of which is compiled when it first comes.
        """
        key = f"{stage}{feed.largest}"
        self.room = _room(feed) * (not self.eager)
        if self.room:
            self.chosen.setdefault(key, [])
        if not self.eager and key not in self.chosen:
            look_ahead = all(source.random_access for source in feed.sources.values())
            first = list(itertools.islice(batches, 3 if look_ahead else 1))
            seen = [_digests(pieces) for pieces in first]
            self.chosen[key] = seen[0] if all(layouts == seen[0] for layouts in seen) else []
            batches = itertools.chain(first, batches)
        self.layouts = [] if self.eager else self.chosen[key]
        reason = self.eager or "batches differ in shape or hold Python values; pad them to one size to compile them"
        self.journal.once("Compiling the step." if self.layouts or self.room else f"Steps run eagerly: {reason}.")
        return batches

    def resized(self, stage: str, feed: Feed, pieces: Sequence[Piece]) -> None:
        self.room = self.room and _room(feed)
        self.layouts = self.chosen[f"{stage}{feed.largest}"] = _digests(pieces) if self.layouts else []

    def compiles(self, batch: Any) -> Hashable | None:
        """The batch's layout, if it is one that is compiled."""
        if not (self.layouts or self.room):
            return None
        if (digest := _digest(shape := layout(batch))) not in self.layouts and len(self.layouts) < self.room:
            self.layouts.append(digest)
        if digest in self.layouts:
            return shape
        self.journal.once(
            f"A batch that differs in shape from the first{f' {self.room}' * bool(self.room)} runs eagerly."
        )
        return None

    def state_dict(self) -> dict[str, Any]:
        lasting = {name: why for name, why in self.failures.items() if not why.startswith(COMPILER_FAILED)}
        return {"failures": lasting, "layouts": self.chosen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.failures.update(state["failures"])
        self.chosen = state["layouts"]


def _room(feed: Feed) -> int:
    """The pieces of a batch may differ by one sample."""
    return min(MOST_SHAPES, feed.first.shape_count * min(2, feed.count)) if feed.first.shape_count > 1 else 0


def _digests(pieces: Sequence[Piece]) -> list[str]:
    return [_digest(layout(piece.batch)) for piece in pieces]


@lru_cache(maxsize=256)
def _digest(shape: Hashable) -> str:
    return hashlib.blake2b(repr(shape).encode(), digest_size=8).hexdigest()
