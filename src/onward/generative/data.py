"""Square images of one size with their classes, from any source, for training and for scoring."""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from onward import BadFiles, OnwardError, Section, keyed
from onward.generative.labels import Labels
from onward.generative.sources import Item, Source, open_source
from onward.readers import images
from onward.readers.cache import cached
from onward.readers.progress import counted

#: A larger set is decoded as it is read. This is no setting, so that a run means the same on every machine.
MOST_DECODED_BYTES = 16 * 2**30

_AT_A_TIME = 256
_VERSION = 1  # of how an image is decoded and resized, in the keys of the cache


class Images(Section):
    path: str | None = Field(default=None, description="A folder, zip, tar, list file, LMDB, .npy or .npz of images.")
    folder: str | None = Field(default=None, description="Take only the images in folders of this name, such as train.")
    limit: PositiveInt | None = Field(default=None, description="Take a fixed random subset of this many images.")
    mirror: bool = Field(default=False, description="Train on left-right mirror images too.")


class ImageData(Images):
    side: PositiveInt = Field(default=256, le=4096, description="The middle square of each image is resized to this.")
    channels: Literal[1, 3, 4] = Field(default=3, description="1 for grey, 3 for colour, 4 with transparency.")
    classes: NonNegativeInt | Literal["auto"] = Field(
        default=0, description="How many classes there are; 0 ignores them, and auto takes what the data has."
    )

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.side, self.side

    def open(self, setting: str = "data.path") -> "ImageSet":
        if not self.path:
            raise OnwardError(f"Say where the images are: add {setting}=PATH, with a folder or a zip of them.")
        return ImageSet(self, open_source(Path(self.path).expanduser(), self.folder, setting))


