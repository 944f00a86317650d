"""Classes as colours over their image, with a legend."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from onward.recipes.segmentation.classes import Class

_MOST_IN_LEGEND = 40


def painted(image: Image.Image, numbers: NDArray[Any], classes: Sequence[Class]) -> Image.Image:
    """`numbers` may have another size than the image. Where it is −1, the image is whitened."""
    rows, columns = (
        (np.arange(new) + 0.5) * old // new for new, old in zip(image.size[::-1], numbers.shape, strict=True)
    )
    colours = np.array([*(entry.colour for entry in classes), (255, 255, 255)], np.uint8)
    return Image.blend(image, Image.fromarray(colours[numbers[rows.astype(int)][:, columns.astype(int)]]), 0.55)


def with_legend(picture: Image.Image, pixels: NDArray[Any], classes: Sequence[Class]) -> Image.Image:
    """Below the picture, the classes that have `pixels` in it, the largest first."""
    size = max(12, picture.width // 70)
    font, width = ImageFont.load_default(size), max(picture.width, 16 * size)
    x = y = size // 2
    entries: list[tuple[int, int, str, Any]] = []
    for number in np.argsort(-pixels, kind="stable")[: min(np.count_nonzero(pixels), _MOST_IN_LEGEND)]:
        name = " ".join(classes[number].name.split())[:24]
        length = round(font.getlength(name)) + 5 * size // 2
        x, y = (size // 2, y + 3 * size // 2) if entries and x + length > width else (x, y)
        entries.append((x, picture.height + y, name, classes[number].colour))
        x += length
    page = Image.new("RGB", (width, picture.height + y + 3 * size // 2), "white")
    page.paste(picture)
    pen = ImageDraw.Draw(page)
    for x, y, name, colour in entries:
        pen.rectangle((x, y, x + size, y + size), tuple(colour or ()), "black")
        pen.text((x + 4 * size // 3, y + size // 2), name, "black", font, anchor="lm")
    return page


def sheet(rows: Sequence[Sequence[NDArray[Any]]], classes: Sequence[Class], side: int = 320) -> Image.Image:
    """For each (pixels, targets, prediction), a row of the image, the truth and the prediction."""
    strips, pixels = [], np.zeros(len(classes) + 1, np.int64)
    for values, *both in rows:
        factor = side / max(both[0].shape)
        image = Image.fromarray(values).resize([max(1, round(length * factor)) for length in both[0].shape[::-1]])
        strip = np.full((image.height + 2, 3 * (side + 2), 3), 255, np.uint8)
        for column, panel in enumerate([image, *(painted(image, numbers, classes) for numbers in both)]):
            strip[: image.height, column * (side + 2) :][:, : image.width] = np.asarray(panel)
        strips.append(strip)
        pixels += sum(np.bincount(numbers.ravel().astype(np.int32) + 1, minlength=len(pixels)) for numbers in both)
    return with_legend(Image.fromarray(np.concatenate(strips)), pixels[1:], classes)
