"""From labels as people write them to classes."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from onward import OnwardError
from onward.readers.rows import whole_number
from onward.recipes.uda.config import Data
from onward.recipes.uda.corpus import Corpus
from onward.recipes.uda.tokens import Array

_MAY_MEAN_NONE = r"n/?a|nan|null|[?.-]|unlabell?ed|#n/a|#[a-z/0]+[!?]"  # the last two are a spreadsheet's errors


def _plain(label: str) -> str:
    label = " ".join(unicodedata.normalize("NFKC", label).split())
    number = None if label.isdecimal() else whole_number(label)  # a code such as 007 keeps its zeros
    return label if number is None else str(number)


def _key(label: str) -> str:
    return _plain(label).casefold().removesuffix(".") or label


def find_classes(corpus: Corpus, data: Data, origin: object) -> list[str]:
    if len({_plain(name) for name in data.classes}) < len(data.classes):
        raise OnwardError("data.classes names a class twice. List each once.")
    classes = list(data.classes) or _in_data(corpus, data)
    if not corpus.labels or len(classes) < 2:
        found = f"only the class {classes[0]!r}" if corpus.labels and classes else "no labels"
        raise OnwardError(
            f"{origin} has {found}. Training needs examples of two classes. If the labels are in a column with "
            "another name, give it as data.label=NAME. A file of unlabelled texts is given as data.unlabelled."
        )
    return classes


def _in_data(corpus: Corpus, data: Data) -> list[str]:
    spellings: dict[str, str] = {}
    counts = np.bincount(corpus.label + 1, minlength=len(corpus.labels) + 1)[1:]
    for _, label in sorted(zip(-counts, corpus.labels, strict=True)):
        spellings.setdefault(_key(label), label)
    for marker in data.markers:
        spellings.pop(_key(marker), None)
    unclear = [
        label
        for key, label in spellings.items()
        if re.fullmatch(_MAY_MEAN_NONE, key) or (key == "-1" and "0" in spellings)
    ]
    if unclear:
        raise OnwardError(
            f"{corpus.labels[unclear[0]]}: the label {unclear[0]!r} may be a class, or mean that there is none. If "
            f"there is none, add 'data.no_label={','.join([*data.no_label, *unclear])}'; if not, list data.classes."
        )
    numbered = all(re.fullmatch(r"-?\d{1,18}", key) for key in spellings)
    return [_plain(spellings[key]) for key in sorted(spellings, key=int if numbered else str)]


def class_numbers(corpus: Corpus, classes: Sequence[str], data: Data) -> Array:
    """Each row's class, or −1. If the user listed classes that are no numbers, a number is a place in that list."""
    numbers = {} if any(name.isdecimal() for name in classes) else {str(i): i for i in range(len(data.classes))}
    numbers |= {_key(marker): -1 for marker in data.markers} | {_key(name): i for i, name in enumerate(classes)}
    exact = {name: i for i, name in enumerate(classes)}
    for label, place in corpus.labels.items():
        if _key(label) not in numbers:
            raise OnwardError(
                f"{place}: the label {label[:80]!r} is none of the classes {', '.join(classes[:20])}"
                f"{', …' * (len(classes) > 20)}. Correct it, or add it to data.classes."
            )
    return np.array([*(exact.get(label, numbers[_key(label)]) for label in corpus.labels), -1], np.int32)[corpus.label]
