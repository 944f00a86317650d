"""The part of a generative recipe that knows its images and their classes."""

from functools import cached_property
from typing import Any

from pydantic import Field, PositiveFloat

from onward import Recipe, Section
from onward.generative.data import ImageData, ImageSet

_PIXELS_AT_A_TIME = {"cpu": 2**17, "cuda": 2**22, "mps": 2**20}


class Ema(Section):
    half_life: PositiveFloat = Field(default=50_000, description="Samples after which a step's weights count half.")
    rampup: PositiveFloat | None = Field(default=0.05, description="The half-life's limit, as a share of samples seen.")


class ImageRecipe(Recipe):
    data: ImageData = ImageData()

    @cached_property
    def images(self) -> ImageSet:
        return self.data.open()

    def find_facts(self) -> dict[str, Any]:
        return {"classes": self.images.classes}

    @property
    def classes(self) -> list[str]:
        """Their names. A run that stored none has numbers."""
        return self.found_facts.get("classes") or [
            str(n) for n in range(0 if self.data.classes == "auto" else self.data.classes)
        ]

    @property
    def at_a_time(self) -> int:
        """How many images `onward sample` draws in one pass."""
        return self.micro_batch or min(256, max(1, _PIXELS_AT_A_TIME[self.own_device().type] // self.data.side**2))
