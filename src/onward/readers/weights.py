"""Files of weights, and whether they fit a model."""

import hashlib
import pickle
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from onward.errors import OnwardError
from onward.run.journal import Journal
from onward.run.weights import locate

_DEEPEST = 3  # as in models, generator, its keys


def _load(path: Path) -> Any:
    if not path.is_file():
        raise OnwardError(f"{path} is not a file. Check the path to the weights.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with warnings.catch_warnings(action="ignore"):  # of the pickle protocol, just before it refuses the file
            return torch.load(path, "cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError):
        raise OnwardError(
            f"{path} is damaged, or holds more than tensors and could only be loaded by running code from it. "
            "Give a .safetensors file, or what torch.save(model.state_dict(), ...) writes."
        ) from None


def read_file(path: Path) -> dict[str, Tensor]:
    """A state dict from safetensors, or from `torch.save` by the loader that runs no code."""
    state = _load(path)
    for key in ("state_dict", "model_state_dict"):  # as in Lightning's checkpoints, and in those of PyTorch's tutorial
        state = state[key] if isinstance(state, Mapping) and isinstance(state.get(key), Mapping) else state
    if not isinstance(state, Mapping) or not all(
        isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()
    ):
        keys = f" It has the keys {list(state)[:8]}." if isinstance(state, Mapping) else ""
        raise OnwardError(f"{path} is not a plain state dict.{keys} Save model.state_dict() alone.")
    return dict(state)


def read_models(path: Path) -> dict[str, Tensor]:
    """Every tensor of a run, a checkpoint or a file of nested state dicts, by its dotted name."""

    def tensors(nest: Any, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
        for key, value in nest.items() if isinstance(nest, Mapping) and depth else ():
            yield from (
                [(f"{prefix}{key}", value)]
                if isinstance(value, Tensor)
                else tensors(value, f"{prefix}{key}.", depth - 1)
            )

    nest = locate(path, "last", Journal()).read("weights") if path.is_dir() else _load(path)
    return {key.replace("/", "."): value for key, value in tensors(nest, "", _DEEPEST)}


def records_of(path: Path) -> dict[str, Any]:
    """A run's settings as `config` and its facts as `found`. A file of weights has neither."""
    meta = locate(path, "last", Journal()).meta if path.is_dir() else {}
    return {name: meta.get(name, {}) for name in ("config", "found")}


def digest_of(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def require_fit(own: Mapping[str, Any], given: Mapping[str, Any], origin: object, remedy: str) -> None:
    """Refuse, tensor by tensor, unless each of the state dicts in `own` has the keys and shapes of its namesake."""
    if problems := misfits(own, given):
        shown = problems[:20] + [f"  and {len(problems) - 20} more"] * (len(problems) > 20)
        raise OnwardError("\n".join([f"The weights in {origin} do not fit. {remedy}", *shown]))


def misfits(own: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    return [f"  {name}: {problem}" for name, state in own.items() for problem in _mismatches(state, given[name])]


def _mismatches(own: Mapping[str, Any], given: Mapping[str, Any]) -> Iterator[str]:
    for key, value in given.items():
        if key not in own:
            yield f"{key} is not in the model"
        elif isinstance(value, Tensor) and isinstance(own[key], Tensor) and value.shape != own[key].shape:
            yield f"{key} has shape {tuple(value.shape)}, but {tuple(own[key].shape)} in the model"
    for key in (key for key in own if key not in given):
        yield f"{key} is missing"
