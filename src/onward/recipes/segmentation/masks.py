"""Reading an image with its mask, and checking every pair once."""

import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from onward import OnwardError
from onward.readers import images
from onward.readers.cache import cached
from onward.readers.tree import Tree
from onward.recipes.segmentation.classes import Colour
from onward.recipes.segmentation.pairs import Pair

_LAYOUT = 1  # raise it when what is checked changes


def stored_values(mask: Image.Image, colours: Mapping[Colour, int], place: str) -> NDArray[Any]:
    """A mask's grey values or palette indices, or the ids of its colours."""
    if mask.format == "JPEG":
        raise OnwardError(f"{place} is a JPEG, whose compression changes the labels. Export the masks as PNG.")
    if mask.mode == "P" and colours:  # a tool that shrinks RGB files numbers the colours as it likes
        palette, used = np.reshape(mask.getpalette() or (), (-1, 3)).tolist(), [i for _, i in mask.getcolors() or ()]
        mask = mask.convert("RGB") if all(i < len(palette) and tuple(palette[i]) in colours for i in used) else mask  # type: ignore[operator, call-overload]
    if mask.mode in ("1", "LA"):
        mask = mask.convert("L")
    values = np.asarray(mask if len(mask.getbands()) == 1 else mask.convert("RGB"))
    if values.ndim == 3:
        return _by_colour(values, colours, place)
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise OnwardError(f"{place} holds fractions. Save each pixel's class as a whole number.")
    if values.dtype != np.uint8 and not 0 <= values.min() <= values.max() < 2**16:
        raise OnwardError(f"{place} holds values from {values.min()} to {values.max()}. Use 0 to 65535.")
    return values if values.dtype == np.uint8 else values.astype(np.uint16)


def _by_colour(pixels: NDArray[np.uint8], colours: Mapping[Colour, int], place: str) -> NDArray[Any]:
    weights = np.array([65536, 256, 1], np.int32)
    codes, known = pixels @ weights, np.reshape(sorted(colours), (-1, 3)) @ weights
    if not (strange := ~np.isin(codes, known)).any():
        return np.array([colours[colour] for colour in sorted(colours)], np.uint16)[np.searchsorted(known, codes)]
    if (pixels == pixels[..., :1]).all():
        return pixels[..., 0]
    strange &= (pixels != pixels[..., :1]).any(2) | bool(colours)
    remedy = "Add it to the class table, or repaint it" if colours else "Give data.table=FILE, with name,r,g,b columns"
    raise OnwardError(f"{place} has the colour {tuple(pixels[strange][0].tolist())}, which is no class's. {remedy}.")


def read_pair(tree: Tree, pair: Pair, colours: Mapping[Colour, int]) -> tuple[Image.Image, NDArray[Any]]:
    if pair.mask is None:
        raise OnwardError(f"{tree.place(pair.image)} has no mask. Add one of the same name, or remove the image.")
    image, mask = (images.decode(tree.read(name), tree.place(name)) for name in (pair.image, pair.mask))
    if image.size != mask.size:
        turned = " Photos are turned upright as their EXIF tag says." * (image.size == mask.size[::-1])
        raise OnwardError(
            f"{tree.place(pair.image)} is {image.width}×{image.height}, but its mask {tree.place(pair.mask)} is "
            f"{mask.width}×{mask.height}.{turned} Make the mask match."
        )
    return images.with_channels(image), stored_values(mask, colours, tree.place(pair.mask))


class Checked(NamedTuple):
    pair: Pair
    problem: str | None
    size: tuple[int, int]  # height and width
    pixels: dict[int, int]  # how many hold each value
    digest: str


def check(tree: Tree, pairs: Sequence[Pair], colours: Mapping[Colour, int]) -> list[Checked]:
    """Every file is decoded once, so that a bad one stops a run at its start and not hours into it."""

    def look(pair: Pair) -> list[Any]:
        try:
            image, values = read_pair(tree, pair, colours)
        except OnwardError as error:
            return [str(error), (0, 0), [], ""]
        counts = sum(np.bincount(row, minlength=int(values.max()) + 1) for row in np.array_split(values.ravel(), 16))
        digest = hashlib.sha256(tree.read(pair.image) + values.astype("<u2").tobytes()).hexdigest()[:16]
        return [None, image.size[::-1], [(int(v), int(counts[v])) for v in np.flatnonzero(counts)], digest]  # type: ignore[index]

    def look_at_all(folder: Path) -> None:
        print(f"Checking {len(pairs):,} images and masks in {tree.path}, once.", file=sys.stderr)
        pool = ThreadPoolExecutor(8)  # decoding releases the interpreter's lock
        try:
            (folder / "pairs.json").write_text(json.dumps(list(pool.map(look, pairs))), encoding="utf-8")
        finally:
            pool.shutdown(cancel_futures=True)

    stamp = tree.stamp([name for pair in pairs for name in pair if name])
    found = json.loads((cached("masks", (_LAYOUT, stamp, pairs, colours), look_at_all) / "pairs.json").read_bytes())
    return [
        Checked(pair, problem, tuple(size), dict(pixels), digest)
        for pair, (problem, size, pixels, digest) in zip(pairs, found, strict=True)
    ]
