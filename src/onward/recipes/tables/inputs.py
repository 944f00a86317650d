"""From an image and its labels to what the network takes. All sizes are (height, width)."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from onward import Buckets
from onward.recipes.tables import labels
from onward.recipes.tables.config import Images
from onward.recipes.tables.data import Part
from onward.recipes.tables.store import Record
from onward.recipes.tables.table import Lines, Table, Text

MAX_SIDE = 8192


class Page:
    """What goes with an image's pixels. It is no container, so a batch has a list of them, which stays on the host."""

    record: Record  # if it is scored
    table: Table  # with its edges, if it is trained on
    edges: Sequence[labels.Edges]

    def __init__(self, size: Sequence[int], factors: Sequence[float], texts: Sequence[Text]) -> None:
        self.size, self.factors = size, factors  # of the network's input; its pixels for each of the image's own
        self.texts = texts

    def in_image(self, rows: Lines, columns: Lines) -> tuple[Lines, Lines]:
        """Lines in the image's own pixels, as its texts are."""
        return (rows / self.factors[0]).round().astype(int), (columns / self.factors[1]).round().astype(int)


class Sizing:
    def __init__(self, settings: Images, multiple: int) -> None:
        self.settings, self.multiple = settings, multiple

    def scaled(self, sizes: Any) -> NDArray[np.int64]:
        """Sizes [..., 2] at which a table fits the budget in any bucket."""
        sizes, slack = np.asarray(sizes, np.float64), np.array(self.settings.steps) + self.multiple
        # The factor f at which (f × height + slack) × (f × width + slack) is the budget
        a, b, c = sizes.prod(-1), sizes @ slack[::-1], slack.prod() - self.settings.pixels
        fitting = np.minimum((np.sqrt(b * b - 4 * a * c) - b) / (2 * a), MAX_SIDE / sizes.max(-1))
        return (sizes * np.minimum(fitting, self.settings.scale)[..., None]).clip(1).astype(np.int64)

    def rounded(self, sizes: Any) -> NDArray[np.int64]:
        return -(-np.asarray(sizes) // self.multiple) * self.multiple

    def input_for(
        self, image: Image.Image, texts: Sequence[Text], size: Any = None, canvas: Any = None
    ) -> tuple[Tensor, Page]:
        """uint8 [H, W, 3]: the image at that size, in the corner of a canvas of its own background colour."""
        height, width = (self.scaled(image.size[::-1]) if size is None else size).tolist()
        page = Page(self.rounded((height, width)).tolist(), (height / image.height, width / image.width), texts)
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        sample = np.asarray(image.resize((16, 16), Image.Resampling.NEAREST))
        background = tuple(np.sort(sample.reshape(-1, 3), 0)[128].tolist())
        padded = Image.new("RGB", tuple(page.size if canvas is None else canvas.tolist())[::-1], background)  # type: ignore[arg-type]
        padded.paste(image)
        return torch.from_numpy(np.array(padded)), page


class _Tables(Dataset[Any]):
    def __init__(self, part: Part, sizing: Sizing) -> None:
        self.part, self.sizing, self.content = part, sizing, (part.digest,)  # a run knows a data set by its tuples

    def __len__(self) -> int:
        return len(self.part)

    def record(self, index: int) -> Record:
        return self.part.store.record(self.part.numbers[index])


class Training(_Tables):
    """Each table is padded to the shape of its bucket."""

    def __init__(self, part: Part, sizing: Sizing, narrowest: int) -> None:
        super().__init__(part, sizing)
        settings, grids, self.narrowest = sizing.settings, part.index["grid"], narrowest
        self.least = 2 * grids + 1  # pixels that the bands and separators need
        self.sizes = np.maximum(sizing.scaled(part.index["size"]), self.least)
        positions = grids.prod(1)
        kinds = (positions - positions.min()) // settings.bucket_positions if settings.bucket_positions else None
        self.buckets = Buckets(sizing.rounded(self.sizes), settings.steps, settings.pixels, kinds=kinds)

    def __getitem__(self, index: int) -> tuple[Tensor, Page]:
        record, settings = self.record(index), self.sizing.settings
        assert record.truth and record.edges
        image = self.part.store.image(record.image)
        size = self.sizes[index] * [random.uniform(1 - settings.shrink, 1) for _ in range(2)]
        size = np.maximum(size.round().astype(int), self.least[index])
        if power := random.uniform(-settings.contrast, settings.contrast):
            image = image.point([round(255 * (value / 255) ** math.exp(power)) for value in range(256)] * 3)
        pixels, page = self.sizing.input_for(image, record.truth.texts, size, self.buckets.shapes[index])
        axes = zip(record.edges, page.factors, page.size, strict=True)
        page.table = labels.as_seen(record.truth.table)
        page.edges = [labels.rescaled(*axis, self.narrowest) for axis in axes]
        return pixels, page


class Scored(_Tables):
    def __getitem__(self, index: int) -> tuple[Tensor, Page]:
        record = self.record(index)
        image = self.part.store.image_of(record)
        pixels, page = self.sizing.input_for(image, record.truth.texts if record.truth else [])
        page.record = record
        return pixels, page
