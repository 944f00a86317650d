"""The objective: annealed cross-entropy on the labels, and consistency under augmentation on the rest."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onward import Mean
from onward.recipes.uda import bert, encoder
from onward.recipes.uda.config import Method


def annealing_threshold(schedule: str | None, fraction: float, classes: int) -> float:
    """η. A labelled text whose own class is more probable than this is dropped."""
    rise = {"linear": fraction, "log": -math.expm1(-5 * fraction), "exp": math.exp(5 * (fraction - 1))}
    return 1 / classes + rise[schedule] * (1 - 1 / classes) if schedule else math.inf


def unlearnt(logits: Tensor, labels: Tensor, threshold: Tensor | float) -> Tensor:
    # Written so that a NaN is kept: the engine then sees it, and skips the step.
    return ~(logits.detach().softmax(1).gather(1, labels[:, None])[:, 0] > threshold)


def confident(original: Tensor, method: Method) -> Tensor:
    return ~(original.softmax(1).amax(1) <= (method.confidence or 0))


def terms(
    labelled: Tensor, labels: Tensor, kept: Tensor, original: Tensor, augmented: Tensor, method: Method
) -> dict[str, Mean]:
    """From logits. The first term is divided by the kept texts of the whole batch, the second by all its pairs."""
    original = original.detach()
    target = (original / (method.temperature or 1)).log_softmax(1)
    divergence = (target.exp() * (target - augmented.log_softmax(1))).sum(1)
    counted = confident(original, method)
    return {
        "supervised": Mean(F.cross_entropy(labelled, labels, reduction="none"), kept, 1.0),
        "consistency": Mean(divergence, counted, method.weight, count=len(original)),
        "labelled_kept": Mean(kept),
        "unlabelled_kept": Mean(counted),
    }


def uda(model: nn.Module, method: Method, batch: dict[str, Any], threshold: Tensor) -> dict[str, Mean]:
    """Two passes. The first has no gradient, and tells which texts the second can leave out."""
    inputs, labels, seeds = batch["labelled"]
    originals, augmented, original_seeds, augmented_seeds = batch["unlabelled"]
    size = len(labels)
    # A labelled text can be judged beforehand only if the second pass would give it the same dropout.
    judged = size if method.tsa and isinstance(model, bert.Bert) and bert.shapes_may_vary(inputs) else 0
    with torch.no_grad():
        first = encoder.logits(
            model, torch.cat([inputs[:judged], originals]), torch.cat([seeds[:judged], original_seeds])
        )
    kept = unlearnt(first[:size], labels, threshold) if judged else torch.ones_like(labels, dtype=torch.bool)
    needed = torch.cat([kept, confident(first[judged:], method)])
    second = encoder.logits(model, torch.cat([inputs, augmented]), torch.cat([seeds, augmented_seeds]), needed)
    kept = kept if judged else unlearnt(second[:size], labels, threshold)
    return terms(second[:size], labels, kept, first[judged:], second[size:], method)
