"""Adam as the method sets it up."""

import math

import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

from onward.recipes.stylegan.config import Optimizer

_EPSILON = 1e-8


class Decay(ExponentialLR):
    """Also moves ε to before the bias correction, where it weighs more in the first steps."""

    def __init__(self, optimizer: torch.optim.Adam, gamma: float, early_epsilon: bool) -> None:
        self.early_epsilon = early_epsilon
        super().__init__(optimizer, gamma)

    def step(self, epoch: int | None = None) -> None:
        super().step()
        for group in self.optimizer.param_groups if self.early_epsilon else ():
            group["eps"] = _EPSILON / math.sqrt(1 - group["betas"][1] ** (self.last_epoch + 1))


def adam(
    model: nn.Module, lr: float, settings: Optimizer, *, lazy_every: int | None = None, decay: float = 1
) -> tuple[torch.optim.Adam, Decay]:
    """A penalty that takes a step of its own every so many steps makes all steps a little shorter."""
    share = lazy_every / (lazy_every + 1) if lazy_every else 1
    first, second = (beta**share for beta in settings.betas)
    optimizer = torch.optim.Adam(model.parameters(), lr * share, (first, second), _EPSILON)
    return optimizer, Decay(optimizer, decay, settings.early_epsilon)
