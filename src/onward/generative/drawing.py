"""Which pictures `onward sample` draws, and what it calls them."""

import difflib
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from pydantic import Field, PositiveInt, field_validator
from torch import Tensor
from torch.utils.data import TensorDataset

from onward import Eval, Listed, OnwardError, Picture, Section, Stream
from onward.generative.scoring import Draw

MAX_PICTURES = 10**7

_ROW = 16
_MOST_IN_GRID, _GRID_PIXELS = 400, 2**22


class Drawing(Section):
    count: PositiveInt = Field(default=100, le=MAX_PICTURES, description="How many pictures `onward sample` writes.")
    seed: int = Field(default=0, ge=0, lt=2**62, description="The first picture's seed. The others count up from it.")
    seeds: Listed[int | str] = Field(default=(), description="Seeds in place of those, as in 3,7,20-29.")
    classes: Listed[int | str] = Field(default=(), description="Numbers or names of the classes. Left out, all.")

    @field_validator("seeds")
    @classmethod
    def _spelt_out(cls, given: Sequence[int | str]) -> tuple[int, ...]:
        seeds: list[int] = []
        for item in given:
            first, dash, last = (part.strip() for part in str(item).partition("-"))
            last = last if dash else first
            if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last) < 2**62):
                raise ValueError(f"{item!r} is neither a seed nor a rising range such as 20-29")
            if len(seeds) + int(last) - int(first) >= 10_000:
                raise ValueError("these are over 10,000 seeds. Use sample.seed and sample.count")
            seeds += range(int(first), int(last) + 1)
        return tuple(dict.fromkeys(seeds))

    def class_numbers(self, names: Sequence[str]) -> list[int]:
        """`names` are the model's classes. A model without any has just the number 0."""
        if self.classes and not names:
            raise OnwardError("sample.classes: this model has no classes. Leave it out.")
        known = {} if all(map(str.isdecimal, names)) else {str(number): number for number in range(len(names))}
        known |= {name.casefold(): number for number, name in enumerate(names)}
        for wanted in (wanted for wanted in self.classes if str(wanted).casefold() not in known):
            close = difflib.get_close_matches(str(wanted), [name for name in names if not name.isdecimal()], n=1)
            listed = f"{names[0]} to {names[-1]}" if names[0].isdecimal() or len(names) > 10 else ", ".join(names)
            remedy = f"Did you mean {close[0]}?" if close else f"The classes are {listed}."
            raise OnwardError(f"sample.classes: there is no {wanted!r}. {remedy}")
        return [known[str(wanted).casefold()] for wanted in self.classes] or list(range(len(names) or 1))

    def wanted(self, names: Sequence[str], device: torch.device) -> tuple[Tensor, Tensor]:
        """Seeds and their classes. They take the classes in turn, unless both are listed: then all pairs are drawn."""
        classes = torch.tensor(self.class_numbers(names))
        seeds = torch.tensor(self.seeds) if self.seeds else self.seed + torch.arange(self.count)
        if self.seeds and self.classes:
            return seeds.repeat_interleave(len(classes)).to(device), classes.repeat(len(seeds)).to(device)
        return seeds.to(device), classes[seeds % len(classes)].to(device)

    def pictures(
        self, draw: Callable[[Tensor, Tensor], Tensor], names: Sequence[str], device: torch.device, at_a_time: int
    ) -> Iterator[tuple[str, Picture]]:
        """One for each seed, and a grid of the first."""
        first: list[Tensor] = []
        for seeds, labels in zip(*(column.split(at_a_time) for column in self.wanted(names, device)), strict=True):
            pixels = draw(seeds, labels).cpu()
            first += pixels[: _most_in_grid(pixels.shape[2]) - len(first)]
            for seed, label, image in zip(seeds.tolist(), labels.tolist(), pixels, strict=True):
                number = names[label] if names and names[label].isdecimal() else label
                yield f"seed{seed:06d}" + f"-class{number}" * bool(names), Picture(image)
        classes = len(self.class_numbers(names))
        columns = classes * max(1, round(math.sqrt(len(first)) / classes))
        yield "grid", Picture(torch.stack(first), columns if classes <= 2 * _ROW else None)


def snapshots(draw: Draw, classes: int, side: int) -> Eval:
    """A grid of the same seeds at every evaluation, with one class to a row."""
    row = min(_ROW, math.isqrt(_most_in_grid(side)))
    rows = min(classes or 8, _most_in_grid(side) // row)
    seeds = torch.arange(rows * row)
    return Eval(
        lambda state, batch: {"pixels": draw(state, *batch)},
        Stream(TensorDataset(seeds, seeds // row * classes // rows)),
        reduce=lambda drawn: {"grid": Picture(drawn["pixels"], row)},
        name="samples",
    )


def _most_in_grid(side: int) -> int:
    return max(4, min(_MOST_IN_GRID, _GRID_PIXELS // side**2))
