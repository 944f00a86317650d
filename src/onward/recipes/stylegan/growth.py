"""Progressive growing, as spans of steps in which the side, the batch and the optimizers stay the same."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from onward import Step
from onward.recipes.stylegan.config import Growing

_REFRESH = 4  # steps between two changes of the level of detail

Factor = TypeVar("Factor", int, float)


@dataclass(frozen=True)
class Span:
    side: int
    fades: bool
    batch_size: int
    rate_factor: float
    steps: int | None  # the last goes on to the end of the run


@dataclass(frozen=True)
class Growth:
    settings: Growing
    side: int
    batch_size: int

    def lod_after(self, images: int) -> float:
        """How many times the side has yet to double."""
        stable, fade = self.settings.stable, self.settings.fade
        doublings, since = divmod(images, stable + fade)
        return max(
            0, math.log2(self.side // (self.settings.start or self.side)) - doublings - max(0, since - stable) / fade
        )

    def lod(self, step: Step[float]) -> float:
        """Spans are whole rounds of refreshes, so the batch has not changed since the last."""
        return self.lod_after(int(step.samples - step.index % _REFRESH * step.batch_size))

    def spans(self) -> list[Span]:
        if not self.settings.start:
            return [Span(self.side, False, self.batch_size, 1, None)]
        spans, images = [], 0
        while True:
            low, high = levels = self._levels(images)
            side = self.side >> low
            batch_size, steps = self.batch_size * _at(self.settings.batch_factors, side), 0
            while high and self._levels(images) == levels:
                images, steps = images + _REFRESH * batch_size, steps + _REFRESH
            spans.append(Span(side, low != high, batch_size, _at(self.settings.rate_factors, side), steps or None))
            if not high:
                return spans

    def note(self) -> str:
        full = self.lod_after(0) * (self.settings.stable + self.settings.fade)
        return (
            f"The side grows from {self.settings.start} to {self.side} in {full:,.0f} images. d/side tells where it is."
        )

    def _levels(self, images: int) -> tuple[int, int]:
        return math.floor(lod := self.lod_after(images)), math.ceil(lod)


def _at(factors: Sequence[Factor], side: int) -> Factor:
    return factors[min(side.bit_length() - 4, len(factors) - 1)]
