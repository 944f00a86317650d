"""From whatever a loss returns to named terms, and from terms to the number that is differentiated."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onward.errors import OnwardError
from onward.measures import Mean, divide


class Term(NamedTuple):
    total: Tensor
    count: Tensor | float | None  # type: ignore[assignment]  # None for a plain scalar, until `with_share`
    weight: Tensor | float | None  # None for a term that is only logged


Terms = dict[str, Term]


def takes_step(function: Callable[..., Any]) -> bool:
    """Whether a loss has a third parameter for the step. One with a default is the user's own, unless it is `step`."""
    function = inspect.unwrap(function)
    signature = inspect.signature(getattr(function, "forward", function))
    positional = [p for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(positional) < 2 and not any(p.kind == p.VAR_POSITIONAL for p in signature.parameters.values()):
        name = getattr(function, "__name__", type(function).__name__)
        raise OnwardError(f"{name}{signature} must take the model or state, then the batch.")
    return len(positional) > 2 and (positional[2].default is inspect.Parameter.empty or positional[2].name == "step")


def as_terms(result: Any, device: torch.device) -> Terms:
    named = result if isinstance(result, Mapping) else {"loss": result}
    terms = {}
    for name, value in named.items():
        mean = value if isinstance(value, Mean) else Mean(_scalar(name, value, device))
        weight = mean.weight
        if weight is None and mean.total.requires_grad and not mean.total.ndim:
            if name != "loss" and "loss" in named:
                raise OnwardError(
                    f"The loss returned a term 'loss' and another, {name!r}, with a gradient. If {name!r} is already "
                    "part of 'loss', detach it so that it is only logged; to add it, return Mean(..., weight=1)."
                )
            weight = 1.0
        if weight is None or (not isinstance(weight, Tensor) and weight == 0):
            terms[name] = Term(mean.total.detach(), mean.count, None)
        elif mean.total.ndim:
            raise OnwardError(f"The term {name!r} keeps dimensions, so it cannot be part of the loss. Drop its weight.")
        else:
            terms[name] = Term(mean.total, mean.count, weight)
    return terms


def _scalar(name: str, value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        if value.numel() == 1:
            return value.reshape(()).to(device)
        raise OnwardError(f"The term {name!r} has shape {tuple(value.shape)}. Wrap it in onward.Mean to average it.")
    if hasattr(value, "__float__"):
        return torch.full((), float(value), device=device)
    raise OnwardError(
        f"The loss returned {type(value).__name__} for {name!r}. Return an onward.Mean, a scalar or a dict of them."
    )


def with_share(terms: Terms, share: float) -> Terms:
    """A plain scalar tells no count, so it is weighted by its piece's share of the batch. A share of 0 voids all."""
    shared = {}
    for name, (total, count, weight) in terms.items():
        if count is None or not share:
            total, count = total if share == 1 else total * share, share
        shared[name] = Term(total, count, weight)
    return shared


def added(sums: Terms, terms: Terms) -> Terms:
    """The terms of one more piece added to those of the earlier pieces, without their graphs."""
    result = dict(sums)
    for name, (total, count, weight) in terms.items():
        total, weight = total.detach(), weight.detach() if isinstance(weight, Tensor) else weight
        if name in sums:
            total, count = sums[name].total + total, sums[name].count + count  # type: ignore[operator]
            weight = sums[name].weight if weight is None else weight
        result[name] = Term(total, count, weight)
    return result


def total_name(names: Collection[str], trained: Collection[str]) -> str:
    """What the weighted sum is called in the log."""
    return "total" if "loss" in names and list(trained) != ["loss"] else "loss"


def objective(terms: Terms, counts: Mapping[str, Any] | None = None) -> Tensor | None:
    """The weighted sum of the trained terms, each divided by its own count or by the given one."""
    loss = None
    for name, (total, count, weight) in terms.items():
        if weight is not None:
            mean = divide(total, count if counts is None else counts.get(name, 1))  # type: ignore[arg-type]
            mean = mean if isinstance(weight, float) and weight == 1 else mean * weight
            loss = mean if loss is None else loss + mean
    return loss
