"""One checkpoint on disk: `meta.json`, a safetensors file for each part of the state, and `SHA256SUMS`."""

import hashlib
import json
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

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


def write_checkpoint(directory: Path, meta: str, parts: Mapping[str, Part]) -> None:
    directory.mkdir(parents=True)
    (directory / "meta.json").write_text(meta, encoding="utf-8")
    for name, part in parts.items():
        save_file(part.tensors, directory / f"{name}.safetensors", {"tree": json.dumps(part.tree)})
    files = sorted(directory.iterdir())
    (directory / SUMS).write_text("".join(f"{digest(file)}  {file.name}\n" for file in files), encoding="utf-8")
    for path in (*files, directory / SUMS, directory):
        sync(path)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Checkpoint:
    """Reads a checkpoint. Each file is checked against its sum before anything in it is believed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def meta(self) -> dict[str, Any]:
        meta = json.loads(self.verified("meta.json").read_text(encoding="utf-8"))
        if meta["format"] > FORMAT:
            raise OnwardError(f"{self.path} has format {meta['format']}, from a later release. Upgrade Onward.")
        return meta

    def read(self, part: str) -> Any:
        with safe_open(self.verified(f"{part}.safetensors"), "pt") as file:
            # Cloned, since kernels may round differently on memory that is not aligned as fresh tensors are.
            return unpack(json.loads(file.metadata()["tree"]), lambda key: file.get_tensor(key).clone())

    def verified(self, name: str) -> Path:
        try:
            if f"{digest(self.path / name)}  {name}".encode() in (self.path / SUMS).read_bytes().splitlines():
                return self.path / name
            problem = f"{name} does not match its checksum"
        except FileNotFoundError as error:
            problem = f"{Path(error.filename).name} is missing"
        raise Damaged(f"The checkpoint {self.path} is damaged: {problem}.")


def checkpoints_in(run: Path) -> dict[int, Checkpoint]:
    """A run's checkpoints by step, the newest first."""
    named = (re.fullmatch(r"step-(\d+)", path.name) for path in (run / "checkpoints").glob("step-*"))
    steps = sorted(((int(match[1]), match[0]) for match in named if match), reverse=True)
    return {step: Checkpoint(run / "checkpoints" / name) for step, name in steps}
