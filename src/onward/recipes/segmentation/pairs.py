"""Finding images and their masks: by .odgt lists, or by the names of folders."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from onward import OnwardError
from onward.readers import images, rows
from onward.readers.tree import Tree

#: How the files of `onward predict` end.
MASK, OVERLAY = ".mask.png", ".overlay.jpg"

Key = tuple[str, ...]

_FOLDERS = {
    "image": r"images?|imgs?|img_dir|jpegimages|photos?",
    "mask": r"masks?|annotations?|ann_dir|labels?|segmentations?|segmentationclass|gt",
}
_SPLITS = {"train": r"train|training", "validation": r"val|valid|validation", "test": r"test|testing"}
_MASK_ENDING = r"[_-](mask|label|seg|gt|l)$"


class Pair(NamedTuple):
    image: str
    mask: str | None  # None where a folder has none for the image


class Layout:
    """The pairs of a folder, a zip or a list, by split."""

    def __init__(self, path: Path, setting: str) -> None:
        if not path.exists():
            raise OnwardError(f"{setting}: {path} does not exist. Give a folder, a zip or an .odgt list.")
        is_list = path.suffix.lower() == ".odgt"
        self.tree = Tree(path.parent if is_list else path)
        lists = [name for name in ([path.name] if is_list else self.tree.names) if name.lower().endswith(".odgt")]
        self.lists = [name for name in lists if name.count("/") == min(other.count("/") for other in lists)]

    def find(self, name: str, setting: str) -> tuple[Tree, str]:
        """A file that a setting names: inside the data, below any wrapping folder, or else on the disk."""
        inside = [own for own in self.tree.names if f"/{own}".endswith(f"/{name}")]
        if inside:
            return self.tree, min(inside, key=len)
        if not (path := Path(name).expanduser()).is_file():
            raise OnwardError(f"{setting}: {name} is neither in {self.tree.path} nor a file. Check the name.")
        return Tree(path.parent), path.name

    def named_list(self, name: str, setting: str) -> list[Pair]:
        return self._read_list(*self.find(name, setting))

    def split(self, split: str) -> list[Pair]:
        """Whatever is not marked as another split is for training."""
        if not self.lists:
            return self._in_folders[split]
        marked = {name: _split_of([PurePosixPath(name).stem]) for name in self.lists}
        found = [name for name in self.lists if marked[name] == split]
        found = found or [name for name in self.lists if split == "train" and not marked[name]]
        if len(found) > 1:
            setting = "data.train" if split == "train" else "eval.validation"
            raise OnwardError(f"{self.tree.path} has the lists {', '.join(found)}. Choose one with {setting}=NAME.")
        return self._read_list(self.tree, found[0]) if found else []

    def _read_list(self, holder: Tree, name: str) -> list[Pair]:
        pairs, place = [], holder.place(name)
        for number, row in rows.json_lines(rows.lines(holder.path / name, holder.read(name)), place):
            paths = [row.get("fpath_img"), row.get("fpath_segm")]
            if not all(isinstance(path, str) and path for path in paths):
                raise OnwardError(f"{place}, line {number}: give the paths fpath_img and fpath_segm.")
            pairs.append([PurePosixPath(str(path).replace("\\", "/")).as_posix() for path in paths])
        if not pairs:
            raise OnwardError(f"{place} lists no image. Write one JSON object on each line.")
        # Paths start at the list's folder, or at one above it, or below a folder that wraps the data.
        roots = list(PurePosixPath(name).parents) if holder is self.tree else [PurePosixPath()]
        roots += [PurePosixPath(own.partition("/")[0]) for own in self.tree.names[:1]]
        root = max(roots, key=lambda root: sum(self.tree.size(str(root / p[0])) is not None for p in pairs[:20]))
        return [Pair(str(root / image), str(root / mask)) for image, mask in pairs]

    @cached_property
    def _in_folders(self) -> dict[str, list[Pair]]:
        found: dict[str | None, dict[Key, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name in filter(images.is_image, self.tree.names):
            kind, key = kind_of(name)
            found[kind][key].append(name)
        if not found["mask"]:  # they may lie beside their images
            beside = found["image"] or found[None]
            found["mask"] = {key: beside.pop(key) for key in list(beside) if re.search(_MASK_ENDING, key[-1])}
        photos = {key: names for key, names in (found["image"] or found[None]).items() if not is_prediction(names[0])}
        if not (photos and found["mask"]):
            raise OnwardError(
                f"{self.tree.path} holds neither an .odgt list nor the two folders images/ and masks/, with a mask "
                "named as each image is. Either may have train/ and val/ in it or above it."
            )
        masks = {(*key[:-1], re.sub(_MASK_ENDING, "", key[-1])): names for key, names in found["mask"].items()}
        masks |= found["mask"]
        # Folders that wrap all images mark no split, whatever they are called.
        wrapping = sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, zip(*photos, strict=False)))
        listed, splits = self._voc_lists(), defaultdict(list)
        for key, names in photos.items():
            if twins := next((same for same in (names, masks.get(key, ())) if len(same) > 1), None):
                raise OnwardError(f"{self.tree.place(twins[0])} and {twins[1]} have one name. Rename or remove one.")
            split = listed.get(key[-1], "test") if listed else _split_of(key[wrapping:-1]) or "train"
            splits[split].append(Pair(names[0], masks.get(key, [None])[0]))
        return splits

    def _voc_lists(self) -> dict[str, str]:
        """The split of each name in Pascal VOC's lists."""
        lists = [name for name in self.tree.names if re.search(r"(?i)\bImageSets/Segmentation/(train|val)\.txt$", name)]
        return {
            line.strip().casefold(): _split_of([PurePosixPath(name).stem]) or "train"
            for name in lists
            for line in rows.lines(self.tree.path / name, self.tree.read(name))
        }


def kind_of(name: str) -> tuple[str | None, Key]:
    """Whether a file's folders say "image" or "mask", as in images/train or train_masks, and its path without that."""
    *folders, stem = name.rpartition(".")[0].casefold().split("/")
    for place in reversed(range(len(folders))):
        for kind, usual in _FOLDERS.items():
            if match := re.fullmatch(rf"(?:(.*)[_-])?(?:{usual})", folders[place]):
                return kind, (*folders[:place], *filter(None, match.groups()), *folders[place + 1 :], stem)
    return None, (*folders, stem)


def is_prediction(name: str) -> bool:
    return name.endswith((MASK, OVERLAY))


def _split_of(names: Sequence[str]) -> str | None:
    """By the last word that names one, as in val2017 or test_set."""
    words = re.findall(r"[a-z]+", "/".join(names).lower())
    marks = (split for word in reversed(words) for split, usual in _SPLITS.items() if re.fullmatch(usual, word))
    return next(marks, None)
