"""From image files to index masks and overlays."""

import csv
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from onward.readers.outputs import replaced
from onward.readers.predictions import for_each_image, image_files
from onward.readers.rows import as_cell
from onward.readers.tree import Tree
from onward.recipes.segmentation import overlay
from onward.recipes.segmentation.classes import Class
from onward.recipes.segmentation.masks import counted
from onward.recipes.segmentation.pairs import MASK, OVERLAY, is_prediction, kind_of

OVERLAY_SIDE = 2048


def _photos(names: list[str]) -> list[str]:
    kinds = {name: kind_of(name)[0] for name in names if not is_prediction(name)}
    is_data_set = "image" in kinds.values()
    return [name for name, kind in kinds.items() if kind != "mask" or not is_data_set]


def write(
    segment: Callable[[Image.Image], NDArray[np.integer]], classes: Sequence[Class], inputs: Sequence[Path], out: Path
) -> Iterator[int]:
    def one(image: Image.Image, _tree: Tree, _name: str, result: str) -> None:
        numbers = segment(image)
        image.thumbnail((OVERLAY_SIDE, OVERLAY_SIDE), Image.Resampling.BILINEAR)
        pixels = counted(numbers, len(classes))
        with replaced(out / f"{result}{MASK}") as path:
            _mask(numbers, classes).save(path, "PNG", compress_level=3)
        with replaced(out / f"{result}{OVERLAY}") as path:
            picture = overlay.with_legend(overlay.painted(image, numbers, classes), pixels, classes)
            picture.save(path, "JPEG", quality=92, subsampling=0)

    files = image_files(inputs, _photos)
    with replaced(out / "legend.csv") as path, path.open("w", encoding="utf-8-sig", newline="") as file:
        lines = [[entry.value, as_cell(entry.name), *(entry.colour or ())] for entry in classes]
        csv.writer(file).writerows([["id", "name", "r", "g", "b"], *lines])
    yield from for_each_image(files, one)


def _mask(numbers: NDArray[np.integer], classes: Sequence[Class]) -> Image.Image:
    """With the values of the training masks: as palette indices, or in 16 bits where those are too few."""
    values = np.array([entry.value for entry in classes], np.uint16)
    if values.max() > 255:
        return Image.fromarray(values[numbers])
    mask, palette = Image.fromarray(values.astype(np.uint8)[numbers]), np.zeros((256, 3), np.uint8)
    palette[values] = np.array([entry.colour for entry in classes])
    mask.putpalette(palette.tobytes())
    return mask
