"""The safetensors files of a checkpoint."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from onward.run.checkpoint import Checkpoint, digest, file_of
from onward.run.files import sync
from onward.run.packing import unpack


class Part(NamedTuple):
    tree: Any
    tensors: dict[str, Tensor]


def write_parts(directory: Path, parts: Mapping[str, Part], rank: int) -> dict[str, str]:
    """Write one process's files, and return their sums."""
    sums = {}
    for name, part in parts.items():
        path = directory / file_of(name, rank)
        save_file(part.tensors, path, {"tree": json.dumps(part.tree)})
        path.chmod(directory.stat().st_mode & 0o666)  # safetensors would let only the owner read it
        sync(path)
        sums[path.name] = digest(path)
    return sums


class Stored:
    """A tensor that is still on disk, in one file or with its rows spread over several. Indexing reads rows."""

    def __init__(self, files: Sequence[Any], key: str, shape: Sequence[int] | None) -> None:
        self.files, self.key = files, key
        self.shape = tuple(files[0].get_slice(key).get_shape() if shape is None else shape)

    def __getitem__(self, rows: slice | tuple[()]) -> Tensor:
        # Always a copy, since kernels may round differently on memory that is not aligned as fresh tensors are.
        if not isinstance(rows, slice) or not self.shape:
            return self.files[0].get_tensor(self.key).clone()
        start, stop, _ = rows.indices(self.shape[0])
        parts: list[Tensor] = []
        for file in self.files:
            held = file.get_slice(self.key).get_shape()[0]
            if not parts or (start < held and stop > 0):
                parts.append(file.get_tensor(self.key)[max(start, 0) : max(stop, 0)])  # mapped, so not yet read
            start, stop = start - held, stop - held
        return torch.cat(parts)


def read_part(checkpoint: Checkpoint, part: str, rank: int, later: Callable[[str], bool]) -> Any:
    @cache
    def opened(rank: int) -> Any:
        return safe_open(checkpoint.verified(file_of(part, rank)), "pt")

    def fetch(key: str, shape: list[int] | None) -> Any:
        ranks = [rank] if shape is None else range(checkpoint.meta["writers"])
        stored = Stored([opened(rank) for rank in ranks], key, shape)
        return stored if later(key) else stored[:]

    return unpack(json.loads(opened(rank).metadata()["tree"]), fetch)
