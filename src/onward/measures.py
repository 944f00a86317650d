"""What a loss or an evaluation returns: sums that add up over the pieces of a batch."""

import math

import torch
from torch import Tensor

from onward.errors import OnwardError


class Mean:
    """The mean of `values` over the whole global batch, however the batch is split.

    Args:
        values: Unreduced values, such as one loss per sample, token or pixel.
        mask: Which values count (bool), or how much each counts (float). It has as many dimensions as `values`, may
            depend on the forward pass, and carries no gradient. If nothing counts, the mean is 0.
        weight: The term's factor in the loss: a number or a schedule value. 0 only logs the term. Left out, it is 1
            for values that have a gradient and 0 for others.
        count: These samples' part of the denominator, where that is not the number of values that count.
        keep: How many trailing dimensions are not averaged, for a statistic such as a mean feature vector.
    """

    def __init__(
        self,
        values: Tensor,
        mask: Tensor | None = None,
        weight: float | Tensor | None = None,
        *,
        count: Tensor | float | None = None,
        keep: int = 0,
    ) -> None:
        if not isinstance(values, Tensor):
            raise OnwardError(f"Mean takes a tensor of values, not {type(values).__name__}.")
        # Half-precision sums overflow, and lose the small terms first.
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        averaged = values.shape[: values.ndim - keep]
        counted: Tensor | float | None = math.prod(averaged) if averaged else None
        if mask is not None:
            if mask.ndim != len(averaged) or any(m != 1 and m != v for m, v in zip(mask.shape, averaged, strict=True)):
                raise OnwardError(
                    f"Mean got a mask of shape {tuple(mask.shape)} for values of shape {tuple(averaged)}. "
                    "Give it the same shape, or 1 where it should be repeated."
                )
            mask = mask.detach().expand(averaged)
            counted = mask.sum(dtype=values.dtype)
            mask = mask.reshape(*averaged, *[1] * keep) if keep else mask
            # Multiplying by zero would leave a masked NaN in the total.
            if mask.dtype == torch.bool:
                values = torch.where(mask, values, 0)
            else:
                values = torch.where(mask != 0, values, 0) * mask
        if count is not None:
            counted = count.detach().sum(dtype=values.dtype) if isinstance(count, Tensor) else count
        self.total = values.sum(tuple(range(len(averaged)))) if averaged else values
        self.count = counted  # None for a value that arrived already reduced
        self.weight = weight


class Sum:
    """A tensor that an evaluation adds up over all its batches, such as a confusion matrix."""

    def __init__(self, total: Tensor) -> None:
        self.total = total


def divide(total: Tensor, count: Tensor | float) -> Tensor:
    """`total / count`, where nothing counted divides by one."""
    return total / (torch.where(count > 0, count, 1) if isinstance(count, Tensor) else count or 1)
