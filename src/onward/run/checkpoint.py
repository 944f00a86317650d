"""One checkpoint on disk: `meta.json`, a safetensors file for each part of the state, and `SHA256SUMS`."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from onward.errors import OnwardError
from onward.run.files import sync
from onward.run.packing import unpack

FORMAT = 1
SUMS = "SHA256SUMS"


class Damaged(OnwardError):
    pass


class Part(NamedTuple):
    tree: Any
    tensors: dict[str, Tensor]


def file_of(part: str, rank: int) -> str:
    return f"{part}-{rank}.safetensors" if rank else f"{part}.safetensors"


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


def seal(directory: Path, meta: str, sums: Mapping[str, str]) -> None:
    (directory / "meta.json").write_text(meta, encoding="utf-8")
    sums = {"meta.json": digest(directory / "meta.json"), **sums}
    (directory / SUMS).write_text("".join(f"{value}  {name}\n" for name, value in sums.items()), encoding="utf-8")
    for path in (directory / "meta.json", directory / SUMS, directory):
        sync(path)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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


class Checkpoint:
    """Reads a checkpoint. Each file is checked against its sum before anything in it is believed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sound: set[str] = set()

    @cached_property
    def meta(self) -> dict[str, Any]:
        meta = json.loads(self.verified("meta.json").read_text(encoding="utf-8"))
        if meta["format"] > FORMAT:
            raise OnwardError(f"{self.path} has format {meta['format']}, from a later release. Upgrade Onward.")
        return meta

    def files(self, *parts: str) -> list[str]:
        return [file_of(part, rank) for part in parts for rank in range(self.meta["writers"])]

    def read(self, part: str, rank: int = 0, later: Callable[[str], bool] = lambda _: False) -> Any:
        """A part as the given process saved it. Tensors whose path is wanted `later` come back as `Stored`."""

        @cache
        def opened(rank: int) -> Any:
            return safe_open(self.verified(file_of(part, rank)), "pt")

        def fetch(key: str, shape: list[int] | None) -> Any:
            ranks = [rank] if shape is None else range(self.meta["writers"])
            stored = Stored([opened(rank) for rank in ranks], key, shape)
            return stored if later(key) else stored[:]

        return unpack(json.loads(opened(rank).metadata()["tree"]), fetch)

    def verified(self, name: str) -> Path:
        if name not in self.sound:
            try:
                lines = (self.path / SUMS).read_bytes().splitlines()
                if f"{digest(self.path / name)}  {name}".encode() not in lines:
                    raise Damaged(f"The checkpoint {self.path} is damaged: {name} does not match its checksum.")
            except FileNotFoundError as error:
                raise Damaged(
                    f"The checkpoint {self.path} is damaged: {Path(error.filename).name} is missing."
                ) from None
            self.sound.add(name)
        return self.path / name


def checkpoints_in(run: Path) -> dict[int, Checkpoint]:
    """A run's checkpoints by step, the newest first."""
    named = (re.fullmatch(r"step-(\d+)", path.name) for path in (run / "checkpoints").glob("step-*"))
    steps = sorted(((int(match[1]), match[0]) for match in named if match), reverse=True)
    return {step: Checkpoint(run / "checkpoints" / name) for step, name in steps}


def best_saved(checkpoints: Mapping[int, Checkpoint], seen_from: Checkpoint) -> int | None:
    """The step that a checkpoint calls the best or, if that one could not be saved, the best before it that was."""
    best = seen_from.meta["best"]["step"]
    for step, checkpoint in checkpoints.items():
        with contextlib.suppress(Damaged):
            if best is not None and step <= best and checkpoint.meta["best"]["step"] == step:
                return step
    return None
