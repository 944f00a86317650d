"""What an evaluation's batches return, added up over pieces and processes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.data.batches import to_device
from onward.errors import OnwardError
from onward.measures import Mean, Sum, divide

_CPU = torch.device("cpu")


def named(result: Any, default: str) -> Mapping[str, Any]:
    return result if isinstance(result, Mapping) else {default: result}


class Gathered:
    """By name: a total and a count for what is averaged, a total alone for a sum, and rows with their place."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.parts: dict[str, Any] = {}
        self.weights: dict[str, Any] = {}

    def add(self, result: Any, samples: int, place: tuple[int, int]) -> None:
        for name, value in named(result, "loss").items():
            if isinstance(value, int | float | np.number | np.ndarray):
                value = torch.as_tensor(value)
            if isinstance(value, Tensor) and not value.ndim:
                value = Mean(value)
            if isinstance(value, Mean):
                total, count = value.total.to(self.dtype), value.count
                count = count.to(self.dtype) if isinstance(count, Tensor) else count
                self._join(name, (total * samples, samples) if count is None else (total, count))
                self.weights[name] = 1 if value.weight is None else value.weight
            elif isinstance(value, Sum):
                self._join(name, value.total.to(self.dtype if value.total.is_floating_point() else torch.int64))
            elif isinstance(value, Tensor | list | tuple):
                self._join(name, [(place, to_device(value, _CPU, copy=True))])
            else:
                raise OnwardError(f"The metric {name!r} is a {type(value).__name__}. Return a Mean, a Sum or a tensor.")

    def _join(self, name: str, part: Any) -> None:
        if name not in self.parts:
            self.parts[name] = part
        elif isinstance(part, list):
            self.parts[name] += part
        elif isinstance(part, tuple):
            self.parts[name] = self.parts[name][0] + part[0], self.parts[name][1] + part[1]
        else:
            self.parts[name] = self.parts[name] + part

    def merge(self, other: "Gathered") -> None:
        for name, part in other.parts.items():
            self._join(name, part)

    def on_cpu(self) -> "Gathered":
        self.parts = {
            name: part if isinstance(part, list) else to_device(part, _CPU) for name, part in self.parts.items()
        }
        self.weights = to_device(self.weights, _CPU)
        return self

    def results(self) -> dict[str, Any]:
        results = {}
        for name, part in self.parts.items():
            if not isinstance(part, list):
                results[name] = divide(*part) if isinstance(part, tuple) else part
                continue
            batches = [rows for _, rows in sorted(part, key=lambda placed: placed[0])]
            regular = all(isinstance(rows, Tensor) and rows.shape[1:] == batches[0].shape[1:] for rows in batches)
            results[name] = torch.cat(batches) if regular else [row for rows in batches for row in rows]
        return results
