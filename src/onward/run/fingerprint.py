"""Fingerprints of the user's objects: models, data sets and functions, with the values that they read.

A fingerprint must change when the experiment does, and stay the same on another machine. So it follows only what the
user's code names, leaves out what that code itself changes, holds paths apart, and compares floating-point data within
rounding. No sample is loaded, and strings are stored only as hashes.
"""

import contextlib
import enum
import functools
import hashlib
import inspect
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from onward import keyed
from onward.run import source_code

PLACE = "@path"  # the ending of a key that says where files lie, not what they hold

_MAX_DEPTH, _MAX_OBJECTS, _MAX_ITEMS, _MAX_ELEMENTS = 12, 200_000, 1024, 2**24
_DEVICE = re.compile(r"(cpu|mps|cuda)(:\d+)?")
_HARDWARE_ARGUMENTS = {"num_workers", "pin_memory", "prefetch_factor", "persistent_workers", "timeout", "download"}


def fingerprint(key: str, thing: Any, known: Iterable[Any] = ()) -> dict[str, Any]:
    """A value for `key`, and one for `key.name` for each name that `thing` reads. `known` objects are left out."""
    walk = _Walk(key, known)
    walk.visit(thing, key, 0)
    return {name: part.value() for name, part in walk.parts.items()}


def alike(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict) and "probe" in old and "probe" in new:
        return old["hash"] == new["hash"] and abs(old["probe"] - new["probe"]) <= 1e-5 * max(old["norm"], new["norm"])
    return old == new


class _Part:
    def __init__(self) -> None:
        self.tokens: list[Any] = []
        self.probe = self.square = 0.0

    def add_floats(self, values: Tensor) -> None:
        """A fixed random projection, which rounding barely moves but any real change does."""
        rows = nn.functional.pad(values.nan_to_num(0, 0, 0), (0, -len(values) % 1024)).view(-1, 1024)
        weights = keyed.normal(torch.tensor([len(self.tokens)], device="cpu"), len(rows) + 1024)[0]
        self.probe += float((rows @ weights[:1024]).double() @ weights[1024:].double())
        self.square += float(torch.linalg.vector_norm(rows, dim=1).double().square().sum())

    def value(self) -> Any:
        if len(self.tokens) == 1 and isinstance(only := self.tokens[0], int | float | None) and only == only:
            return only
        value: dict[str, Any] = {"hash": hashlib.sha256(repr(self.tokens).encode()).hexdigest()[:16]}
        if self.square and math.isfinite(self.square + self.probe):
            value |= {"probe": self.probe, "norm": math.sqrt(self.square)}
        return value


