"""`sync_every`: processes train alone, and now and then meet at their average, with block momentum."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.cluster.world import World

#: The published block momentum by number of processes. One process has nothing to make up for.
_MOMENTUM = {1: 0.0, 2: 0.65, 4: 0.75, 8: 0.875, 12: 0.8875, 16: 0.9}


class Synchronizer:
    def __init__(self, trained: Sequence[Tensor], world: World, momentum: float | None) -> None:
        self.trained, self.world = [parameter.detach() for parameter in trained], world
        published = float(np.interp(world.size, list(_MOMENTUM), list(_MOMENTUM.values())))
        self.momentum = published if momentum is None else momentum
        self.shared = [parameter.clone() for parameter in self.trained]
        self.velocity = [torch.zeros_like(parameter) for parameter in self.trained]

    def meet(self, others: Sequence[Tensor]) -> None:
        """m′ = ηm + (θ̄ − g) and g′ = g − ηm + (1 + η)m′, which is θ̄ + ηm′. All go on from g′.

        The `others`, such as batch-norm statistics and an EMA, are only averaged: momentum could make a variance
        negative.
        """
        self.world.average([*self.trained, *(tensor for tensor in others if tensor.is_floating_point())])
        self.world.copy_leaders([tensor for tensor in others if not tensor.is_floating_point()])
        for parameter, shared, velocity in zip(self.trained, self.shared, self.velocity, strict=True):
            velocity.mul_(self.momentum).add_(parameter - shared)
            shared.copy_(parameter.add_(velocity, alpha=self.momentum))

    def state_dict(self) -> dict[str, Any]:
        return {"shared": self.shared, "velocity": self.velocity}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensors in self.state_dict().items():
            for tensor, saved in zip(tensors, state[name], strict=False):  # a longer run may have more stages
                tensor.copy_(saved)
