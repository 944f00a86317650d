"""The classes of a set of images: from dataset.json, from folders, or as they are listed."""

import json
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from onward.errors import OnwardError
from onward.readers import rows
from onward.readers.tree import Tree

LABEL_FILE = "dataset.json"
MAX_CLASSES = 100_000

_NUMBER = re.compile(r"-?\d+([.,]\d+)?([eE][+-]?\d+)?|nan|NaN")
IGNORE = "or set data.classes=0 to train without classes"


class Labels(NamedTuple):
    numbers: list[int]  # of each image's class
    names: list[str]


def numbered(values: Sequence[Any], place: Callable[[int], str]) -> Labels:
    """Whole numbers stand for themselves. Names are numbered in their alphabetical order."""
    for index, value in enumerate(values):
        if not isinstance(value, int | float | str) or value == "":
            raise OnwardError(f"{place(index)}: the class is missing, or is no number or name. Give one, {IGNORE}.")
    texts = [unicodedata.normalize("NFC", str(value).strip()) for value in values]
    numbers = {text: rows.whole_number(text) for text in set(texts)}
    if not any(_NUMBER.fullmatch(text) for text in numbers):
        return _by_name(texts)
    if not all(_NUMBER.fullmatch(text) for text in numbers):  # the rarer kind is the mistake
        mostly = 2 * sum(bool(_NUMBER.fullmatch(text)) for text in texts) >= len(texts)
        numbers = {text: 0 if bool(_NUMBER.fullmatch(text)) == mostly else None for text in numbers}
    for index, text in enumerate(texts):
        if (number := numbers[text]) is None or not 0 <= number < MAX_CLASSES:
            raise OnwardError(
                f"{place(index)}: the class is {text[:40]!r}. Give all images names, or all whole numbers from 0 to "
                f"{MAX_CLASSES - 1:,}, {IGNORE}."
            )
    whole = [numbers[text] or 0 for text in texts]
    return Labels(whole, [str(number) for number in range(max(whole) + 1)])


def _by_name(texts: Sequence[str]) -> Labels:
    spellings = {text.casefold(): text for text in sorted(set(texts))}
    order = sorted(spellings, key=lambda name: (not name.isdecimal(), name.zfill(20) if name.isdecimal() else name))
    places = {name: place for place, name in enumerate(order)}
    return Labels([places[text.casefold()] for text in texts], [spellings[name] for name in order])


def below_common_folder(names: Sequence[str]) -> list[list[str]]:
    """The parts of each name, after any folders that wrap them all."""
    start = os.path.commonprefix([min(names), max(names)]).rfind("/") + 1  # noqa: RUF071
    return [name[start:].split("/") for name in names]


def of_files(tree: Tree, names: Sequence[str]) -> Labels | None:
    homes = {name[: -len(LABEL_FILE)]: name for name in tree.names if posixpath.basename(name).lower() == LABEL_FILE}
    if above := [home for home in homes if names[0].startswith(home) and names[-1].startswith(home)]:
        return _from_label_file(tree, homes[home := max(above, key=len)], [name[len(home) :] for name in names])
    parent = Tree((folder := tree.path.resolve()).parent)
    if not tree.packed and parent.size(LABEL_FILE) and f'"{folder.name}/'.encode() in parent.read(LABEL_FILE):
        raise OnwardError(
            f"The classes of {tree.path} are in {parent.place(LABEL_FILE)}. Give data.path={parent.path} "
            f"data.folder={folder.name}, {IGNORE}."
        )
    parts = below_common_folder(names)
    if not (in_folders := sum(len(own) > 1 for own in parts)):
        return None
    if in_folders < len(names):
        loose = next(name for name, own in zip(names, parts, strict=True) if len(own) == 1)
        raise OnwardError(f"{tree.place(loose)} lies beside the class folders. Move it into one, {IGNORE}.")
    return _by_name([own[0] for own in parts])


def _from_label_file(tree: Tree, file: str, names: Sequence[str]) -> Labels | None:
    place = tree.place(file)
    try:
        listed = json.loads(tree.read(file))["labels"]
        pairs = [
            (_spelt(name), label) for name, label in (listed.items() if isinstance(listed, dict) else listed or ())
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise OnwardError(
            f'{place} should be JSON, as in {{"labels": [["a.png", 0], ["b.png", 1]]}} or {{"labels": null}}.'
        ) from None
    if not (given := dict(pairs)):
        return None
    present = {_spelt(name[len(file) - len(LABEL_FILE) :]) for name in tree.names}
    for name, label in pairs:
        if name not in present or (label != given[name] and label == label):
            problem = "twice, with different classes" if name in present else "but there is no such file"
            raise OnwardError(f"{place} lists {name}, {problem}. Correct the list, {IGNORE}.")
    labels = numbered([given.get(_spelt(name)) for name in names], lambda index: f"{place}, {names[index]}")
    # Where the classes are numbers and each has a folder of its own, the folders name them.
    named = {(number, own[0]) for number, own in zip(labels.numbers, below_common_folder(names), strict=True)}
    matched = len(named) == len(dict(named)) == len({folder for _, folder in named}) == len(labels.names) < len(names)
    return labels._replace(names=[name for _, name in sorted(named)]) if matched and labels.names[0] == "0" else labels


def _spelt(name: str) -> str:
    """As Windows and macOS may each write a path."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/")))
