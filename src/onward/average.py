"""The exponential moving average of a model, as an `Update`."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from onward.errors import OnwardError
from onward.plan import State, Step, Update


@dataclass(eq=False)
class Average:
    source: nn.Module
    target: nn.Module
    decay: float | None
    half_life: float | None
    rampup: float | None
    buffers: Literal["copy", "average"]

    def __call__(self, state: State, means: dict[str, Tensor], step: Step[Tensor]) -> None:
        # Logarithms keep 1 − decay exact in float32 even when decay is 0.99999.
        halving = math.log(0.5) * step.batch_size
        steady = halving / self.half_life if self.half_life else math.log(self.decay or 1e-30)
        log_decay = torch.full_like(step.fraction, steady)
        if self.rampup:
            log_decay = torch.minimum(log_decay, halving / (self.rampup * step.samples))
        rate = -torch.expm1(log_decay)
        for averaged, pairs in (
            (True, zip(self.target.parameters(), self.source.parameters(), strict=True)),
            (self.buffers == "average", zip(self.target.buffers(), self.source.buffers(), strict=True)),
        ):
            for target, source in pairs:
                if averaged and (target.is_floating_point() or target.is_complex()):
                    target.lerp_(source.to(target.dtype), rate.to(target.dtype))
                else:
                    target.copy_(source)


def ema(
    source: nn.Module,
    target: nn.Module,
    *,
    decay: float | None = None,
    half_life: float | None = None,
    rampup: float | None = None,
    buffers: Literal["copy", "average"] = "copy",
) -> Update:
    """Keep `target`, a copy of `source`, at the moving average of its weights. Both belong in the stage's state.

    Args:
        decay: The share of the average that each step keeps. 0.999 unless this or `half_life` is given.
        half_life: The same in samples, which keeps its meaning when the batch size changes.
        rampup: Limit the half-life to this fraction of the samples seen, so that the first weights fade quickly.
        buffers: Whether buffers, such as batch-norm statistics, are copied or averaged.
    """
    if decay is not None and half_life is not None:
        raise OnwardError("ema takes decay or half_life, not both.")
    if decay is None and half_life is None:
        decay = 0.999
    if decay is not None and not 0 <= decay < 1:
        raise OnwardError(f"ema: decay must be at least 0 and below 1, not {decay}. Give samples as half_life.")
    if any(value is not None and value <= 0 for value in (half_life, rampup)):
        raise OnwardError("ema: half_life and rampup must be above 0.")
    if buffers not in ("copy", "average"):
        raise OnwardError(f"ema: buffers must be 'copy' or 'average', not {buffers!r}.")
    if source is target or [p.shape for p in source.parameters()] != [p.shape for p in target.parameters()]:
        raise OnwardError("ema: the target must be a separate copy of the source. Make it with copy.deepcopy.")
    if any(p.dtype in (torch.bfloat16, torch.float16) and p.requires_grad for p in source.parameters()) and any(
        p.dtype in (torch.bfloat16, torch.float16) for p in target.parameters()
    ):
        raise OnwardError(
            "ema: a half-precision average rounds its changes away. Keep it in float32; set precision=bf16."
        )
    return Update(Average(source, target.requires_grad_(False), decay, half_life, rampup, buffers))
