"""BertAdam and its schedule."""

from typing import Any

import torch
from torch import nn

from onward.recipes.uda.config import Optimizer

_LONG_AGO = 2.0**24  # a count at which 0.999 to its power is 0, and float32 stops counting


def build(model: nn.Module, settings: Optimizer, lr: float, embedding_lr: float | None = None) -> torch.optim.AdamW:
    """BertAdam is AdamW without bias correction. That correction fades as the count of steps grows, so an AdamW whose
    count starts high is BertAdam, with torch's fused kernels and the engine's compiled step.
    """
    tables = [layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)]
    words = [max(tables, key=len)] if embedding_lr else []
    others = [parameter for parameter in model.parameters() if all(parameter is not table for table in words)]
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in others if parameter.ndim > 1]},
        {"params": [parameter for parameter in others if parameter.ndim < 2], "weight_decay": 0.0},
        *[{"params": words, "lr": embedding_lr}] * len(words),
    ]
    optimizer = torch.optim.AdamW(groups, lr, eps=1e-6, weight_decay=settings.weight_decay)
    for parameter in model.parameters() if settings.kind == "bert_adam" else ():
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(_LONG_AGO), **moments}
    return optimizer


def rate(fraction: float, warmup: float) -> float:
    """It rises from 0, and on the last step of the warm-up drops to the line that falls from 1 to 0."""
    return fraction / warmup if fraction < warmup else 1 - fraction
