"""From image files to index masks and overlays."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from onward import OnwardError
from onward.readers import images
from onward.readers.archives import is_archive
from onward.readers.outputs import distinct_names, replaced
from onward.readers.rows import as_cell
from onward.readers.tree import Tree
from onward.recipes.segmentation import overlay
from onward.recipes.segmentation.classes import Class
from onward.recipes.segmentation.masks import counted
from onward.recipes.segmentation.pairs import MASK, OVERLAY, is_prediction, kind_of

OVERLAY_SIDE = 2048


def _files(inputs: Sequence[Path]) -> Iterator[tuple[Tree, str]]:
    for path in inputs:
        if not (path.is_dir() or is_archive(path)):
            yield Tree(path.parent), path.name
            continue
        tree = Tree(path)
        kinds = {name: kind_of(name)[0] for name in tree.names if images.is_image(name) and not is_prediction(name)}
        is_data_set = "image" in kinds.values()
        if not (names := [name for name, kind in kinds.items() if kind != "mask" or not is_data_set]):
            raise OnwardError(f"{path} holds no image. Their names end in one of {' '.join(images.SUFFIXES)}.")
        yield from ((tree, name) for name in names)


def write(
    segment: Callable[[Image.Image], NDArray[np.integer]], classes: Sequence[Class], inputs: Sequence[Path], out: Path
) -> Iterator[int]:
    """A file that cannot be read does not hold up the others: it is reported at the end."""
    files, problems = list(_files(inputs)), []
    stems = [name.removesuffix(Path(name).suffix) for _, name in files]
    uses = Counter(stems)
    names = distinct_names(stem if uses[stem] == 1 else name for stem, (_, name) in zip(stems, files, strict=True))
    for (tree, name), stem in zip(files, names, strict=True):
        try:
            image = images.with_channels(images.decode(tree.read(name), tree.place(name)))
        except OnwardError as error:
            problems.append(str(error))
            continue
        numbers = segment(image)
        image.thumbnail((OVERLAY_SIDE, OVERLAY_SIDE), Image.Resampling.BILINEAR)
        pixels = counted(numbers, len(classes))
        with replaced(out / f"{stem}{MASK}") as path:
            _mask(numbers, classes).save(path, "PNG", compress_level=3)
        with replaced(out / f"{stem}{OVERLAY}") as path:
            picture = overlay.with_legend(overlay.painted(image, numbers, classes), pixels, classes)
            picture.save(path, "JPEG", quality=92, subsampling=0)
        yield 1
    with replaced(out / "legend.csv") as path, path.open("w", encoding="utf-8-sig", newline="") as file:
        lines = [[entry.value, as_cell(entry.name), *(entry.colour or ())] for entry in classes]
        csv.writer(file).writerows([["id", "name", "r", "g", "b"], *lines])
    if problems:
        count = f"{len(problems):,} of {len(files):,} files could not be read. The others' predictions are in {out}."
        raise OnwardError("\n".join([*problems[:10], count]))


def _mask(numbers: NDArray[np.integer], classes: Sequence[Class]) -> Image.Image:
    """With the values of the training masks: as palette indices, or in 16 bits where those are too few."""
    values = np.array([entry.value for entry in classes], np.uint16)
    if values.max() > 255:
        return Image.fromarray(values[numbers])
    mask, palette = Image.fromarray(values.astype(np.uint8)[numbers]), np.zeros((256, 3), np.uint8)
    palette[values] = np.array([entry.colour for entry in classes])
    mask.putpalette(palette.tobytes())
    return mask
