"""The named state of a run: moving it to the device, reading it out and filling it in."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onward.average import Average
from onward.engine.buffers import Buffers
from onward.errors import OnwardError
from onward.plan import State, Update
from onward.readers.weights import require_fit
from onward.run.fingerprint import sketch

LOOSE = "loose_parameters"


class Holdings:
    """The state of all stages, and any parameter that only an optimizer knows."""

    def __init__(
        self, states: Sequence[State], updates: Sequence[Update] = (), optimized: Sequence[Tensor] = ()
    ) -> None:
        self.entries: dict[str, Any] = {}
        for state in states:
            for name, entry in state.items():
                if not (isinstance(entry, Tensor) or hasattr(entry, "load_state_dict")):
                    raise OnwardError(
                        f"The state {name!r} is a {type(entry).__name__}, which cannot be saved. "
                        "Use a module, a tensor, or an object with state_dict and load_state_dict."
                    )
                if self.entries.setdefault(name, entry) is not entry:
                    raise OnwardError(f"Two stages use the name {name!r} for different objects. Rename one.")
        self.modules = [entry for entry in self.entries.values() if isinstance(entry, nn.Module)]
        self.parameters = {id(p): p for module in self.modules for p in module.parameters()}
        if any(nn.parameter.is_lazy(parameter) for parameter in self.parameters.values()):
            raise OnwardError("The model has lazy parameters. Call it on one batch before training, to size them.")
        held = {*self.parameters, *map(id, self.entries.values())}
        if loose := {id(p): p for p in optimized if id(p) not in held}:
            self.entries[LOOSE] = _Loose(list(loose.values()))

        self.averages = [u.change for u in updates if isinstance(u.change, Average)]
        names = {id(part): name for name, entry in self.entries.items() for part in _parts(entry)}
        if any(id(average.target) not in names for average in self.averages):
            raise OnwardError("The target of ema() is not in the stage's state, so it would not be saved. Add it.")
        self.main = next(iter(self.entries))
        averaged = (names[id(a.target)] for a in self.averages if a.source is self.entries[self.main])
        #: What `export` writes: the main model's average if it has one.
        self.preferred = next(averaged, self.main)

    @property
    def trained_modules(self) -> list[nn.Module]:
        return [module for module in self.modules if any(p.requires_grad for p in module.parameters())]

    def tensors(self) -> list[Tensor]:
        """Every saved tensor, once each, in an order that all processes share."""
        found = [p for module in self.modules for p in module.parameters()]
        return list(dict.fromkeys([*found, *self._bare(), *Buffers(self.entries).tensors()]))

    def changing(self) -> list[Tensor]:
        """The same without frozen parameters."""
        averaged = {p for average in self.averages for p in average.target.parameters()}
        return [t for t in self.tensors() if t.requires_grad or t in averaged or not isinstance(t, nn.Parameter)]

    def sketch(self) -> Any:
        """A cheap fingerprint of the weights' values. Averages are left out, as they begin at their source."""
        averaged = {t for a in self.averages for t in (*a.target.parameters(), *a.target.buffers())}
        return sketch([tensor for tensor in self.tensors() if tensor not in averaged])

    def _bare(self) -> list[Tensor]:
        loose = self.entries[LOOSE].tensors if LOOSE in self.entries else []
        return [*(entry for entry in self.entries.values() if isinstance(entry, Tensor)), *loose]

    def to(self, device: torch.device) -> None:
        for module in self.modules:
            module.to(device)
        for tensor in self._bare():
            tensor.data = tensor.data.to(device)

    def state_dict(self) -> dict[str, dict[str, Any]]:
        return {name: plain_state(entry) for name, entry in self.entries.items()}

    def load_state_dict(self, states: Mapping[str, Mapping[str, Any]], origin: object) -> None:
        """Fill the named entries, or none of them if any does not fit."""
        own = {name: plain_state(e) for name in states if isinstance(e := self.entries[name], nn.Module | Tensor)}
        require_fit(own, states, origin, "Build the model that wrote them.")
        for name, state in states.items():
            entry = self.entries[name]
            if isinstance(entry, Tensor):
                entry.detach().copy_(state["value"])
            elif isinstance(entry, nn.Module):
                full = entry.state_dict()  # has the keys of any torch.compile wrapper, and the modules' versions
                full.update({key: state[plain_key(key)] for key in full})
                entry.load_state_dict(full)
            else:
                entry.load_state_dict(state)

    def load_saved(self, saved: Mapping[str, Mapping[str, Any]], origin: object) -> None:
        """A checkpoint may also hold the entries of other stages."""
        self.load_state_dict({name: saved[name] for name in self.entries if name in saved}, origin)

    def start_averages(self, loaded: Sequence[str]) -> None:
        """An average begins at its source, unless weights of its own were loaded."""
        kept = {id(part) for name in loaded for part in _parts(self.entries[name])}
        for average in self.averages:
            if id(average.target) not in kept:
                average.target.load_state_dict(average.source.state_dict())

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode for all; afterwards each layer gets its own mode back, frozen ones included."""
        modes = [(part, part.training) for module in self.modules for part in module.modules()]
        for module in self.modules:
            module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for part, training in modes:
                part.training = training


class _Loose:
    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors

    def state_dict(self) -> dict[str, Tensor]:
        return {str(i): tensor.detach() for i, tensor in enumerate(self.tensors)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in self.state_dict().items():
            tensor.copy_(state[key])


def _parts(entry: Any) -> Iterator[Any]:
    return entry.modules() if isinstance(entry, nn.Module) else iter([entry])


def plain_key(key: str) -> str:
    return re.sub(r"(?<![^.])_orig_mod\.", "", key)


def plain_state(entry: Any) -> dict[str, Any]:
    """An entry's `state_dict`, with the keys that it would have without `torch.compile`."""
    if isinstance(entry, Tensor):
        return {"value": entry.detach()}
    state = entry.state_dict()
    return {plain_key(key): value for key, value in state.items()} if isinstance(entry, nn.Module) else state
