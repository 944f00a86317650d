"""From an image and its targets to what the network and the loss take. All sizes are (height, width)."""

import random
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from onward.recipes.segmentation.config import Images
from onward.recipes.segmentation.data import Examples

Size = tuple[int, int]
#: uint8 pixels [H, W, 3], the size of the part that is not padding, and targets at the label rate.
Sample = tuple[Tensor, Tensor, Tensor]

_GREY = (124, 116, 104)  # ImageNet's mean, for the corners that a turn uncovers


def scaled(size: Size, short_side: int, max_size: int) -> Size:
    factor = min(Fraction(short_side, min(size)), Fraction(max_size, max(size)))
    return max(1, int(factor * size[0])), max(1, int(factor * size[1]))


def rounded_up(size: Sequence[int], multiple: int) -> Size:
    return -(-size[0] // multiple) * multiple, -(-size[1] // multiple) * multiple


def at_label_rate(targets: NDArray[np.int32], canvas: Size, rate: int) -> NDArray[np.int32]:
    """The middle of each cell. Padding is unlabelled."""
    padding = [(0, whole - own) for whole, own in zip(canvas, targets.shape, strict=True)]
    return np.pad(targets, padding, constant_values=-1)[rate // 2 :: rate, rate // 2 :: rate].copy()


def for_testing(image: Image.Image, short_sides: Sequence[int], settings: Images) -> list[Tensor]:
    """The image at each scale, stretched rather than padded."""
    sizes = [rounded_up(scaled(image.size[::-1], side, settings.max_size), settings.padding) for side in short_sides]
    return [torch.from_numpy(np.array(image.resize(size[::-1], Image.Resampling.BILINEAR))) for size in sizes]


class Training(Dataset[Any]):
    """With crops, samples. With whole images, indices for `batch`, as a batch shares its short side and its canvas."""

    def __init__(self, examples: Examples, settings: Images) -> None:
        self.examples, self.settings = examples, settings
        self.content = (examples.digest,)  # a run knows a data set by its arrays and tuples

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Sample | int:
        return self._crop(index, self.settings.crop) if self.settings.crop else index

    def is_upright(self) -> list[bool]:
        return [entry.size[0] > entry.size[1] for entry in self.examples.checked]

    def batch(self, indices: Sequence[int]) -> Sample:
        if self.settings.crop:
            return default_collate([self._crop(index, self.settings.crop) for index in indices])
        side = random.choice(self.settings.sizes)
        sizes = [scaled(self.examples.checked[index].size, side, self.settings.max_size) for index in indices]
        canvas = rounded_up(np.max(sizes, 0).tolist(), self.settings.padding)
        return default_collate(
            [self._cut(i, size, (0, 0), size, canvas) for i, size in zip(indices, sizes, strict=True)]
        )

    def _crop(self, index: int, side: int) -> Sample:
        size = scaled(self.examples.checked[index].size, random.choice(self.settings.sizes), self.settings.max_size)
        extent = min(side, size[0]), min(side, size[1])
        corner = random.randint(0, size[0] - extent[0]), random.randint(0, size[1] - extent[1])
        return self._cut(index, size, corner, extent, rounded_up((side, side), self.settings.padding))

    def _cut(self, index: int, size: Size, corner: Size, extent: Size, canvas: Size) -> Sample:
        """That part of the image as it would be at `size`. The rest is never resized."""
        image, targets = self.examples.read(index)
        mask = Image.fromarray(targets)
        if angle := random.uniform(-self.settings.rotate, self.settings.rotate):
            image = image.rotate(angle, Image.Resampling.BILINEAR, fillcolor=_GREY)
            mask = mask.rotate(angle, Image.Resampling.NEAREST, fillcolor=-1)
        (top, left), (bottom, right) = (
            (row * image.height / size[0], column * image.width / size[1])
            for row, column in (corner, (corner[0] + extent[0], corner[1] + extent[1]))
        )
        part = np.asarray(image.resize(extent[::-1], Image.Resampling.BILINEAR, (left, top, right, bottom)))
        targets = np.asarray(mask.resize(extent[::-1], Image.Resampling.NEAREST, (left, top, right, bottom)))
        if self.settings.flip and random.random() < 0.5:
            part, targets = part[:, ::-1], targets[:, ::-1]
        pixels = np.zeros((*canvas, 3), np.uint8)
        pixels[: extent[0], : extent[1]] = part
        targets = at_label_rate(targets, canvas, self.settings.label_rate)
        return torch.from_numpy(pixels), torch.tensor(extent), torch.from_numpy(targets)


class Scored(Dataset[Any]):
    """An image at each scale, and its targets at their own size."""

    def __init__(self, examples: Examples, short_sides: Sequence[int], settings: Images) -> None:
        self.examples, self.short_sides, self.settings = examples, tuple(short_sides), settings
        self.content = (examples.digest,)

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[list[Tensor], Tensor]:
        image, targets = self.examples.read(index)
        return for_testing(image, self.short_sides, self.settings), torch.from_numpy(targets)
