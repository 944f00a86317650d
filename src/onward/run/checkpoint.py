"""One checkpoint on disk: `meta.json`, a safetensors file for each part of the state, and `SHA256SUMS`."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from onward.errors import OnwardError
from onward.run.files import sync

FORMAT = 1
SUMS = "SHA256SUMS"


class Damaged(OnwardError):
    pass


def file_of(part: str, rank: int) -> str:
    return f"{part}-{rank}.safetensors" if rank else f"{part}.safetensors"


def seal(directory: Path, meta: str, sums: Mapping[str, str]) -> None:
    (directory / "meta.json").write_text(meta, encoding="utf-8")
    sums = {"meta.json": digest(directory / "meta.json"), **sums}
    (directory / SUMS).write_text("".join(f"{value}  {name}\n" for name, value in sums.items()), encoding="utf-8")
    for path in (directory / "meta.json", directory / SUMS, directory):
        sync(path)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
        from onward.run.tensors import read_part  # so that looking at a run does not wait for torch

        return read_part(self, part, rank, later)

    def verify_all(self) -> None:
        for name in self.files("weights", "training"):
            self.verified(name)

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
    names = by_step(path.name for path in (run / "checkpoints").glob("step-*"))
    return {step: Checkpoint(run / "checkpoints" / name) for step, name in names.items()}


def name_of(step: int) -> str:
    return f"step-{step:08d}"


def by_step(names: Iterable[str]) -> dict[int, str]:
    """Those of the names that are a checkpoint's, the newest first."""
    matches = (re.fullmatch(r"step-(\d+)", name) for name in names)
    return dict(sorted(((int(match[1]), match[0]) for match in matches if match), reverse=True))


def newest_readable(run: Path) -> Checkpoint | None:
    """The newest checkpoint whose `meta` is sound."""
    for checkpoint in checkpoints_in(run).values():
        with contextlib.suppress(Damaged):
            return checkpoint if checkpoint.meta else None
    return None


def best_saved(checkpoints: Mapping[int, Checkpoint], seen_from: Checkpoint) -> int | None:
    """The step that a checkpoint calls the best or, if that one could not be saved, the best before it that was."""
    best = seen_from.meta["best"]["step"]
    for step, checkpoint in checkpoints.items():
        with contextlib.suppress(Damaged):
            if best is not None and step <= best and checkpoint.meta["best"]["step"] == step:
                return step
    return None
