"""Finding images and their masks: by .odgt lists, or by the names of folders."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from onward import OnwardError
from onward.readers import images, rows
from onward.readers.tree import Tree

_IMAGES = r"images?|imgs?|img_dir|jpegimages|leftimg8bit|photos?"
_MASKS = r"masks?|annotations?|ann_dir|labels?|segmentations?|segmentationclass|gt"
_SPLITS = {"train": r"train|training", "validation": r"val|valid|validation", "test": r"test|testing"}
_MASK_ENDING = r"[_.-](mask|label|seg|gt|l)$"


class Pair(NamedTuple):
    image: str
    mask: str | None  # None where a folder has none for the image


class Layout:
    """The pairs of a folder, a zip or a list, by split. `listed` tells whether they come from .odgt lists."""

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
            return self._in_folders()[split]
        marked = {name: _split_of(re.split(r"[\W_]+", PurePosixPath(name).stem)) for name in self.lists}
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

    def _in_folders(self) -> dict[str, list[Pair]]:
        found: dict[str, dict[tuple[str, ...], list[str]]] = {_IMAGES: defaultdict(list), _MASKS: defaultdict(list)}
        for name in filter(images.is_image, self.tree.names):
            *folders, stem = name.rpartition(".")[0].casefold().split("/")
            for place in reversed(range(len(folders))):  # as in images/train, train/images or train_images
                matches = {kind: re.fullmatch(rf"(?:(.*)[_-])?(?:{kind})", folders[place]) for kind in found}
                if kind := next((kind for kind, match in matches.items() if match), None):
                    folders[place] = matches[kind][1] or ""  # type: ignore[index]
                    found[kind][(*filter(None, folders), stem)].append(name)
                    break
        if not (found[_IMAGES] and found[_MASKS]):
            raise OnwardError(
                f"{self.tree.path} holds neither an .odgt list nor the two folders images/ and masks/, with a mask "
                "named as each image is. Either may have train/ and val/ in it or above it."
            )
        masks = {(*key[:-1], re.sub(_MASK_ENDING, "", key[-1])): names for key, names in found[_MASKS].items()}
        masks |= found[_MASKS]
        splits: dict[str, list[Pair]] = defaultdict(list)
        for key, names in found[_IMAGES].items():
            if twins := next((same for same in (names, masks.get(key, ())) if len(same) > 1), None):
                raise OnwardError(f"{self.tree.place(twins[0])} and {twins[1]} have one name. Rename or remove one.")
            splits[_split_of(list(key[:-1])) or "train"].append(Pair(names[0], masks.get(key, [None])[0]))
        return splits


def _split_of(words: list[str]) -> str | None:
    marks = (split for word in reversed(words) for split, names in _SPLITS.items() if re.fullmatch(names, word.lower()))
    return next(marks, None)
