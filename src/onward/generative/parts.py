"""Data sets that come in parts, such as train and test, of which a run must take one."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from onward.errors import OnwardError

_PART = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|eval|dev)(?![a-z])")


def within(names: Sequence[str], folder: str) -> list[str]:
    """The names inside folders of this name, at the least depth where there is one: a class may be called train."""
    part = f"/{Path(folder).as_posix().strip('/')}/".lower()
    depths = {name: name.count("/", 0, at) for name in names if (at := f"/{name}".lower().find(part)) >= 0}
    least = min(depths.values(), default=0)
    return [name for name, depth in depths.items() if depth == least]


def require_one(folders: Iterable[str], origin: str, option: str) -> None:
    """Refuses neighbours that differ only in such a word, as seg_train and seg_test do, but no train and test tube."""
    alike = defaultdict(set)
    for parts in (folder.split("/") for folder in set(folders)):
        for depth, part in enumerate(parts):
            if _PART.search(part.lower()):
                alike[*parts[:depth], _PART.sub("*", part.lower())].add(part)
    if several := next((found for _, found in sorted(alike.items()) if len(found) > 1), None):
        first, second, *_ = sorted(several, key=lambda part: ("train" not in part.lower(), part))
        raise OnwardError(f"{origin} has the parts {first} and {second}. Choose one, as in {option}={first}.")
