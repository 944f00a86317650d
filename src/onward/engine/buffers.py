"""Undoing what a forward pass did to buffers: one NaN batch poisons batch-norm statistics for good."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

Snapshot = list[tuple[dict[str, Any], str, Tensor]]


class Buffers:
    """The checkpointed tensors that no optimizer moves. They are looked up each time, since modules may rebind them."""

    def __init__(self, state: dict[str, Any]) -> None:
        modules = {part for entry in state.values() if isinstance(entry, nn.Module) for part in entry.modules()}
        self.places: list[tuple[dict[str, Any], str]] = [
            (module._buffers, name)
            for module in modules
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        ]
        self.places += [(state, name) for name, v in state.items() if isinstance(v, Tensor) and not v.requires_grad]

    def snapshot(self) -> Snapshot:
        places = [(owner, name) for owner, name in self.places if owner[name] is not None]
        if not places:
            return []
        tensors = [owner[name].detach() for owner, name in places]
        copies = [torch.empty_like(tensor) for tensor in tensors]
        for targets, sources in _by_dtype(zip(copies, tensors, strict=True)):
            torch._foreach_copy_(targets, sources)
        return [(owner, name, copy) for (owner, name), copy in zip(places, copies, strict=True)]

    @staticmethod
    def restore(snapshot: Snapshot, unless: Tensor | None = None) -> None:
        """Go back to a snapshot. A condition that lies on a GPU is applied there, without waiting for it."""
        if unless is None or unless.is_cpu:
            for owner, name, saved in snapshot if not unless else ():
                if owner[name].shape == saved.shape:
                    owner[name].detach().copy_(saved)
                else:
                    owner[name] = saved.clone()
            return
        pairs = ((owner[name].detach(), saved) for owner, name, saved in snapshot if owner[name].shape == saved.shape)
        for current, earlier in _by_dtype(pairs):
            now, then = (torch.cat([tensor.reshape(-1) for tensor in tensors]) for tensors in (current, earlier))
            chosen = torch.where(unless, now, then).split([tensor.numel() for tensor in current])
            torch._foreach_copy_(current, [part.view_as(like) for part, like in zip(chosen, current, strict=True)])


def _by_dtype(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    """Multi-tensor kernels take their fast path only on lists of one type."""
    groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for first, second in pairs:
        firsts, seconds = groups.setdefault(first.dtype, ([], []))
        firsts.append(first)
        seconds.append(second)
    return groups.values()
