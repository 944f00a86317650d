"""One phase of one step: forward, backward, clipping and the optimizer, compiled as far as possible."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onward.data.batches import layout
from onward.data.feed import Feed, Piece
from onward.data.seeding import key_for, mix, seed_all
from onward.engine.buffers import Buffers, Snapshot
from onward.engine.capture import ABOUT_PYTHON, Captured, keep_in_place
from onward.engine.driver import Driver, LossScale
from onward.engine.gradient import accumulate
from onward.engine.hardware import Hardware
from onward.engine.rules import Rule, why_no_rule
from onward.engine.terms import Terms, as_terms, objective, takes_step, with_share
from onward.errors import OnwardError
from onward.measures import divide
from onward.plan import Phase, State, Step


class Report(NamedTuple):
    """What a phase did. `row` holds the total of each name, then the count of each, then whether it stepped."""

    names: tuple[str, ...]
    row: Tensor
    ok: Tensor
    means: dict[str, Tensor]


@dataclass
class Context:
    """What the phases of a stage share."""

    state: State
    feed: Feed
    hardware: Hardware
    buffers: Buffers
    seed: int
    step: Step[Tensor]
    wants_means: bool
    failures: dict[str, str]  # why each function that could not be compiled was not
    compiles: Callable[[Hashable], bool]  # whether batches of a layout take the compiled path


class PhaseRunner:
    def __init__(self, phase: Phase, name: str, driver: Driver, clip: float | None, context: Context) -> None:
        self.loss, self.every, self.takes_step = phase.loss, phase.every, takes_step(phase.loss)
        self.driver, self.clip, self.context = driver, clip, context
        self.key = key_for(context.seed, "forward", name)
        self.scaler = LossScale(context.hardware.device) if context.hardware.precision == "fp16" else None
        self.whole = Captured(
            self._whole_step, f"{name}: step", context.failures, context.hardware.device.type == "cuda"
        )
        self.forward = Captured(self._terms, f"{name}: forward", context.failures, graphs=False)
        self.only_own_gradients = False
        self.apart = why_no_rule(driver.optimizer) or ("the batch is split" if context.feed.count > 1 else None)

    def tier(self) -> str:
        apart = self.apart or self.whole.failure
        if eager := self.forward.failure or (apart in ABOUT_PYTHON and apart):
            return f"runs eagerly, as the loss could not be captured: {eager}"
        return f"has compiled passes and the optimizer apart: {apart}" if apart else "is compiled whole"

    def run(self, pieces: Sequence[Piece], index: int) -> Report:
        context = self.context
        before = context.buffers.snapshot()
        key = mix(self.key, index)
        report = None
        if not (self.apart or self.whole.failure) and context.compiles(shape := layout(pieces[0].batch)):
            self.rule.refresh()
            seed_all(mix(key, 0), context.hardware.device)
            report = self.whole(shape, self.rule, context.feed.on_device(pieces[0]))
        if report is None:
            report = self._step_apart(pieces, key, before)
        elif report.row.is_cuda:  # a CUDA graph overwrites its outputs when it runs again
            report = report._replace(row=report.row.clone())
        if before:
            context.buffers.restore(before, unless=report.ok)
        return report

    @cached_property
    def rule(self) -> Rule:
        keep_in_place([*self.driver.rule.tensors(), *(vars(self.scaler).values() if self.scaler else ())])
        return self.driver.rule

    def _terms(self, batch: Any) -> Terms:
        context = self.context
        with context.hardware.autocast():
            result = (
                self.loss(context.state, batch, context.step) if self.takes_step else self.loss(context.state, batch)
            )
        return as_terms(result, context.hardware.device)

    def _scaled(self, loss: Tensor) -> Tensor:
        return loss if self.scaler is None else loss * self.scaler.scale

    def _whole_step(self, rule: Rule, batch: Any) -> Report:
        terms = with_share(self._terms(batch), 1)
        loss = objective(terms)
        assert loss is not None  # or capture fails, and the eager step explains
        gradients = torch.autograd.grad(self._scaled(loss), rule.parameters, allow_unused=True)
        with torch.no_grad():
            report, factor = self._judge(terms, [gradient for gradient in gradients if gradient is not None], None)
            rule.apply(gradients, factor, report.ok)
            if self.scaler is not None:
                self.scaler.update(report.ok)
        return report

    def _step_apart(self, pieces: Sequence[Piece], key: int, before: Snapshot) -> Report:
        report, sparse = self._fill_gradients(pieces, key, before)

        def again() -> Tensor:
            """For optimizers such as L-BFGS, which evaluate the batch several times."""
            self.context.buffers.restore(before)
            repeat, _ = self._fill_gradients(pieces, key, before)
            return repeat.row[0] / repeat.row[len(repeat.names)]

        self.driver.step(report.ok, again, sparse)
        if self.scaler is not None:
            self.scaler.update(report.ok)
        self._clear_gradients()
        return report

    def _fill_gradients(self, pieces: Sequence[Piece], key: int, before: Snapshot) -> tuple[Report, bool]:
        """Leave the batch's clipped gradient in the parameters. Also says whether any of it is sparse."""

        def undo() -> None:
            self._clear_gradients()
            self.context.buffers.restore(before)

        self._clear_gradients()
        terms, correction = accumulate(pieces, partial(self._forward_piece, key), self._backward, undo)
        gradients = [p.grad for p in self.driver.parameters if p.grad is not None]
        sparse = any(gradient.is_sparse for gradient in gradients)
        if sparse:
            for parameter in self.driver.parameters:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.coalesce()
            gradients = [g._values() if g.is_sparse else g for p in self.driver.parameters if (g := p.grad) is not None]
        with torch.no_grad():
            report, factor = self._judge(terms, gradients, correction)
            if factor is not None:
                torch._foreach_mul_(gradients, factor)
        return report, sparse

    def _forward_piece(self, key: int, piece: Piece) -> Terms:
        context = self.context
        seed_all(mix(key, piece.start), context.hardware.device)
        batch, terms = context.feed.on_device(piece), None
        if self.whole.failure not in ABOUT_PYTHON and context.compiles(shape := layout(piece.batch)):
            terms = self.forward(shape, batch)
        return with_share(self._terms(batch) if terms is None else terms, piece.share)

    def _backward(self, loss: Tensor | None) -> None:
        if loss is not None and loss.requires_grad:
            # Naming the inputs spares the gradients of other optimizers' parameters, but rules out reentrant
            # activation checkpointing, so it is done only where there are others.
            inputs = [p for p in self.driver.parameters if p.requires_grad] if self.only_own_gradients else None
            self._scaled(loss).backward(inputs=inputs)

    def _clear_gradients(self) -> None:
        for parameter in self.driver.parameters:
            parameter.grad = None

    def _judge(self, terms: Terms, gradients: list[Tensor], correction: Any) -> tuple[Report, Any]:
        """Decide whether to step, and by what factor the gradients must first be multiplied."""
        loss = objective(terms)
        if loss is None or not gradients:
            raise OnwardError(
                "The loss has no gradient for any parameter of its optimizer. Look for .item(), .detach(), no_grad or "
                "weight=0 in the loss, and check that the optimizer was built on this model's parameters."
            )
        factor = correction
        if self.scaler is not None:
            factor = (1 if factor is None else factor) / self.scaler.scale
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        norm = norm if factor is None else norm * factor
        ok = (norm + loss).abs() < torch.inf
        if self.clip is not None:
            clipping = (self.clip / (norm + 1e-6)).clamp(max=1)
            factor = clipping if factor is None else factor * clipping

        logged: dict[str, tuple[Tensor, Any]] = {}
        if [name for name, term in terms.items() if term.weight is not None] != ["loss"]:
            logged["total" if "loss" in terms else "loss"] = (loss, 1)
        else:
            logged["loss"] = terms["loss"][:2]
        logged.update({name: (term.total, term.count) for name, term in terms.items() if not term.total.ndim})
        logged["grad_norm"] = (norm, 1)
        if self.scaler is not None:
            logged["loss_scale"] = (self.scaler.scale, 1)
        numbers = [*(total for total, _ in logged.values()), *(count for _, count in logged.values()), ok]
        row = torch.stack([n.to(loss.dtype) if isinstance(n, Tensor) else loss.new_full((), n) for n in numbers])
        wanted = terms.items() if self.context.wants_means else ()
        means = {name: divide(term.total.detach(), term.count) for name, term in wanted}  # type: ignore[arg-type]
        return Report(tuple(logged), row, ok, means), factor
