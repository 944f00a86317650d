"""Reading an image with its mask, and checking every pair once."""

import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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

_LAYOUT = 2  # raise it when what is checked changes
_PAIRS_AT_ONCE = 2000  # the most that a changed file or a kill costs again


class Reading(NamedTuple):
    """How the masks of a data set are read."""

    colours: Mapping[Colour, int]
    threshold: int | None


class Values(NamedTuple):
    """What a mask holds. Whether it holds colours is a question about the whole set, so each mask only testifies."""

    values: NDArray[Any]
    needed_colours: bool = False  # read as greys or indices, it would have said something else
    no_colours: str | None = None  # why it could not be read as colours, though it has them and there is a table
    palette: Sequence[int] = ()  # if the values are its indices


def stored_values(mask: Image.Image, reading: Reading, place: str) -> Values:
    """A mask's grey values or palette indices, or the ids of its colours."""
    colours, threshold = reading
    if threshold:
        return Values((np.asarray(images.with_channels(mask, 1)) >= threshold).astype(np.uint8) * np.uint8(255))
    if mask.format == "JPEG":
        raise OnwardError(
            f"{place} is a JPEG, whose compression changes the labels. Export the masks as PNG, or for black and white "
            "ones set data.threshold=128."
        )
    mask = mask.getchannel(0) if mask.mode == "LA" else mask
    if len(mask.getbands()) > 1:
        pixels = np.asarray(mask.convert("RGB"))
        return _by_colour(pixels, pixels[..., 0] if (pixels == pixels[..., :1]).all() else None, colours, place)
    values = np.asarray(mask)
    if mask.mode == "P" and colours:  # a tool that shrinks RGB files numbers the colours as it likes
        return _by_colour(np.asarray(mask.convert("RGB")), values, colours, place)
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise OnwardError(f"{place} holds fractions. Save each pixel's class as a whole number.")
    if values.dtype != np.uint8 and not 0 <= values.min() <= values.max() < 2**16:
        raise OnwardError(f"{place} holds values from {values.min()} to {values.max()}. Use 0 to 65535.")
    return Values(values if values.dtype == np.uint8 else values.astype(np.uint16), palette=mask.getpalette() or ())


def _by_colour(
    pixels: NDArray[np.uint8], plain: NDArray[Any] | None, colours: Mapping[Colour, int], place: str
) -> Values:
    weights = np.array([65536, 256, 1], np.int32)
    codes, known = pixels @ weights, np.reshape(sorted(colours), (-1, 3)) @ weights
    if not (strange := ~np.isin(codes, known)).any():
        values = np.array([colours[colour] for colour in sorted(colours)], np.uint16)[np.searchsorted(known, codes)]
        return Values(values, needed_colours=plain is None or not np.array_equal(values, plain))
    strange &= (pixels != pixels[..., :1]).any(2) | bool(colours) | (plain is not None)
    remedy = "Add it to the class table, or repaint it" if colours else "Give data.table=FILE, with name,r,g,b columns"
    problem = f"{place} has the colour {tuple(pixels[strange][0].tolist())}, which is no class's. {remedy}."
    if plain is None:
        raise OnwardError(problem)
    return Values(plain, no_colours=problem if colours else None)


def read_pair(tree: Tree, pair: Pair, reading: Reading) -> tuple[Image.Image, Values]:
    if pair.mask is None:
        raise OnwardError(f"{tree.place(pair.image)} has no mask. Add one of the same name, or remove the image.")
    image, mask = (images.decode(tree.read(name), tree.place(name)) for name in (pair.image, pair.mask))
    if image.size != mask.size:
        turned = " Photos are turned upright as their EXIF tag says." * (image.size == mask.size[::-1])
        raise OnwardError(
            f"{tree.place(pair.image)} is {image.width}×{image.height}, but its mask {tree.place(pair.mask)} is "
            f"{mask.width}×{mask.height}.{turned} Make the mask match."
        )
    return images.with_channels(image), stored_values(mask, reading, tree.place(pair.mask))


class Checked(NamedTuple):
    pair: Pair
    problem: str | None
    size: tuple[int, int]  # height and width
    pixels: dict[int, int]  # how many hold each value
    digest: str


def check(tree: Tree, pairs: Sequence[Pair], reading: Reading) -> list[Checked]:
    """Every file is decoded once, so that a bad one stops a run at its start and not hours into it."""

    def look(pair: Pair) -> dict[str, Any]:
        try:
            image, (values, needed_colours, no_colours, palette) = read_pair(tree, pair, reading)
        except OnwardError as error:
            return {"problem": str(error)}
        counts = counted(values, int(values.max()) + 1)
        return {
            "size": image.size[::-1],
            "pixels": [(int(value), int(counts[value])) for value in np.flatnonzero(counts)],
            "digest": hashlib.sha256(tree.read(pair.image) + values.astype("<u2").tobytes()).hexdigest()[:16],
            "needed_colours": needed_colours,
            "no_colours": no_colours,
            "palette": [(i, palette[3 * i : 3 * i + 3]) for i in np.flatnonzero(counts).tolist()] if palette else [],
        }

    def look_at(start: int, part: Sequence[Pair], folder: Path) -> None:
        print(f"Checking pairs {start + 1:,} to {start + len(part):,} in {tree.path}, once.", file=sys.stderr)
        pool = ThreadPoolExecutor(8)  # decoding releases the interpreter's lock
        try:
            (folder / "pairs.json").write_text(json.dumps(list(pool.map(look, part))), encoding="utf-8")
        finally:
            pool.shutdown(cancel_futures=True)

    found = []
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        part = pairs[start : start + _PAIRS_AT_ONCE]
        stamp = tree.stamp([name for pair in part for name in pair if name])
        folder = cached("masks", (_LAYOUT, str(tree.path), stamp, part, reading), partial(look_at, start, part))
        # A failure may have passed, as that of a permission does, though the file is the same.
        entries = zip(part, json.loads((folder / "pairs.json").read_bytes()), strict=True)
        found += [look(pair) if "problem" in entry else entry for pair, entry in entries]
    _require_one_palette(tree, pairs, found)
    coloured = any(entry.get("needed_colours") for entry in found)
    return [
        Checked(pair, problem, (0, 0), {}, "")
        if (problem := entry.get("problem") or (coloured and entry["no_colours"]))
        else Checked(pair, None, tuple(entry["size"]), dict(entry["pixels"]), entry["digest"])
        for pair, entry in zip(pairs, found, strict=True)
    ]


def _require_one_palette(tree: Tree, pairs: Sequence[Pair], found: Sequence[dict[str, Any]]) -> None:
    """Indices mean nothing if each file numbered its colours in its own way."""
    first: dict[int, tuple[list[int], Pair]] = {}
    for pair, entry in zip(pairs, found, strict=True):
        for index, colour in entry.get("palette", ()):
            if colour != (earlier := first.setdefault(index, (colour, pair)))[0]:
                raise OnwardError(
                    f"{tree.place(pair.mask or '')} has the colour {tuple(colour)} at index {index}, but "
                    f"{earlier[1].mask} has {tuple(earlier[0])}. Give all masks one palette, or give data.table=FILE, "
                    "with name,r,g,b columns."
                )


def counted(values: NDArray[Any], length: int) -> NDArray[np.int64]:
    """How often each value occurs. NumPy widens what it counts to 64 bits, so it gets a part at a time."""
    parts = np.array_split(values.ravel(), values.size // 2**20 + 1)
    return np.sum([np.bincount(part, minlength=length) for part in parts], 0)
