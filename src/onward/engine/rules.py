"""SGD, Adam, AdamW and RAdam as tensor arithmetic that compiles into the step.

They work on the optimizer's own state, under torch's keys, so compiled and plain steps can follow each other.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RAdam

from onward.data.batches import to_device

Slots = dict[str, Tensor]


def why_no_rule(optimizer: Optimizer) -> str | None:
    if type(optimizer) not in (SGD, Adam, AdamW, RAdam):
        return f"{type(optimizer).__name__} is not among SGD, Adam, AdamW and RAdam"
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return "the optimizer has hooks"
    for group in optimizer.param_groups:
        if group.get("dampening") or any(parameter.is_complex() for parameter in group["params"]):
            return "the optimizer uses dampening or complex numbers"
        if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in group["params"]):
            return "a parameter has a gradient hook"
    return None


def create_slots(optimizer: Optimizer) -> None:
    """Make the state that the optimizer would make in its first step."""
    for group in optimizer.param_groups:
        if isinstance(optimizer, SGD):
            names = ["momentum_buffer"] if group["momentum"] else []
        else:
            names = ["step", "exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group.get("amsgrad") else [])]
        for parameter in (p for p in group["params"] if p.requires_grad):
            slots = optimizer.state[parameter]
            for name in names:
                if slots.get(name) is None:
                    slots[name] = (
                        torch.zeros((), dtype=torch.float32) if name == "step" else torch.zeros_like(parameter)
                    )
                slots[name] = slots[name].to(parameter.device)


class Rule:
    """One optimizer's update. Its numbers live in a tensor, so that schedules cause no recompilation."""

    def __init__(self, optimizer: Optimizer, device: torch.device, dtype: torch.dtype) -> None:
        create_slots(optimizer)
        self.optimizer = optimizer
        self.groups = [_Group(optimizer, group) for group in optimizer.param_groups]
        self.parameters = [parameter for group in self.groups for parameter in group.parameters]
        self.numbers = torch.zeros(len(self.groups), 5, device=device, dtype=dtype)
        self._filled: list[Any] = []

    def tensors(self) -> list[Tensor]:
        return [self.numbers, *(tensor for group in self.groups for slots in group.slots for tensor in slots.values())]

    def refresh(self) -> None:
        rows = [
            (float(g["lr"]), g["weight_decay"], *g.get("betas", (g.get("momentum"), 0)), g.get("eps", 0))
            for g in self.optimizer.param_groups
        ]
        if rows != self._filled:
            self._filled = rows
            values = torch.tensor(rows, dtype=self.numbers.dtype, device="cpu", pin_memory=self.numbers.is_cuda)
            self.numbers.copy_(to_device(values, self.numbers.device))

    def apply(self, gradients: Sequence[Tensor | None], factor: Tensor | None, ok: Tensor) -> None:
        """Step with `gradients × factor`, or change nothing unless `ok`."""
        start = 0
        for index, group in enumerate(self.groups):
            group.apply(self.numbers[index], gradients[start : start + len(group.parameters)], factor, ok)
            start += len(group.parameters)


class _Group:
    def __init__(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        self.parameters: list[Tensor] = [parameter for parameter in group["params"] if parameter.requires_grad]
        self.slots: list[Slots] = [optimizer.state[parameter] for parameter in self.parameters]
        self.adaptive, self.rectified = not isinstance(optimizer, SGD), isinstance(optimizer, RAdam)
        self.decoupled = isinstance(optimizer, AdamW) or bool(group.get("decoupled_weight_decay"))
        self.maximize, self.nesterov = bool(group["maximize"]), bool(group.get("nesterov"))

    def apply(self, numbers: Tensor, gradients: Sequence[Tensor | None], factor: Tensor | None, ok: Tensor) -> None:
        if not self.parameters:
            return
        lr, decay, beta1, beta2, eps = numbers.unbind()
        dtype = torch.promote_types(self.parameters[0].dtype, torch.float32)
        rates = self._rates(lr, beta1, beta2, eps).to(dtype) if self.adaptive else numbers
        # Derived in double precision: 1 − beta2 has few digits left in float32.
        derived = torch.stack([lr, decay, 1 - lr * decay, beta1, 1 - beta1, 1 - beta2]).to(dtype)
        lr, decay, shrink, momentum, rate1, rate2 = derived.unbind()
        for i, (parameter, slots, gradient) in enumerate(zip(self.parameters, self.slots, gradients, strict=True)):
            if gradient is None:
                continue
            gradient = gradient if factor is None else gradient * factor
            gradient = -gradient if self.maximize else gradient
            gradient = gradient if self.decoupled else gradient + decay * parameter
            new: Slots = {}
            if self.adaptive:
                new["step"] = slots["step"] + 1
                new["exp_avg"] = slots["exp_avg"] + (gradient - slots["exp_avg"]) * rate1
                new["exp_avg_sq"] = square = slots["exp_avg_sq"] + (gradient * gradient - slots["exp_avg_sq"]) * rate2
                if "max_exp_avg_sq" in slots:
                    new["max_exp_avg_sq"] = square = torch.maximum(slots["max_exp_avg_sq"], square)
                change = rates[0, i] * new["exp_avg"] / (square.sqrt() * rates[1, i] + rates[2, i])
            elif "momentum_buffer" in slots:
                new["momentum_buffer"] = velocity = slots["momentum_buffer"] * momentum + gradient
                change = lr * (gradient + momentum * velocity if self.nesterov else velocity)
            else:
                change = lr * gradient
            parameter.copy_(torch.where(ok, (parameter * shrink if self.decoupled else parameter) - change, parameter))
            for name, value in new.items():
                slots[name].copy_(torch.where(ok, value, slots[name]))

    def _rates(self, lr: Tensor, beta1: Tensor, beta2: Tensor, eps: Tensor) -> Tensor:
        """For each parameter, (a, b, c) such that it moves by a·m / (b·√v + c)."""
        steps = torch.stack([slots["step"] for slots in self.slots]).to(lr.dtype) + 1
        size, unbiased = lr / (1 - beta1**steps), 1 - beta2**steps
        if not self.rectified:
            return torch.stack([size, unbiased.rsqrt(), eps.expand_as(size)])
        # RAdam is momentum SGD until the variance estimate rests on more than five samples.
        limit = 2 / (1 - beta2) - 1
        span = limit - 2 * steps * beta2**steps / unbiased
        gain = (unbiased * (span - 4) * (span - 2) * limit / ((limit - 4) * (limit - 2) * span)).sqrt()
        ready = span > 5
        return torch.stack([torch.where(ready, size * gain, size), ready.to(size.dtype), torch.where(ready, eps, 1)])
