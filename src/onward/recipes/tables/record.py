"""A labelled table, whichever format it came in."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from onward.recipes.tables.table import Box, Table, Text, Unusable

_SPLITS = dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_SPLITS |= {"train": "train", "training": "train", "test": "test", "testing": "test"}
_LEAST_SPANNED = 0.62  # by the boxes, of the ink


class Truth(NamedTuple):
    table: Table
    texts: Sequence[Text]  # which come with the image
    html: str | None = None  # where the data set has its own


class Entry(NamedTuple):
    """A table that a reader has found. `read` may need the image, to place the texts on it."""

    image: str
    split: str
    read: Callable[[Image.Image], Truth]
    complicated: bool = False  # on SciTSR's list of those


#: Each table's entry, as a call, since most are passed over where the work is shared.
Entries = Iterator[Callable[[], Entry]]


def split_of(words: str) -> str | None:
    """train, val or test, from a path or a record's word for it."""
    return next((_SPLITS[word] for word in reversed(re.split("[^a-z]+", words.lower())) if word in _SPLITS), None)


def as_box(x0: Any, y0: Any, x1: Any, y1: Any) -> Box:
    """Raises ValueError or TypeError unless these are four numbers that an image could have."""
    (left, right), (top, bottom) = sorted(map(float, (x0, x1))), sorted(map(float, (y0, y1)))
    if not (np.abs([left, top, right, bottom]) < 1e6).all():
        raise ValueError("not a place in an image")
    return left, top, right, bottom


def require_on_image(texts: Sequence[Text], image: Image.Image) -> None:
    """Boxes in other units than the image's pixels would put the wrong text into every cell."""
    boxes, size = np.array([text.box for text in texts]).reshape(-1, 2, 2), f"{image.width} × {image.height}"
    if (outside := ((boxes[:, 1] < 0) | (boxes[:, 0] >= image.size)).any(1)).any():
        left, top = boxes[outside][0, 0]
        raise Unusable(f"the text box at ({left:g}, {top:g}) lies outside the {size} image")
    if len(boxes) and boxes.max() <= 1:
        raise Unusable("the text boxes seem to be fractions of the image")
    if len(boxes) >= 4 and (ink := image.convert("L").point(lambda grey: 255 * (grey < 128)).getbbox()):
        spanned = np.ptp(boxes, (0, 1))
        if (spanned < _LEAST_SPANNED * np.subtract(ink[2:], ink[:2])).all():
            raise Unusable(f"the text boxes span only {spanned[0]:.0f} × {spanned[1]:.0f} of the {size} image")
