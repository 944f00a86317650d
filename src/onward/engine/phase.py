"""One phase of one step: forward, backward, clipping and the optimizer, compiled as far as possible."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from onward.cluster.watch import pulse
from onward.data.feed import Feed, Piece
from onward.data.seeding import key_for, mix, seed_all
from onward.engine.buffers import Buffers, Snapshot, restore, restore_unless
from onward.engine.capture import ABOUT_PYTHON, Captured, keep_in_place
from onward.engine.crew import Crew
from onward.engine.gradient import Passes, accumulate
from onward.engine.loss_scale import LossScale
from onward.engine.memory import TooLarge, retriable
from onward.engine.rules import Rule, why_no_rule
from onward.engine.terms import Terms, as_terms, objective, takes_step, with_share
from onward.engine.tiers import Tiers
from onward.engine.verdict import Report, judge, norm_of
from onward.engine.worth import Extent
from onward.errors import OnwardError
from onward.plan import Phase, State, Step
from onward.products import with_onednn
from onward.run.packing import is_sharded


@dataclass
class Context:
    """What the phases of a stage share."""

    state: State
    feed: Feed
    crew: Crew
    tiers: Tiers
    buffers: Buffers
    step: Step[Tensor]
    wants_means: bool
    uses_batch_once: bool  # so that a whole step needs no copy of it

    @property
    def split_unasked(self) -> bool:
        """Whether the batch is in pieces only because memory ran out."""
        return self.feed.rounds > 1 and not self.crew.timeline.settings.micro_batch


class PhaseRunner:
    def __init__(self, phase: Phase, name: str, context: Context) -> None:
        timeline, failures = context.crew.timeline, context.tiers.failures
        self.context, self.hardware, self.driver = context, timeline.hardware, timeline.driver(phase)
        self.loss, self.every, self.takes_step = phase.loss, phase.every, takes_step(phase.loss)
        self.clip = phase.clip or timeline.settings.clip
        self.key = key_for(timeline.settings.seed, "forward", name)
        self.peers = context.crew.peers(self.driver)
        self.scaler = LossScale(self.hardware.device) if self.hardware.precision == "fp16" else None
        self.whole = Captured(self._whole_step, f"{name}: step", failures, self.hardware.device.type == "cuda")
        self.forward = Captured(self._terms, f"{name}: forward", failures, graphs=False)
        self.no_rule = why_no_rule(self.driver.optimizer)
        # Naming the inputs spares the gradients of other optimizers' parameters. It rules out FSDP and reentrant
        # activation checkpointing, so it is done only where it helps.
        self.names_inputs = len(timeline.drivers) > 1 and not context.crew.shards

    @property
    def apart(self) -> str | None:
        """Why the optimizer is not part of the compiled step."""
        if self.peers:
            return "the processes exchange gradients in between"
        return self.no_rule or self.whole.failure or ("the batch is split" if self.context.feed.count > 1 else None)

    def tier(self) -> str | None:
        """How this phase runs, once that is known."""
        failure = self.whole.failure if self.whole.failure in ABOUT_PYTHON else self.forward.failure
        if failure:
            return f"runs eagerly, as the loss could not be captured: {failure}"
        if self.apart:
            return f"has compiled passes and the optimizer apart: {self.apart}" if self.forward.programs else None
        return "is compiled whole" if self.whole.programs else None

    def run(self, pieces: Sequence[Piece], index: int) -> Report:
        """Take the step, or raise `TooLarge` with everything as it was."""
        context, key = self.context, mix(self.key, index)
        before = context.buffers.snapshot()
        try:
            report = self._step_whole(pieces[0], key) if not self.apart else None
            report = report or self._step_apart(pieces, key, before)
        except TooLarge:
            self.whole.programs.clear()  # and with them, the memory that their graphs hold
            self._undo(before)
            raise
        if before:
            restore_unless(before, report.ok)
            if self.peers:
                context.crew.world.copy_leaders(context.buffers.tensors())
        return report

    def _terms(self, batch: Any) -> Terms:
        step = [self.context.step] if self.takes_step else []
        with self.hardware.autocast():
            result = self.loss(self.context.state, batch, *step)
        return as_terms(result, self.hardware.device)

    def _scaled(self, loss: Tensor) -> Tensor:
        return loss if self.scaler is None else loss * self.scaler.scale

    def _judge(self, terms: Terms, norm: Tensor, factor: Any) -> tuple[Report, Any]:
        scale = None if self.scaler is None else self.scaler.scale
        return judge(terms, norm, factor, scale, self.clip, self.context.wants_means)

    # The whole step as one program

    def _step_whole(self, piece: Piece, key: int) -> Report | None:
        if (layout := self.context.tiers.compiles(piece.batch)) is None:
            return None
        self.rule.refresh()
        seed_all(mix(key, piece.start), self.hardware.device)
        with retriable():
            batch = piece.batch if self.context.uses_batch_once else self.context.feed.on_device(piece)
            report = self.whole(layout, self.rule, batch)
        if report and report.row.is_cuda:  # a CUDA graph overwrites its outputs when it runs again
            return report._replace(row=report.row.clone())
        return report

    @cached_property
    def rule(self) -> Rule:
        keep_in_place([*self.driver.rule.tensors(), *(vars(self.scaler).values() if self.scaler else ())])
        return self.driver.rule

    def _whole_step(self, rule: Rule, batch: Any) -> Report:
        terms = with_share(self._terms(batch), 1)
        loss = objective(terms)
        assert loss is not None  # or capture fails, and the eager step explains
        gradients = torch.autograd.grad(self._scaled(loss), rule.parameters, allow_unused=True)
        with torch.no_grad():
            report, factor = self._judge(terms, norm_of([g for g in gradients if g is not None]), None)
            rule.apply(gradients, factor, report.ok)
            if self.scaler is not None:
                self.scaler.update(report.ok)
        return report

    # Passes, compiled or eager, and then the optimizer

    def _step_apart(self, pieces: Sequence[Piece], key: int, before: Snapshot) -> Report:
        def again() -> Tensor:
            """For optimizers such as L-BFGS, which evaluate the batch several times."""
            restore(before)
            repeat, _ = self._fill_gradients(pieces, key, before)
            return repeat.row[0] / repeat.row[len(repeat.names)]

        report, factor = self._fill_gradients(pieces, key, before)
        if self.no_rule:  # an optimizer may draw, and must draw the same on every process
            seed_all(key, self.hardware.device)
        try:
            with retriable():
                self.driver.step(report.ok, factor, again)
        except TooLarge as error:
            raise OnwardError(
                f"Out of memory inside the optimizer's step ({error}). Try shard=true, or lower micro_batch."
            ) from None
        if self.scaler is not None:
            self.scaler.update(report.ok)
        self._undo([])
        return report

    def _fill_gradients(self, pieces: Sequence[Piece], key: int, before: Snapshot) -> tuple[Report, Any]:
        """Leave the global batch's clipped gradient in the parameters, but for a factor that the optimizer applies."""
        self._undo([])
        passes = Passes(partial(self._forward_piece, key), self._backward, partial(self._undo, before))
        terms, factor = accumulate(pieces, self.context.feed.rounds, passes, self.peers)
        whole, shards = [], []
        with torch.no_grad():
            for parameter in self.driver.parameters:
                if (gradient := parameter.grad) is None:
                    continue
                if is_sharded(gradient):
                    shards.append(gradient.to_local())  # type: ignore[attr-defined]
                elif gradient.is_sparse:
                    parameter.grad = gradient.coalesce()
                    whole.append(parameter.grad._values())
                else:
                    whole.append(gradient)
            of_shards = [self.context.crew.world.add(norm_of(shards).square()).sqrt()] if shards else []
            report, factor = self._judge(terms, norm_of(whole + of_shards), factor)
            if factor is None or (isinstance(factor, Tensor) and self.driver.scales_gradients()):
                return report, factor
            torch._foreach_mul_(whole + shards, factor)
        return report, None

    def _forward_piece(self, key: int, piece: Piece) -> Terms:
        context, terms = self.context, None
        pulse.beat()
        seed_all(mix(key, piece.start), self.hardware.device)
        batch, self.forward.used_onednn = context.feed.on_device(piece), False
        if self.whole.failure not in ABOUT_PYTHON and (layout := context.tiers.compiles(piece.batch)) is not None:
            terms = self.forward(layout, batch)
        if terms is None:
            with _explaining_batch_norm():
                terms = context.crew.call(partial(self._terms, batch), counts=piece.share > 0)
        if context.tiers.surveying is not None:
            totals = [term.total for term in terms.values()]
            context.tiers.surveying[self.forward.name] = Extent.of(totals, context.feed.count / self.every)
        if context.split_unasked:
            _refuse_scalars(terms)
        return with_share(terms, piece.share)

    def _backward(self, loss: Tensor | None) -> None:
        if loss is not None and loss.requires_grad:
            inputs = [p for p in self.driver.parameters if p.requires_grad] if self.names_inputs else None
            backward = partial(self._scaled(loss).backward, inputs=inputs)
            with_onednn(backward) if self.forward.used_onednn else backward()

    def _undo(self, buffers: Snapshot) -> None:
        for parameter in self.driver.parameters:
            parameter.grad = None
        restore(buffers)


@contextlib.contextmanager
def _explaining_batch_norm() -> Iterator[None]:
    """The engine chose the size of the piece, so it owes the user the remedy."""
    try:
        yield
    except ValueError as error:
        if "Expected more than 1 value per channel" not in str(error):
            raise
        raise OnwardError(
            "A batch norm got one value for each channel. Give each pass of each process two samples (batch_size, "
            "micro_batch), set sync_batch_norm=true for several processes, or freeze the layer's statistics."
        ) from None


def _refuse_scalars(terms: Terms) -> None:
    for name, term in terms.items():
        if term.count is None and term.weight is not None:
            raise OnwardError(
                f"Out of memory, and the term {name!r} is a plain scalar, which may hide a token mean or in-batch "
                "negatives and so is not split unasked. Return onward.Mean of the unreduced values, or set micro_batch."
            )
