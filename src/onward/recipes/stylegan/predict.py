"""Inverting a user's images: for each, a file of codes and a reconstruction."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onward import OnwardError, Picture
from onward.generative import pixels
from onward.generative.data import squared
from onward.readers.outputs import replaced
from onward.readers.predictions import image_files

CODES, RECONSTRUCTION = "-codes.npy", "-reconstruction.png"


def write(
    invert: Callable[[Tensor], tuple[list[Tensor], Tensor]],
    channels: int,
    side: int,
    device: torch.device,
    at_a_time: int | None,
    inputs: Sequence[Path],
    out: Path,
) -> Iterator[int]:
    if inside := [path for path in inputs if out.resolve().is_relative_to(path.resolve())]:
        raise OnwardError(f"--out: in {inside[0]}, reconstructions would later pass for real images. Write elsewhere.")
    pending = iter(image_files(inputs, lambda names: [name for name in names if not name.endswith(RECONSTRUCTION)]))
    while batch := list(itertools.islice(pending, at_a_time or pixels.at_a_time(device, max(side, 64)))):
        real = np.stack([squared(tree.read(name), tree.place(name), channels, side) for tree, name, _ in batch])
        codes, made = invert(pixels.encode(torch.from_numpy(real).to(device)))
        padded = pad_sequence([code.T for code in codes]).permute(2, 1, 0).cpu()
        for (*_, stem), own, image in zip(batch, padded, pixels.decode(made).cpu(), strict=True):
            with replaced(out / f"{stem}{CODES}") as path, path.open("wb") as file:
                np.save(file, own.contiguous().numpy())
            with replaced(out / f"{stem}{RECONSTRUCTION}") as path:
                Picture(image).image.save(path, "PNG")
        yield len(batch)
