"""Fingerprints of the user's objects: models, data sets and functions, with the values that they read.

A fingerprint must change when the experiment does, and stay the same on another machine. So it follows what the user's
code names, leaves out what that code itself changes, and holds paths apart. No sample is loaded.
"""

import contextlib
import enum
import functools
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

from onward.run.likeness import Trace
from onward.run.source_code import ONWARD, is_users, read

_MAX_DEPTH, _MAX_OBJECTS, _MAX_ITEMS, _MAX_ELEMENTS = 12, 200_000, 1024, 2**24
_DEVICE = re.compile(r"(cpu|mps|cuda)(:\d+)?")
_NAMES_A_PATH = re.compile(r"root|path|dir|folder|file|data", re.IGNORECASE)
_HARDWARE_ARGUMENTS = {"num_workers", "pin_memory", "prefetch_factor", "persistent_workers", "timeout", "download"}
_ENTRY_POINTS = {"forward", "__call__", "__getitem__", "__len__", "__iter__"}
_MODULE_INTERNALS = set(vars(nn.Module()))
_SIMPLE = (bool, int, float, str, type(None))


def fingerprint(
    key: str, thing: Any, known: Iterable[Any] = (), names: set[str] | None = None, saved: bool = False
) -> dict[str, Any]:
    """A value for `key`, and one for `key.name` for each name that `thing` reads.

    Args:
        known: Objects that are described elsewhere.
        names: The attributes that count. Those that the code met on the way names are added to it.
        saved: Whether `thing` is checkpointed, so that the values of its weights are state and not settings.
    """
    walk = _Walk(key, known, set() if names is None else names, saved)
    walk.visit(thing, key, 0)
    return {name: trace.value() for name, trace in walk.traces.items()}


def sketch(tensors: Sequence[Tensor]) -> Any:
    """A fingerprint of the first values of each tensor."""
    trace = Trace()
    heads = [tensor.detach().flatten()[:1024].float().cpu() for tensor in tensors if not tensor.is_complex()]
    trace.add_values(torch.cat([torch.zeros(1, device="cpu"), *heads]))
    return trace.value()


