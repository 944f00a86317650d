"""Which batches take the compiled path. Each decision is made once, and travels in the checkpoints."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from onward.data.batches import layout
from onward.data.feed import Feed, Piece
from onward.engine.capture import COMPILER_FAILED
from onward.engine.shapes import Outline, Varying, digest
from onward.engine.timeline import Leg
from onward.engine.worth import FEWEST_STEPS, SURELY_ENOUGH_STEPS, Extent, repays
from onward.run.journal import Journal

MOST_SHAPES = 64  # each keeps a program, and on a GPU a graph
_ODD_SHAPES = 3  # more than a short last batch can cause
_TOO_SHORT = "the run is too short to repay compilation; compile=true overrides this"


class Tiers:
    def __init__(self, never: str | None, journal: Journal) -> None:
        self.never, self.journal = never, journal  # `never` is why nothing can be compiled
        self.failures: dict[str, str] = {}  # why each function that could not be compiled was not
        # For each stage and size of piece:
        self.chosen: dict[str, list[str]] = {}  # the layouts that have a program of their own
        self.outlines: dict[str, list[Outline]] = {}  # the first distinct batches
        # For each stage:
        self.extents: dict[str, dict[str, Extent]] = {}  # by phase

        self.active = False  # whether the present stage is compiled
        self.surveying: dict[str, Extent] | None = None  # filled by the step that finds out
        self.varying: Varying | None = None
        self.key, self.room = "", 0  # room for layouts that are taken on as they come

    def begin(self, leg: Leg, batches: Iterator[list[Piece]]) -> Iterator[list[Piece]]:
        """Compile for the shapes of the stage's first batch, unless the next ones show that shapes vary. Buckets have
        a bounded set of shapes, each of which is compiled when it first comes.
        """
        feed, self.active, self.key = leg.feed, False, ""
        if eager := self.never or (_TOO_SHORT if _steps_a_program(leg) < FEWEST_STEPS else None):
            self.journal.once(f"Steps run eagerly: {eager}.")
            return batches
        self.key, self.room = f"{leg.prefix}{feed.largest}", _room(feed)
        if self.room:
            self.chosen.setdefault(self.key, [])
        if self.key not in self.chosen:
            look_ahead = all(source.random_access for source in feed.sources.values())
            first = list(itertools.islice(batches, 3 if look_ahead else 1))
            self._choose(first, static=len({tuple(_digests(pieces)) for pieces in first}) == 1)
            batches = itertools.chain(first, batches)
        self._find_varying()
        if leg.prefix in self.extents or _steps_a_program(leg) >= SURELY_ENOUGH_STEPS:
            self.decide(leg)
        else:
            self.surveying = {}
        return batches

    def decide(self, leg: Leg) -> None:
        """At the start of a stage, or after the step that surveyed it."""
        if self.surveying is not None:
            self.extents[leg.prefix], self.surveying = self.surveying, None
        steps, device = _steps_a_program(leg), leg.feed.first.device.type
        self.active = steps >= SURELY_ENOUGH_STEPS or repays(self.extents[leg.prefix].values(), steps, device)
        if not self.active:
            self.journal.once(f"Steps run eagerly: {_TOO_SHORT}.")
        elif self.chosen[self.key] or self.room or self.varying:
            self.journal.once(f"Compiling the step{', for sizes that vary' * bool(self.varying)}.")
        else:
            self.journal.once(
                "Steps run eagerly: batches differ in more than their sizes, as ragged lists and Python values do."
            )

    def resized(self, leg: Leg, pieces: Sequence[Piece]) -> None:
        if not self.key:
            return
        static, self.room = bool(self.chosen[self.key]), self.room and _room(leg.feed)
        self.key, outlines = f"{leg.prefix}{leg.feed.largest}", self.outlines.get(self.key, [])
        self._choose([pieces], static)
        if not static:  # so the same sizes still count as varying
            self.outlines[self.key] += outlines
        self._find_varying()

    def _choose(self, batches: Sequence[Sequence[Piece]], static: bool) -> None:
        self.chosen[self.key] = _digests(batches[0]) if static else []
        self.outlines[self.key] = list(dict.fromkeys(Outline.of(piece.batch) for pieces in batches for piece in pieces))

    def _find_varying(self) -> None:
        """Beside programs of their own for the first layouts, it takes several odd ones."""
        layouts, outlines = set(self.chosen[self.key]), self.outlines.get(self.key, [])
        settled = not layouts or len(outlines) >= len(layouts) + _ODD_SHAPES
        self.varying = Varying.among(outlines) if settled and not self.room else None

    def compiles(self, batch: Any) -> Hashable | None:
        """The batch's layout, if it is one that is compiled."""
        if not self.active:
            return None
        if (layouts := self.chosen[self.key]) or self.room:
            if (known := digest(shape := layout(batch))) not in layouts and len(layouts) < self.room:
                layouts.append(known)
            if known in layouts:
                return shape
            self._meet_odd(Outline.of(batch))
        elif not self.varying:
            return None
        if self.varying and self.varying.admits(Outline.of(batch)):
            return self.varying
        self.journal.once(
            f"A batch that differs in shape from the first{f' {self.room}' * bool(self.room)} runs eagerly."
        )
        return None

    def _meet_odd(self, outline: Outline) -> None:
        """A stream that cannot be read ahead shows only now that its sizes vary."""
        outlines, enough = self.outlines.setdefault(self.key, []), len(set(self.chosen[self.key])) + _ODD_SHAPES
        if self.room or outline in outlines or len(outlines) >= enough:
            return
        outlines.append(outline)
        self._find_varying()
        if self.varying:
            self.journal.once("Compiling the step, for sizes that vary.")

    def state_dict(self) -> dict[str, Any]:
        return {
            "failures": {name: why for name, why in self.failures.items() if not why.startswith(COMPILER_FAILED)},
            "layouts": self.chosen,
            "outlines": {key: list(map(tuple, outlines)) for key, outlines in self.outlines.items()},
            "extents": {stage: {name: tuple(e) for name, e in own.items()} for stage, own in self.extents.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.failures.update(state["failures"])
        self.chosen = state["layouts"]
        for key, outlines in state.get("outlines", {}).items():
            self.outlines[key] = [Outline(kind, tuple(map(tuple, sizes))) for kind, sizes in outlines]
        for stage, extents in state.get("extents", {}).items():
            self.extents[stage] = {name: Extent(*extent) for name, extent in extents.items()}


def _steps_a_program(leg: Leg) -> float:
    """With compile=true, as good as endless."""
    auto = leg.settings.compile == "auto"
    return (leg.stop - leg.start) / leg.feed.first.shape_count if auto else SURELY_ENOUGH_STEPS


def _room(feed: Feed) -> int:
    """The pieces of a batch may differ by one sample."""
    return min(MOST_SHAPES, feed.first.shape_count * min(2, feed.count)) if feed.first.shape_count > 1 else 0


def _digests(pieces: Sequence[Piece]) -> list[str]:
    return [digest(layout(piece.batch)) for piece in pieces]
