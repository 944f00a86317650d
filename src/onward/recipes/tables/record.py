"""A labelled table, whichever format it came in."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from onward.recipes.tables.table import Box, Table, Text

_SPLITS = {"val": "val", "valid": "val", "validation": "val", "dev": "val", "test": "test", "testing": "test"}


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


def split_of(words: str) -> str:
    """train, val or test, from a path or a record's word for it."""
    return next((_SPLITS[word] for word in reversed(re.split("[^a-z]+", words.lower())) if word in _SPLITS), "train")


def as_box(x0: Any, y0: Any, x1: Any, y1: Any) -> Box:
    """Raises ValueError or TypeError unless these are four numbers that an image could have."""
    (left, right), (top, bottom) = sorted(map(float, (x0, x1))), sorted(map(float, (y0, y1)))
    if not (np.abs([left, top, right, bottom]) < 1e6).all():
        raise ValueError("not a place in an image")
    return left, top, right, bottom