class _Walk:
    def __init__(self, root: str, known: Iterable[Any], names: set[str], saved: bool) -> None:
        self.root, self.names, self.saved = root, names, saved
        self.traces = {root: Trace()}
        self.seen = {id(thing): thing for thing in known}  # holds each object, so that its id is not used again
        self.written: set[str] = set()

    def trace(self, key: str) -> Trace:
        return self.traces.get(key) or self.traces.setdefault(key, Trace())

    def note(self, key: str, *tokens: Any) -> None:
        self.trace(key).tokens.extend(tokens)

    def visit(self, thing: Any, key: str, depth: int, listed: bool = False) -> None:
        if thing is None or isinstance(thing, bool | int | float | np.generic):
            self.note(key, thing.item() if isinstance(thing, np.generic) else thing)
        elif isinstance(thing, str | PurePath):
            self.text(thing, key, listed)
        elif isinstance(thing, bytes | range | slice | enum.Enum | torch.dtype):
            self.note(key, repr(thing))
        elif isinstance(thing, torch.device | Optimizer | torch.Generator):
            pass
        elif isinstance(thing, tuple):  # whether two equal tuples are one object is up to the interpreter
            self.container(thing, key, depth, listed)
        elif isinstance(thing, ModuleType):
            self.package(thing, key, depth)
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
                self.methods(thing, key, depth, {"__init__", "backward", *_ENTRY_POINTS})
            elif hasattr(type(thing), "to_numpy") and hasattr(type(thing), "iloc"):
                self.visit(thing.iloc[_spread(len(thing))].to_numpy().tolist(), key, depth + 1)
            elif isinstance(thing, nn.Module):
                self.module(thing, key, depth)
            else:
                self.instance(thing, key, depth)

    def named(self, name: str, thing: Any, key: str, depth: int) -> None:
        """What the root reads gets a key of its own, so that a refusal can name it."""
        if isinstance(thing, str) and _NAMES_A_PATH.search(name) and thing and os.path.exists(thing):  # noqa: PTH110
            thing = Path(thing)
        own_key = key == self.root and depth < 3 and not (callable(thing) or isinstance(thing, Dataset | ModuleType))
        self.visit(thing, f"{key}.{name}" if own_key else key, depth + 1)

    def attributes(self, owner: Mapping[str, Any], wanted: Iterable[str], key: str, depth: int) -> None:
        # Functions first: they add to the names by which settings objects are read.
        for name in sorted(owner.keys() & wanted, key=lambda name: (not callable(owner[name]), name)):
            if f".{name}" not in self.written and name not in _HARDWARE_ARGUMENTS:
                self.named(name, owner[name], key, depth)

    def text(self, text: str | PurePath, key: str, listed: bool) -> None:
        if isinstance(text, str) and not _is_path(text):
            if not _DEVICE.fullmatch(text):
                self.note(key, text)
        elif listed:  # one of many files: the data, wherever it is mounted
            self.note(key, Path(text).name, os.path.isfile(text) and Path(text).stat().st_size)  # noqa: PTH113
        else:
            self.trace(key).paths.append(Path(text))

    def array(self, array: Any, key: str, depth: int, most: int = _MAX_ELEMENTS) -> None:
        self.note(key, tuple(array.shape), str(array.dtype))
        if getattr(array, "layout", torch.strided) != torch.strided or getattr(array, "is_meta", False):
            return
        if (count := math.prod(array.shape)) > most:
            array = array[_spread(len(array), min(_MAX_ITEMS, max(1, most * len(array) // count)))]
        if isinstance(array, np.ndarray) and array.dtype.kind not in "biuf":
            self.container(array.ravel()[_spread(array.size)].tolist(), key, depth, listed=True)
        elif isinstance(array, np.ndarray):
            self.trace(key).add_values(torch.from_numpy(np.array(array, array.dtype.newbyteorder("="))))
        else:
            self.trace(key).add_values(array)

    def container(self, items: Any, key: str, depth: int, listed: bool) -> None:
        if isinstance(items, Mapping):
            # Of a dict of settings, only the entries that the code names matter. Columns of data always do.
            if any(isinstance(name, str) and name in self.names for name in items):
                columns = {name for name, value in items.items() if isinstance(name, str) and _is_column(value)}
                self.attributes(items, self.names | columns, key, depth)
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

    def package(self, module: ModuleType, key: str, depth: int) -> None:
        """As in `losses.focal(...)`. Each function that reaches the module may name other parts of it."""
        if depth < _MAX_DEPTH and is_users(module):
            for name in sorted(self.names & vars(module).keys()):
                if f"{module.__name__}.{name}" not in self.written:
                    self.written.add(f"{module.__name__}.{name}")
                    self.attributes(vars(module), [name], key, depth)

    def function(self, function: Any, key: str, depth: int) -> None:
        if isinstance(function, functools.partial):
            self.visit(function.func, key, depth)
            self.visit(function.args, key, depth + 1)
            self.attributes(function.keywords, function.keywords, key, depth)
        elif isinstance(function, MethodType):
            self.visit(function.__func__, key, depth)
            if isinstance(function.__func__, FunctionType) and is_users(function.__func__.__code__):
                self.visit(function.__self__, key, depth)
        elif is_users(code := function.__code__):
            reading = read(code)
            self.note(key, reading.text)
            self.names |= reading.names
            self.written |= reading.written if code.co_name != "__init__" else set()
            variables = {name: function.__globals__[name] for name in reading.names if name in function.__globals__}
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # not yet assigned
                    variables[name] = cell.cell_contents
            parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
            variables |= {p.name: p.default for p in parameters if p.default is not p.empty}
            self.attributes(variables, variables.keys() - self.written - {"__class__"}, key, depth)
        elif hasattr(function, "__wrapped__"):
            self.visit(function.__wrapped__, key, depth)
        elif not code.co_filename.startswith(ONWARD):  # a recipe is known by its settings instead
            self.note(key, function.__name__)

    def methods(self, kind: Any, key: str, depth: int, entries: set[str]) -> None:
        """The user's members of a class that can be reached: from `entries`, by name, or as a library's overrides."""
        bases = getattr(kind, "__mro__", ())
        inherited: set[str] = set()
        if nn.Module in bases or Dataset in bases:
            inherited = {name for base in _library_bases(kind) for name in vars(base) if not name.startswith("__")}
        pending = [
            (name, getattr(member, "fget", getattr(member, "__func__", member)))
            for base in filter(is_users, bases)
            for name, member in vars(base).items()
        ]
        while due := [entry for entry in pending if entry[0] in self.names | entries | inherited]:
            pending = [entry for entry in pending if all(entry is not other for other in due)]
            for name, member in due:
                self.attributes({name: member}, [name], key, depth)

    def instance(self, thing: Any, key: str, depth: int) -> None:
        kind: type = type(thing)
        attributes, wanted = getattr(thing, "__dict__", {}), set()
        if kind.__module__.startswith("onward."):  # known by its settings, so that its code may change in a release
            if "__wrapped__" in attributes:
                self.visit(attributes["__wrapped__"], key, depth)
        else:
            self.note(key, kind.__name__)
            self.methods(kind, key, depth, _ENTRY_POINTS)
            wanted = self.names | _library_settings(thing, attributes)
        indexed = any("__getitem__" in vars(base) for base in _library_bases(kind) if base is not Dataset)
        if indexed and not isinstance(thing, nn.Module):
            # A library's code is not read, so whatever looks like data counts. Hugging Face keeps a hash of its own.
            holders = (Tensor, np.ndarray, list, tuple, Dataset)
            wanted |= {"_fingerprint", *(name for name, value in attributes.items() if isinstance(value, holders))}
        self.attributes(attributes, wanted - _MODULE_INTERNALS, key, depth)

    def module(self, module: nn.Module, key: str, depth: int) -> None:
        if "_orig_mod" in module._modules:
            self.visit(module._orig_mod, key, depth)
            return
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if name in module._non_persistent_buffers_set and type(module).__module__.startswith("onward."):
                continue
            self.note(key, name, tuple(tensor.shape), tensor.requires_grad)
            # Class weights are settings, and so is whatever no checkpoint will overwrite, such as a teacher.
            is_setting = isinstance(module, nn.modules.loss._Loss) and not tensor.requires_grad
            fixed = is_setting or not self.saved or name in module._non_persistent_buffers_set
            if fixed and id(tensor) not in self.seen and f".{name}" not in self.written:
                self.array(tensor, key, depth, most=2**16)
            self.seen[id(tensor)] = tensor
            self.hooks(tensor._backward_hooks, key, depth)
        self.note(f"{self.root}.training" if self.saved else key, module.training, "")
        self.hooks({**module._forward_pre_hooks, **module._forward_hooks, **module._backward_hooks}, key, depth)
        self.instance(module, key, depth)
        for name, child in module.named_children():
            self.note(key, name)
            self.visit(child, key, max(depth, 3))

    def hooks(self, hooks: Mapping[Any, Any] | None, key: str, depth: int) -> None:
        for hook in (hooks or {}).values():
            if isinstance(hook, FunctionType) and is_users(hook.__code__):
                self.visit(hook, key, max(depth, 3))


def _library_settings(thing: Any, attributes: Mapping[str, Any]) -> set[str]:
    """What a library's layer, transform or data set keeps of its constructor's arguments, where not the default."""
    if not (callable(thing) or isinstance(thing, Dataset | DataLoader | Sampler)):
        return set()
    defaults = _defaults(thing.__class__)
    kept = {n for n, v in attributes.items() if n in defaults and not (isinstance(v, _SIMPLE) and v == defaults[n])}
    if isinstance(thing, nn.Module) and "config" in defaults:  # they copy what they use of it to attributes
        kept |= {name for name, value in attributes.items() if isinstance(value, int | float) and name[0] != "_"}
    return kept


@functools.cache
def _library_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not is_users(base)]


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    constructors = [vars(base).get("__init__") for base in reversed(_library_bases(kind))]
    signatures = [inspect.signature(init) for init in constructors if isinstance(init, FunctionType)]
    return {name: p.default for signature in signatures for name, p in signature.parameters.items()}


def _is_column(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) or (isinstance(value, list) and len(value) > 16)


def _is_path(text: str) -> bool:
    return os.sep in text and len(text) < 1024 and os.path.isdir(Path(text).parent)  # noqa: PTH112 (never raises)


def _spread(length: int, most: int = _MAX_ITEMS) -> Sequence[int]:
    return list(range(length)) if length <= most else np.linspace(0, length - 1, most).astype(int).tolist()
