"""Dynamic loss scaling for fp16."""

import torch
from torch import Tensor


class LossScale:
    """`GradScaler`'s rule and constants, in tensors that compile into the step."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), 2.0**16, device=device)
        self.streak = torch.zeros((), device=device)

    def update(self, ok: Tensor) -> None:
        streak = (self.streak + 1) * ok
        grown = streak >= 2000
        self.scale.copy_((self.scale * torch.where(ok, 1.0 + grown, 0.5)).clamp(2.0**-14, 2.0**24))
        self.streak.copy_(streak * ~grown)
