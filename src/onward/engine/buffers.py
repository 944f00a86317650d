"""Undoing what a pass did to buffers: one NaN batch poisons batch-norm statistics for good."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from onward.cluster.world import flattened

Snapshot = list[tuple[dict[str, Any], str, Tensor]]


class Buffers:
    """The checkpointed tensors that no optimizer moves. They are looked up each time, since modules may rebind them."""

    def __init__(self, state: dict[str, Any], without: Collection[nn.Module] = ()) -> None:
        modules = [entry for entry in state.values() if isinstance(entry, nn.Module) and entry not in without]
        self.places: list[tuple[dict[str, Any], str]] = [
            (layer._buffers, name)
            for layer in dict.fromkeys(layer for module in modules for layer in module.modules())
            for name in layer._buffers
            if name not in layer._non_persistent_buffers_set
        ]
        self.places += [(state, name) for name, v in state.items() if isinstance(v, Tensor) and not v.requires_grad]

    def tensors(self) -> list[Tensor]:
        return [owner[name] for owner, name in self.places if owner[name] is not None]

    def snapshot(self) -> Snapshot:
        if not self.places:
            return []
        # Sorted, since a multi-tensor kernel is quick only on a list of one type.
        kinds: dict[torch.dtype, Snapshot] = {}
        for owner, name in self.places:
            if owner[name] is not None:
                kinds.setdefault(owner[name].dtype, []).append((owner, name, torch.empty_like(owner[name])))
        with torch.no_grad():
            for kind in kinds.values():
                torch._foreach_copy_([copy for _, _, copy in kind], [owner[name] for owner, name, _ in kind])
        return [entry for kind in kinds.values() for entry in kind]


def restore(snapshot: Snapshot) -> None:
    for owner, name, saved in snapshot:
        if owner[name].shape == saved.shape:
            owner[name].detach().copy_(saved)
        else:
            owner[name] = saved.clone()


def restore_unless(snapshot: Snapshot, ok: Tensor) -> None:
    """A verdict that lies on a GPU is applied there, without waiting for it."""
    if not ok.is_cpu:
        _choose(snapshot, lambda _: ok)
    elif not ok:
        restore(snapshot)


def restore_where_not_finite(snapshot: Snapshot) -> None:
    _choose(snapshot, torch.isfinite)


def _choose(snapshot: Snapshot, keep: Callable[[Tensor], Tensor]) -> None:
    pairs = [(owner[name], saved) for owner, name, saved in snapshot if owner[name].shape == saved.shape]
    for now, then in zip(flattened([now for now, _ in pairs]), flattened([then for _, then in pairs]), strict=True):
        torch.where(keep(now), now, then, out=now)
