"""Muon (Jordan et al., 2024) for convolution kernels, and AdamW for the rest. It is for runs of few steps.

torch's own takes only matrices, and works in bfloat16, which most CPUs emulate slowly.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_NARROWEST = 16  # the first and last layers are left to AdamW
_QUINTIC, _ROUNDS = (3.4445, -4.775, 2.0315), 5
_ADAMS_SIZE = 0.2  # the usual root mean square of its steps, so that one rate serves both


def orthogonalised(matrix: Tensor) -> Tensor:
    """With every singular value near 1, by the Newton-Schulz iteration."""
    x, (linear, cubic, quintic) = matrix / matrix.norm().clamp(min=1e-20), _QUINTIC
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.AdamW):
    def __init__(self, params: Iterable[Tensor], lr: float, betas: tuple[float, float], weight_decay: float) -> None:
        super().__init__(params, lr, betas, eps=1e-12, weight_decay=weight_decay, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        (group,) = self.param_groups
        for kernel in group["params"]:
            if kernel.ndim == 4 and min(kernel.shape[:2]) >= _NARROWEST and kernel.grad is not None:
                if not (slots := self.state[kernel]):  # AdamW will not load a state that has no step
                    slots.update(step=kernel.new_ones(()), momentum=torch.zeros_like(kernel))
                momentum = slots["momentum"].lerp_(kernel.grad, 1 - group["betas"][0])
                ahead = kernel.grad.lerp(momentum, group["betas"][0]).permute(0, 2, 3, 1)
                change = orthogonalised(ahead.flatten(1))
                size = group["lr"] * _ADAMS_SIZE * max(change.shape) ** 0.5
                kernel.mul_(1 - group["lr"] * group["weight_decay"])
                kernel.sub_(change.view(ahead.shape).permute(0, 3, 1, 2), alpha=size)
                kernel.grad = None  # so AdamW passes over it
        super().step()
        return loss
