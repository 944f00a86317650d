"""The value of a fingerprint, and how two compare: floating-point data to rounding, files by what they hold."""

import contextlib
import enum
import hashlib
import math
import os
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onward import keyed


class Likeness(enum.Enum):
    SAME = enum.auto()
    MOVED = enum.auto()
    CHANGED = enum.auto()


class Trace:
    """Collects what one key stands for. Strings end up only in hashes."""

    def __init__(self) -> None:
        self.tokens: list[Any] = []
        self.paths: list[Path] = []
        self.probe = self.square = 0.0

    def add_values(self, values: Tensor) -> None:
        """Floats leave a fixed random projection, which rounding barely moves but any real change does."""
        values = values.detach().cpu().contiguous().view(-1)
        if not values.is_floating_point():
            self.tokens.append(len(values) and hashlib.sha256(values.view(torch.uint8).numpy().data).hexdigest())
            return
        rows = F.pad(values.float().nan_to_num(0, 0, 0), (0, -len(values) % 1024)).view(-1, 1024)
        weights = keyed.normal(torch.tensor([len(self.tokens)], device="cpu"), len(rows) + 1024)[0]
        self.probe += float((rows @ weights[:1024]).double() @ weights[1024:].double())
        self.square += float(torch.linalg.vector_norm(rows, dim=1).double().square().sum())
        self.tokens.append(len(values))

    def value(self) -> Any:
        if len(self.tokens) == 1 and not (self.paths or self.square):
            (only,) = self.tokens
            if only is None or (isinstance(only, int | float) and math.isfinite(only)):
                return only
        value: dict[str, Any] = {"hash": _hash(self.tokens)}
        if self.square and math.isfinite(self.square + self.probe):
            value |= {"probe": self.probe, "norm": math.sqrt(self.square)}
        if self.paths:
            value["paths"] = _hash([str(path.absolute()) for path in self.paths])
            value["files"] = [_file(path) for path in self.paths]
            value["folders"] = _hash([_folder(path) for path in self.paths])
        return value


def compare(old: Any, new: Any) -> Likeness:
    if not (isinstance(old, dict) and isinstance(new, dict) and "hash" in old and "hash" in new):
        return Likeness.SAME if old == new else Likeness.CHANGED
    tolerance = 1e-5 * max(old.get("norm", 0), new.get("norm", 0))
    if old["hash"] != new["hash"] or abs(old.get("probe", 0) - new.get("probe", 0)) > tolerance:
        return Likeness.CHANGED
    if old.get("paths") != new.get("paths"):
        same_content = all(old.get(key) == new.get(key) for key in ("files", "folders"))
        return Likeness.MOVED if same_content else Likeness.CHANGED
    # A file that was absent or empty is one that the run writes, as a folder that stays put may well be.
    pairs = zip(old.get("files", ()), new.get("files", ()), strict=True)
    if any(before and before != after for before, after in pairs):
        return Likeness.CHANGED
    if "files" in old:
        new["files"] = old["files"]
    return Likeness.SAME


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _file(path: Path) -> str | None:
    with contextlib.suppress(OSError):
        if path.is_file() and (size := path.stat().st_size):
            with path.open("rb") as file:
                return _hash((size, file.read(2**16)))
    return None


def _folder(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return sorted(name for name in os.listdir(path) if not name.startswith("."))  # noqa: PTH208
    return []
