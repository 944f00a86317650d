"""Muon (Jordan et al., 2024) for weight matrices, and AdamW for the rest. It is for runs of few steps.

torch's own takes no convolution kernels, and works in bfloat16, which most CPUs emulate slowly.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_NARROWEST = 16  # the first and last layers are left to AdamW
_QUINTIC, _ROUNDS = (3.4445, -4.775, 2.0315), 5
_ADAMS_SIZE = 0.2  # the usual root mean square of its steps, so that one rate serves both


def orthogonalised(matrices: Tensor) -> Tensor:
    """A batch of them, with every singular value near 1, by the Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x, (linear, cubic, quintic) = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20), _QUINTIC
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.AdamW):
    """A group's `ranks` says which tensors take Muon's steps: 4 for kernels, and 2 for matrices."""

    def __init__(self, params: Iterable[Any], lr: float, betas: tuple[float, float], weight_decay: float) -> None:
        super().__init__(params, lr, betas, eps=1e-12, weight_decay=weight_decay, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if weight.ndim in group.get("ranks", [4]) and min(weight.shape[:2]) >= _NARROWEST:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._step_alike(weights, group)
        super().step()
        return loss

    def _step_alike(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        aheads, beta = [], group["betas"][0]
        for weight in weights:
            if not (slots := self.state[weight]):  # AdamW will not load a state that has no step
                slots.update(step=weight.new_ones(()), momentum=torch.zeros_like(weight))
            assert weight.grad is not None
            aheads.append(weight.grad.lerp(slots["momentum"].lerp_(weight.grad, 1 - beta), beta).movedim(1, -1))
            weight.grad = None  # so AdamW passes over it
        changes = orthogonalised(torch.stack(aheads).flatten(2))
        size = group["lr"] * _ADAMS_SIZE * max(changes.shape[1:]) ** 0.5
        for weight, change in zip(weights, changes, strict=True):
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(change.reshape(aheads[0].shape).movedim(-1, 1), alpha=size)
