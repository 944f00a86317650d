"""The part of a generative recipe that knows its images and their classes."""

from functools import cached_property
from typing import Any

from pydantic import Field, PositiveFloat

from onward import Recipe, Section
from onward.generative import pixels
from onward.generative.data import ImageData, ImageSet


class Ema(Section):
    half_life: PositiveFloat = Field(default=50_000, description="Samples after which a step's weights count half.")
    rampup: PositiveFloat | None = Field(default=0.05, description="The half-life's limit, as a share of samples seen.")


class ImageRecipe(Recipe):
    data: ImageData = ImageData()

    @cached_property
    def images(self) -> ImageSet:
        images = self.open_images()
        if self.is_trained and self.classes and images.classes:
            images.labels = images.renumbered(self.classes, "To score against other images, give them as eval.path.")
        return images

    def open_images(self) -> ImageSet:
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
        return self.micro_batch or pixels.at_a_time(self.own_device(), self.data.side)