class ImageSet:
    def __init__(self, settings: ImageData, source: Source) -> None:
        self.settings, self.source = settings, source
        self.chosen = np.sort(shuffled(len(source.names))[: settings.limit].numpy())

    def __len__(self) -> int:
        return len(self.chosen)

    @cached_property
    def _labels(self) -> Labels | None:
        wanted, origin = self.settings.classes, self.source.path
        found = self.source.labels() if wanted else None
        if wanted == "auto" or not wanted:
            return found
        if not found:
            raise OnwardError(
                f"{origin} has no classes, but data.classes={wanted}. Set data.classes=0, put each class in a folder, "
                "or add a dataset.json."
            )
        if len(found.names) > wanted:
            raise OnwardError(
                f"{origin} has labels from {min(found.numbers)} to {len(found.names) - 1}, but data.classes={wanted}. "
                f"Set data.classes={len(found.names)}."
            )
        return found._replace(names=found.names + [str(number) for number in range(len(found.names), wanted)])

    def renumbered(self, names: Sequence[str], remedy: str) -> Tensor:
        """Each image's class as a model with these classes numbers it. Where either side has no names, they agree."""
        own, places = self.classes, {name.casefold(): place for place, name in enumerate(names)}
        if len(own) <= len(names) and any(all(map(str.isdecimal, side)) for side in (own, names)):
            return self.labels
        if unknown := [name for name in own if name.casefold() not in places]:
            raise OnwardError(f"{self.source.path} has the class {unknown[0]}, which the model lacks. {remedy}")
        return torch.tensor([places[name.casefold()] for name in own])[self.labels]

    @property
    def classes(self) -> list[str]:
        return self._labels.names if self._labels else []

    @cached_property
    def labels(self) -> Tensor:
        """Each image's class, or 0 where there are none."""
        return torch.tensor(self._labels.numbers)[self.chosen] if self._labels else torch.zeros(len(self)).long()

    @cached_property
    def stamp(self) -> str:
        """Changes whenever the pixels may."""
        inputs = repr((_VERSION, self.source.stamp(), self.settings.shape)).encode(errors="replace")
        return hashlib.sha256(inputs + self.chosen.tobytes()).hexdigest()

    def image(self, index: int) -> NDArray[np.uint8]:
        index = int(self.chosen[index])
        return squared(self.source.read(index), self.source.place(index), self.settings.channels, self.settings.side)

    def read(self, indices: Tensor) -> Tensor:
        """uint8, as [N, C, H, W], from the source itself."""
        try:
            return torch.from_numpy(np.stack(self._each(self.image, indices.tolist())))
        except OnwardError:
            raise self._bad_files() from None

    def _each(self, function: Callable[[int], Any], indices: Iterable[int]) -> list[Any]:
        """Pillow lets go of the interpreter while it works, which pays only for large images."""
        if not isinstance(item := self.source.read(0), bytes) or len(item) < 8192:
            return list(map(function, indices))
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            return list(pool.map(function, indices))

    def _bad_files(self) -> BadFiles:
        """Once one is found, all are looked for, so that they can be mended at one go."""

        def problem(index: int) -> str | None:
            try:
                self.image(index)
            except OnwardError as error:
                return str(error)
            return None

        parts = counted("Looking for other bad images", len(self), _AT_A_TIME)
        problems = [text for part in parts for text in self._each(problem, part) if text]
        return BadFiles(problems, f"{len(problems):,} of {len(self):,} images cannot be used.")

    @property
    def fits(self) -> bool:
        return len(self) * math.prod(self.settings.shape) <= MOST_DECODED_BYTES

    def halved_to_fit(self) -> "ImageSet":
        """These images, at the largest side that can be kept decoded."""
        half = self.settings.model_copy(update={"side": self.settings.side // 2})
        return self if self.fits else ImageSet(half, self.source).halved_to_fit()

    @cached_property
    def decoded(self) -> Tensor | None:
        """All images, if they fit. They are mapped from the cache, so the processes of a machine share one copy."""
        if not self.fits:
            return None
        if len(self) == len(self.source.names) and (ready := self.source.ready(self.settings.shape)) is not None:
            return torch.from_numpy(ready).contiguous()

        def make(folder: Path) -> None:
            with (folder / "pixels").open("wb") as file:
                for part in counted("Decoding images", len(self), _AT_A_TIME):
                    file.write(self.read(torch.tensor(part)).numpy().tobytes())

        shape = (len(self), *self.settings.shape)
        return torch.from_numpy(np.memmap(cached("images", self.stamp, make) / "pixels", np.uint8, "c", shape=shape))

    def pixels(self, indices: Tensor) -> Tensor:
        """The same, from the decoded set if that is at hand."""
        return self.read(indices) if (decoded := vars(self).get("decoded")) is None else decoded[indices]

    def content(self, indices: Tensor) -> str:
        """A digest of these images, which a copy of the data shares wherever it lies and however it is packed."""

        def make(folder: Path) -> None:
            digest = hashlib.sha256(repr((_VERSION, self.settings.shape)).encode())
            for part in counted("Reading images", len(indices), _AT_A_TIME):
                for item in map(self.source.read, self.chosen[indices[part.start : part.stop].numpy()].tolist()):
                    digest.update(item if isinstance(item, bytes) else repr(item.shape).encode() + item.tobytes())
            (folder / "digest").write_text(digest.hexdigest())

        chosen = hashlib.sha256(indices.numpy().tobytes()).hexdigest()
        return (cached("digest", (self.stamp, chosen), make) / "digest").read_text()

    @cached_property
    def dataset(self) -> Dataset[Any]:
        """Pairs of uint8 pixels and a class."""
        return _Undecoded(self) if self.decoded is None else TensorDataset(self.decoded, self.labels)

    def note(self) -> str:
        classes, (channels, side, _) = self.classes, self.settings.shape
        listed = f"{len(classes):,} classes ({', '.join(classes[:10])}{', …' * (len(classes) > 10)})"
        others = self.source.passed_over
        return (
            f"Data: {len(self):,} images, as {side}×{side} {'colour' if channels > 1 else 'grey'}, "
            f"{f'in {listed}' if classes else 'without classes'}."
            + (f" Files that are not taken for images: {len(others):,}, such as {others[0]}." if others else "")
        )


class _Undecoded(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, images: ImageSet) -> None:
        self.images, self.labels = images, images.labels
        self.content = (images.content(shuffled(len(images))[:_AT_A_TIME]),)  # by which a run knows its data

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self.images.image(index)), self.labels[index]


def shuffled(count: int) -> Tensor:
    """One fixed order of the numbers below `count`, whatever the seed and the version of torch."""
    return keyed.uniform(torch.zeros(1, dtype=torch.int64), count)[0].argsort(stable=True)


def squared(item: Item, place: str, channels: int, side: int) -> NDArray[np.uint8]:
    """The middle square of an image, resized by the Lanczos filter, as [C, H, W]."""
    image = images.decode(item, place, enough=4 * side) if isinstance(item, bytes) else _from_array(item, place)
    image = image.convert("RGBA") if channels == 4 else images.with_channels(image, channels)
    (width, height), short = image.size, min(image.size)
    left, top = (width - short) // 2, (height - short) // 2
    image = image.crop((left, top, left + short, top + short)).resize((side, side), Image.Resampling.LANCZOS)
    return np.array(image).reshape(side, side, channels).transpose(2, 0, 1)


def _from_array(array: NDArray[Any], place: str) -> Image.Image:
    if array.ndim == 3 and array.shape[0] <= 4 and (array.shape[0] <= array.shape[2] or array.shape[2] > 4):
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or array.ndim not in (2, 3) or array.shape[2:] > (4,) or not array.size:
        raise OnwardError(
            f"{place} is a {array.dtype} array of shape {list(array.shape)}. An image is uint8, as [H, W], [C, H, W] "
            "or [H, W, C]. To train IMM on latents, set data.vae; scores need the images themselves."
        )
    return Image.fromarray(array[:, :, 0] if array.shape[2:] == (1,) else array)
