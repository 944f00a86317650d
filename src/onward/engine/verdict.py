"""From a phase's terms and gradient norm to whether it steps, and to what it logs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from onward.engine.terms import Terms, objective, total_name
from onward.errors import OnwardError
from onward.measures import divide

_FEW = 16


class Report(NamedTuple):
    """What a phase did. `row` holds the total of each name, then the count of each, then whether it stepped."""

    names: tuple[str, ...]
    trained: tuple[str, ...]
    row: Tensor
    ok: Tensor
    means: dict[str, Tensor]


def norm_of(gradients: list[Tensor]) -> Tensor:
    if not gradients:
        raise OnwardError(
            "The loss has no gradient for any parameter of its optimizer. Look for .item(), .detach(), no_grad or "
            "weight=0 in the loss, and check that the optimizer was built on this model's parameters."
        )
    if torch.compiler.is_compiling() and len(gradients) <= _FEW:  # one kernel, in place of a call for each
        return torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients]).norm()
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))


def judge(
    terms: Terms, norm: Tensor, factor: Any, scale: Tensor | None, clip: float | None, wants_means: bool
) -> tuple[Report, Any]:
    """The report, and the factor for the gradients: the given one, with loss scaling undone and clipping added."""
    loss = objective(terms)
    assert loss is not None  # there are gradients
    if scale is not None:
        factor = (1 if factor is None else factor) / scale
    norm = norm if factor is None else norm * factor
    ok = (norm + loss).abs() < torch.inf
    if clip is not None:
        clipping = (clip / (norm + 1e-6)).clamp(max=1)
        factor = clipping if factor is None else factor * clipping

    trained = tuple(name for name, term in terms.items() if term.weight is not None)
    logged: dict[str, tuple[Tensor, Any]] = {total_name(terms, trained): (loss, 1)}
    logged.update({name: (term.total, term.count) for name, term in terms.items() if not term.total.ndim})
    logged["grad_norm"] = (norm, 1)
    if scale is not None:
        logged["loss_scale"] = (scale, 1)
    numbers = [*(total for total, _ in logged.values()), *(count for _, count in logged.values()), ok]
    row = torch.stack([n.to(loss.dtype) if isinstance(n, Tensor) else loss.new_full((), n) for n in numbers])
    means = {name: divide(t.total.detach(), t.count) for name, t in terms.items() if wants_means}  # type: ignore[arg-type]
    return Report(tuple(logged), trained, row, ok, means), factor