class _Walk:
    def __init__(self, root: str, known: Iterable[Any]) -> None:
        self.root = root
        self.parts = {root: _Part()}
        self.seen = {id(thing): thing for thing in known}  # holds each object, so that its id is not used again
        self.names: set[str] = set()
        self.written: set[str] = set()

    def note(self, key: str, *tokens: Any) -> None:
        self.parts.setdefault(key, _Part()).tokens.extend(tokens)

    def visit(self, thing: Any, key: str, depth: int, listed: bool = False) -> None:
        if thing is None or isinstance(thing, bool | int | float | np.generic):
            self.note(key, thing.item() if isinstance(thing, np.generic) else thing)
        elif isinstance(thing, str | PurePath):
            self.text(thing, key, listed)
        elif isinstance(thing, bytes | range | slice | enum.Enum | torch.dtype):
            self.note(key, repr(thing))
        elif isinstance(thing, ModuleType | torch.device | Optimizer | torch.Generator):
            pass
        elif isinstance(thing, tuple):  # whether two equal tuples are one object is up to the interpreter
            self.container(thing, key, depth, listed)
        elif id(thing) not in self.seen and depth < _MAX_DEPTH and len(self.seen) < _MAX_OBJECTS:
            self.seen[id(thing)] = thing
            if isinstance(thing, Tensor | np.ndarray):
                self.array(thing, key, depth)
            elif isinstance(thing, list | set | frozenset | Mapping):
                self.container(thing, key, depth, listed)
            elif isinstance(thing, FunctionType | MethodType | functools.partial):
                self.function(thing, key, depth)
            elif isinstance(thing, type) or inspect.isroutine(thing):
                self.note(key, thing.__name__)
                self.methods(thing, key, depth, every=True)
            elif hasattr(thing, "to_numpy") and hasattr(thing, "iloc"):
                self.visit(thing.iloc[_spread(len(thing))].to_numpy().tolist(), key, depth + 1)
            else:
                self.instance(thing, key, depth)

    def named(self, name: str, thing: Any, key: str, depth: int) -> None:
        """What the root reads gets a key of its own, so that a refusal can name it."""
        if name not in self.written:
            plain = not (callable(thing) or isinstance(thing, Dataset)) and depth < 3 and key == self.root
            self.visit(thing, f"{key}.{name}" if plain else key, depth + 1)

    def text(self, text: str | PurePath, key: str, listed: bool) -> None:
        if isinstance(text, str) and not _is_path(text):
            self.note(key, *[] if _DEVICE.fullmatch(text) else [text])
        elif listed:  # one of many files: the data, wherever it is mounted
            self.note(key, Path(text).name, Path(text).stat().st_size if Path(text).is_file() else None)
        else:
            self.note(key + PLACE, str(text))

    def array(self, array: Any, key: str, depth: int) -> None:
        self.note(key, tuple(array.shape), str(array.dtype))
        if isinstance(array, nn.Parameter) or getattr(array, "layout", torch.strided) != torch.strided:
            return
        if (count := math.prod(array.shape)) > _MAX_ELEMENTS:
            array = array[_spread(len(array), min(_MAX_ITEMS, max(1, _MAX_ELEMENTS * len(array) // count)))]
        if isinstance(array, np.ndarray):
            if array.dtype.kind not in "biuf":
                self.container(array.ravel()[_spread(array.size)].tolist(), key, depth, listed=True)
                return
            array = torch.from_numpy(np.array(array, array.dtype.newbyteorder("=")))
        values = array.detach().cpu().contiguous().view(-1)
        if values.is_floating_point():
            self.parts[key].add_floats(values.float())
        elif len(values):
            self.note(key, hashlib.sha256(values.view(torch.uint8).numpy()).hexdigest())

    def container(self, items: Any, key: str, depth: int, listed: bool) -> None:
        if isinstance(items, Mapping):
            # Of a dict of settings, only the entries that the code names matter.
            if wanted := [name for name in items if isinstance(name, str) and name in self.names]:
                for name in wanted:
                    self.named(name, items[name], key, depth)
                return
            items = tuple(items.items())
        elif isinstance(items, set | frozenset):
            items = sorted(items, key=str)
        self.note(key, f"{len(items)} items")
        if len(items) > _MAX_ITEMS and all(type(item) is int for item in items):
            self.visit(np.array(items), key, depth + 1)
            return
        for index in _spread(len(items)) if depth < _MAX_DEPTH else ():
            self.visit(items[index], key, depth + 1, listed or isinstance(items, list))

    def function(self, function: Any, key: str, depth: int) -> None:
        if isinstance(function, functools.partial):
            self.visit(function.func, key, depth)
            self.visit(function.args, key, depth + 1)
            for name, value in function.keywords.items():
                self.named(name, value, key, depth)
        elif isinstance(function, MethodType):
            self.visit(function.__func__, key, depth)
            if isinstance(function.__func__, FunctionType) and source_code.is_users(function.__func__.__code__):
                self.visit(function.__self__, key, depth)
        elif source_code.is_users(code := function.__code__):
            reading = source_code.read(code)
            self.note(key, reading.text)
            self.names |= reading.names
            self.written |= reading.written
            variables = {name: function.__globals__[name] for name in reading.names if name in function.__globals__}
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # not yet assigned
                    variables[name] = cell.cell_contents
            parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
            variables |= {p.name: p.default for p in parameters if p.default is not p.empty}
            # Functions first: they add to the names by which settings objects are read.
            for name in sorted(variables.keys() - {"__class__"}, key=lambda n: (not callable(variables[n]), n)):
                self.named(name, variables[name], key, depth)
        elif hasattr(function, "__wrapped__"):
            self.visit(function.__wrapped__, key, depth)
        elif not code.co_filename.startswith(source_code.ONWARD):  # a recipe is known by its settings instead
            self.note(key, function.__name__)

    def methods(self, kind: Any, key: str, depth: int, every: bool) -> None:
        """The user's methods of a class: all but the constructor, or those that the code seen so far names."""
        own = [vars(base) for base in getattr(kind, "__mro__", ()) if source_code.is_users(base)]
        pending = [(name, getattr(v, "fget", getattr(v, "__func__", v))) for body in own for name, v in body.items()]
        while due := [
            entry
            for entry in pending
            if entry[0] in self.names or (every and entry[0] != "__init__" and isinstance(entry[1], FunctionType))
        ]:
            pending = [entry for entry in pending if all(entry is not other for other in due)]
            for name, member in due:
                self.named(name, member, key, depth)

    def instance(self, thing: Any, key: str, depth: int) -> None:
        kind: type = type(thing)
        attributes = getattr(thing, "__dict__", {})
        thing_is_module = isinstance(thing, nn.Module)
        if thing_is_module and hasattr(thing, "_orig_mod"):
            self.visit(thing._orig_mod, key, depth)
            return
        wanted = set()
        if kind.__module__.startswith("onward."):  # known by its settings, so that its code may change in a release
            self.visit(attributes.get("__wrapped__"), key, depth)
        else:
            self.note(key, kind.__name__)
            if source_code.is_users(kind):
                self.names |= {"__call__", "__getitem__", "__len__", "__iter__"}
                self.methods(kind, key, depth, every=thing_is_module)
            wanted = self.names | _changed_arguments(thing, attributes)
        if not thing_is_module and any("__getitem__" in vars(b) for b in _library_bases(kind) if b is not Dataset):
            # A library's code is not read, so whatever looks like data counts. Hugging Face keeps a hash of its own.
            holders = (Tensor, np.ndarray, list, tuple, Dataset)
            wanted |= {"_fingerprint", *(name for name, value in attributes.items() if isinstance(value, holders))}
        if thing_is_module:
            wanted -= {"training", *vars(nn.Module())}
            tensors = [*thing.named_parameters(recurse=False), *thing.named_buffers(recurse=False)]
            saved = [
                (n, tuple(t.shape), t.requires_grad) for n, t in tensors if n not in thing._non_persistent_buffers_set
            ]
            self.note(key, saved)
            self.seen |= {id(tensor): tensor for _, tensor in tensors}
        for name in sorted(wanted & attributes.keys() - _HARDWARE_ARGUMENTS):
            self.named(name, attributes[name], key, depth)
        for name, child in thing.named_children() if thing_is_module else ():
            self.note(key, name)
            self.visit(child, key, max(depth, 3))


def _changed_arguments(thing: Any, attributes: Mapping[str, Any]) -> set[str]:
    """The constructor arguments that a library's layer, transform or data set kept, where not the default."""
    if not (callable(thing) or isinstance(thing, Dataset | DataLoader | Sampler)):
        return set()
    defaults = _defaults(thing.__class__)
    simple = bool | int | float | str | None
    return {
        name
        for name, value in attributes.items()
        if name in defaults and not (isinstance(value, simple) and value == defaults[name])
    }


@functools.cache
def _library_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not source_code.is_users(base)]


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    constructors = [vars(base).get("__init__") for base in reversed(_library_bases(kind))]
    signatures = [inspect.signature(init) for init in constructors if isinstance(init, FunctionType)]
    return {name: p.default for signature in signatures for name, p in signature.parameters.items()}


def _is_path(text: str) -> bool:
    return os.sep in text and len(text) < 1024 and os.path.isdir(Path(text).parent)  # noqa: PTH112 (never raises)


def _spread(length: int, most: int = _MAX_ITEMS) -> Sequence[int]:
    return list(range(length)) if length <= most else np.linspace(0, length - 1, most).astype(int).tolist()
