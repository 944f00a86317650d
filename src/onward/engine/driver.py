"""An optimizer with its schedule: stepping them, saving them, and resuming them with a new learning rate."""

import inspect
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import ReduceLROnPlateau

from onward.cluster.watch import pulse
from onward.engine.hardware import Hardware
from onward.engine.peers import FlatGradients
from onward.engine.rules import Rule, create_slots, why_no_rule
from onward.plan import Phase, Step
from onward.run.packing import is_sharded

#: Entries of a parameter group that choose an implementation, and those that a learning-rate change replaces.
IMPLEMENTATION_KEYS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr")


class Driver:
    def __init__(self, phase: Phase, hardware: Hardware) -> None:
        self.optimizer, self.hardware = phase.optimizer, hardware
        self.schedule: Any = phase.schedule
        self.per_epoch = phase.schedule_unit == "epoch"
        self.is_scheduler = hasattr(self.schedule, "step")
        self.follows_score = isinstance(self.schedule, ReduceLROnPlateau)
        self.parameters = self._parameters()
        closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.scores: list[float] = []
        if self.schedule is not None:
            self.optimizer._opt_called = True  # type: ignore[attr-defined]  # or schedulers warn after a compiled step
            for group in self.optimizer.param_groups:
                group.setdefault("initial_lr", float(group["lr"]))

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def place(self) -> None:
        """Follow the parameters to their device, and pick torch's fused kernels where the user chose nothing."""
        optimizer, self.parameters = self.optimizer, self._parameters()
        if type(optimizer) in (SGD, Adam, AdamW) and self.hardware.device.type != "mps":
            for group in optimizer.param_groups:
                plain = group["fused"] is None and group["foreach"] is None and not group.get("dampening")
                if plain and all(p.is_floating_point() for p in group["params"]):
                    group["fused"] = True
        if optimizer.state:
            self._load(optimizer.state_dict())

    def _load(self, state: dict[str, Any]) -> None:
        """Fused kernels pair elements by their place in memory, so each slot must be laid out as its parameter is."""
        self.optimizer.load_state_dict(state)
        for parameter, slots in self.optimizer.state.items():
            for name, slot in slots.items() if isinstance(parameter, Tensor) else ():
                dense = isinstance(slot, Tensor) and not slot.is_sparse
                if dense and slot.shape == parameter.shape and slot.stride() != parameter.stride():
                    slots[name] = torch.empty_like(parameter, dtype=slot.dtype).copy_(slot)

    @cached_property
    def flat(self) -> FlatGradients:
        return FlatGradients([p for p in self.parameters if not is_sharded(p)], self.hardware.device)

    @cached_property
    def rule(self) -> Rule:
        return Rule(self.optimizer, self.hardware.device, self.hardware.widest)

    @cached_property
    def _can_fuse(self) -> bool:
        fused = all(group.get("fused") for group in self.optimizer.param_groups)
        able = fused and why_no_rule(self.optimizer) is None and not any(map(is_sharded, self.parameters))
        if able:
            create_slots(self.optimizer)  # a skipped first step would leave fused SGD's momentum uninitialised
        return able and self.hardware.device.type != "mps" and all(p.dtype != torch.float64 for p in self.parameters)

    def scales_gradients(self) -> bool:
        """Fused kernels take a factor and a verdict as tensors, which saves a pass and a wait for the device."""
        if any(parameter.grad is not None and parameter.grad.is_sparse for parameter in self.parameters):
            for group in self.optimizer.param_groups:
                if group.get("fused"):
                    group["fused"] = False
            return False
        return self._can_fuse

    def step(self, ok: Tensor, factor: Tensor | None, closure: Callable[[], Any]) -> None:
        """Step with the parameters' `.grad`, unless `ok` is false. `factor` is for optimizers that scale gradients."""
        if self.scales_gradients():
            given = {"found_inf": (~ok).float(), "grad_scale": None if factor is None else factor.float().reciprocal()}
            vars(self.optimizer).update(given)
            try:
                self.optimizer.step()
            finally:
                for name in given:
                    delattr(self.optimizer, name)
        elif ok and self.needs_closure:
            self.optimizer.step(closure)
        elif ok:
            self.optimizer.step()

    @property
    def has_stepped(self) -> bool:
        """Some state is made before any step: Adagrad's, whose count is 0, and that of an Adam whose count was set
        ahead, whose moments are.
        """
        return any(
            slots and slots.get("step", 1) and ("exp_avg_sq" not in slots or slots["exp_avg_sq"].any())
            for slots in self.optimizer.state.values()
        )

    def retire(self) -> None:
        """Free what no later step will use, which would otherwise fill the device and every checkpoint."""
        self.optimizer.state.clear()
        for name in ("rule", "flat"):
            vars(self).pop(name, None)

    def rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups if group.get("lr") is not None]

    def before_step(self, step: Step[float]) -> None:
        if self.schedule is not None and not self.is_scheduler:
            factor = float(self.schedule(step))
            for group in self.optimizer.param_groups:
                group["lr"] = group["initial_lr"] * factor

    def after_step(self, epochs_ended: int) -> None:
        if self.is_scheduler and not self.follows_score:
            for _ in range(epochs_ended if self.per_epoch else 1):
                self.schedule.step()

    def after_score(self, score: float) -> None:
        if self.follows_score:
            self.schedule.step(score)
            self.scores.append(score)

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()
        return {
            "slots": state["state"],
            "groups": [_without(group, IMPLEMENTATION_KEYS) for group in state["param_groups"]],
            "scheduler": _data_only(self.schedule.state_dict()) if self.is_scheduler else None,
            "scores": self.scores,
        }

    def load_state_dict(self, state: dict[str, Any], new_rates: bool, new_options: Collection[str]) -> None:
        """With `new_rates`, the command's rates and schedule stay, and need a `replay`. So do its `new_options`."""
        groups, kept = self.optimizer.state_dict()["param_groups"], (*new_options, *(RATE_KEYS if new_rates else ()))
        for group, saved in zip(groups, state["groups"], strict=True):
            group.update(_without(saved, kept))
        self._load({"state": state["slots"], "param_groups": groups})
        self.scores = state["scores"]
        if self.is_scheduler and not new_rates:
            self.schedule.load_state_dict(state["scheduler"])

    def replay(self, scores: list[float], steps: int, epochs: int) -> None:
        """Bring a new schedule to where it would be after all that this optimizer has seen. Most schedulers derive each
        rate from the one before, so only a replay is right for all of them.
        """
        self.scores, done = scores, max(0, getattr(self.schedule, "last_epoch", 0))
        if self.follows_score:
            for score in scores[done:]:
                self.schedule.step(score)
        elif self.is_scheduler:
            with pulse.patient():
                for _ in range(done, epochs if self.per_epoch else steps):
                    self.schedule.step()


def _without(group: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in keys}


def _data_only(state: dict[str, Any]) -> dict[str, Any]:
    """A scheduler's functions come from the script again, never from a checkpoint."""
    return {key: value for key, value in state.items() if not callable(value)}
