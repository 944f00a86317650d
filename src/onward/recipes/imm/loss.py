"""The loss: within a group, jumps from t to s must be distributed like the shorter jumps from r to s."""

from contextlib import nullcontext

import torch
from torch import Tensor

from onward import keyed
from onward.precision import unmixed
from onward.recipes.imm import process
from onward.recipes.imm.config import Method
from onward.recipes.imm.process import Backbone, Salt, precise


def group_losses(
    network: Backbone, method: Method, images: Tensor, labels: Tensor, seeds: Tensor, edits: Tensor | None = None
) -> Tensor:
    """One loss for each run of `group_size` samples. `images` are in the model's range.

    Every draw is a function of `seeds`, so a group has the same loss in any batch.
    """
    if len(images) % method.group_size:
        raise ValueError(f"{len(images)} samples do not divide into groups of group_size={method.group_size}")
    u_t, u_s = precise(keyed.uniform(seeds[:: method.group_size], 2, salt=Salt.TIMES)).unbind(1)
    t = process.time_quantile(method, u_t, torch.full_like(u_t, method.t_max))
    s = process.time_quantile(method, u_s, t)
    noise = process.draw_noise(method, seeds, images.shape[1:], Salt.NOISE)
    dropped = keyed.uniform(seeds, salt=Salt.LABEL_DROPOUT) < method.label_dropout
    return losses_at(network, method, images, labels, seeds, edits, t=t, s=s, noise=noise, dropped=dropped)


def losses_at(
    network: Backbone,
    method: Method,
    images: Tensor,
    labels: Tensor,
    seeds: Tensor,
    edits: Tensor | None = None,
    *,
    t: Tensor,
    s: Tensor,
    noise: Tensor,
    dropped: Tensor,
) -> Tensor:
    """The group losses for given draws: `t` and `s` for each group, `noise` and `dropped` for each sample."""
    r = process.target_time(method, t, s)
    each_t, each_r, each_s = torch.stack([t, r, s]).repeat_interleave(method.group_size, 1)
    x = precise(images)

    # The two passes differ by very little, so they share image, noise and, through the seeds, dropout masks.
    x_t = process.add_noise(method, x, noise, each_t)
    y = process.jump(network, method, x_t, each_t, each_s, labels.masked_fill(dropped, network.classes), seeds, edits)
    # Second, or the student might reuse the weights that autocast has cast without a gradient.
    with torch.no_grad(), nullcontext() if method.half_target else unmixed(x):
        x_r = process.add_noise(method, x, noise, each_r)
        target = process.jump(network, method, x_r, each_r, each_s, labels, seeds, edits)

    groups = (len(t), method.group_size, -1)
    scale = kernel_weight(method, t, s) / method.bandwidth
    return loss_weight(method, t) * squared_mmd(y.reshape(groups), target.reshape(groups), scale)


def loss_weight(method: Method, t: Tensor) -> Tensor:
    """w(t) = ½·sigmoid(b − λ)·(−dλ/dt)·α^a/(α² + σ²)."""
    alpha, sigma = process.alpha_sigma(method, t)
    fade = torch.sigmoid(method.b - process.log_snr(method, t))
    return -0.5 * fade * process.log_snr_slope(method, t) * alpha**method.a / (alpha**2 + sigma**2)


def kernel_weight(method: Method, t: Tensor, s: Tensor) -> Tensor:
    """w̃ = 1/|c_out|, which measures distances on the scale of the network's output. Capped, to be finite at s = t."""
    _, _, c_out = process.coefficients(method, t, s)
    return 1 / c_out.abs().clamp(min=1e-8)


def kernel_minus_one(u: Tensor, v: Tensor, scale: Tensor) -> Tensor:
    """K − 1 for all pairs within each group, where K = exp(−scale·‖u − v‖/D). Inputs are [groups, members, D].

    K is close to 1 and matching pairs nearly coincide, so K itself, or ‖u‖² + ‖v‖² − 2u·v, would lose the signal to
    rounding. The floor keeps the root differentiable where u = v.
    """
    distance = (u[:, :, None] - v[:, None]).square().sum(-1).clamp(min=1e-8).sqrt()
    return torch.expm1(-scale[:, None, None] * distance / u.shape[-1])


def squared_mmd(y: Tensor, target: Tensor, scale: Tensor) -> Tensor:
    """The squared maximum mean discrepancy of each group, diagonal included. The three kernels' ones cancel."""
    within = kernel_minus_one(y, y, scale) + kernel_minus_one(target, target, scale)
    return (within - 2 * kernel_minus_one(y, target, scale)).mean((1, 2))
