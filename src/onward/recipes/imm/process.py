"""The noising process x_t = α_t·x + σ_t·ε, its times s ≤ r ≤ t, and the model f(x_t, t, s) that jumps from t to s.

η = σ/α is the noise-to-signal ratio and λ = −2 ln η the log signal-to-noise ratio. Times are vectors, with one entry
for each image that they go with.
"""

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import Protocol

import torch
from torch import Tensor

from onward import keyed
from onward.recipes.imm.config import Method


class Salt(IntEnum):
    """The uses of a sample's seed. The last two are the first of a range, one for each layer or jump."""

    TIMES = 0
    NOISE = 1
    LABEL_DROPOUT = 2
    MIRROR = 3
    LATENT = 4
    EDIT_CHANCES = 5
    EDIT_AMOUNTS = 6
    DROPOUT = 1_000
    SAMPLING = 1_000_000


class Backbone(Protocol):
    """The network G inside f. The label `classes` is the null class. Its randomness comes from `seeds` alone.
    `edits` tell it how the image was augmented.
    """

    classes: int

    def __call__(
        self, x: Tensor, tau1: Tensor, tau2: Tensor, labels: Tensor, seeds: Tensor, edits: Tensor | None, /
    ) -> Tensor: ...

    def parameters(self) -> Iterator[Tensor]: ...


def precise(x: Tensor) -> Tensor:
    """`x` in the device's widest type, because t − r can be as small as 3e-7 and the loss is a small difference."""
    return x.to(torch.float32 if x.device.type == "mps" else torch.float64)


def _per_image(values: Tensor, images: Tensor) -> Tensor:
    return values.view(-1, *[1] * (images.ndim - 1))


def alpha_sigma(method: Method, t: Tensor) -> tuple[Tensor, Tensor]:
    if method.schedule == "fm":
        return 1 - t, t
    return torch.cos(math.pi / 2 * t), torch.sin(math.pi / 2 * t)


def eta_at(method: Method, t: Tensor) -> Tensor:
    alpha, sigma = alpha_sigma(method, t)
    return sigma / alpha


def time_at(method: Method, eta: Tensor) -> Tensor:
    return eta / (1 + eta) if method.schedule == "fm" else 2 / math.pi * eta.atan()


def eta_range(method: Method, like: Tensor) -> tuple[Tensor, Tensor]:
    """η at `t_min` and at `t_max`, with the type and device of `like`."""
    return eta_at(method, like.new_full((), method.t_min)), eta_at(method, like.new_full((), method.t_max))


def log_snr(method: Method, t: Tensor) -> Tensor:
    return -2 * eta_at(method, t).log()


def log_snr_slope(method: Method, t: Tensor) -> Tensor:
    """dλ/dt."""
    alpha, sigma = alpha_sigma(method, t)
    return -(2 if method.schedule == "fm" else math.pi) / (alpha * sigma)


def draw_noise(method: Method, seeds: Tensor, shape: tuple[int, ...], salt: int) -> Tensor:
    return method.sigma_data * precise(keyed.normal(seeds, *shape, salt=salt))


def add_noise(method: Method, x: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    alpha, sigma = alpha_sigma(method, _per_image(t, x))
    return alpha * x + sigma * noise


def time_quantile(method: Method, u: Tensor, upper: Tensor) -> Tensor:
    """The quantile `u` of the distribution of training times, cut to the interval from `t_min` to `upper`."""
    if method.times == "uniform":
        t = method.t_min + u * (upper - method.t_min)
    else:
        mean, scale = method.log_eta_mean, method.log_eta_std * math.sqrt(2)
        lowest, highest = eta_range(method, u)[0], eta_at(method, upper)
        low, high = torch.erf((lowest.log() - mean) / scale), torch.erf((highest.log() - mean) / scale)
        eta = torch.exp(mean + scale * torch.erfinv(low + u * (high - low)))
        t = time_at(method, eta.clamp(lowest, highest))  # far in a tail erfinv is infinite
    return t.clamp(min=method.t_min).minimum(upper)


def target_time(method: Method, t: Tensor, s: Tensor) -> Tensor:
    """r(s, t): a fixed step in η below t, at least `min_gap` in time, but never past s."""
    lowest, highest = eta_range(method, t)
    r = time_at(method, (eta_at(method, t) - (highest - lowest) / 2**method.k).maximum(lowest))
    return r.minimum(t - method.min_gap).maximum(s)


def ddim_coefficients(method: Method, t: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """The shares of x_t and of the clean image in the point at time s on the path between them."""
    (alpha_t, sigma_t), (alpha_s, sigma_s) = alpha_sigma(method, t), alpha_sigma(method, s)
    ratio = torch.where(s == t, 1, sigma_s / sigma_t)  # also at s = t = 0
    return ratio, alpha_s - alpha_t * ratio


def coefficients(method: Method, t: Tensor, s: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """c_in, c_skip and c_out. At s = t every parametrisation has c_skip = 1 and c_out = 0."""
    (alpha_t, sigma_t), (alpha_s, sigma_s) = alpha_sigma(method, t), alpha_sigma(method, s)
    n = alpha_t**2 + sigma_t**2
    if method.parametrisation == "identity":
        c_skip, c_out = ddim_coefficients(method, t, s)
    elif method.parametrisation == "simple_edm":
        c_skip = (alpha_t * alpha_s + sigma_t * sigma_s) / n
        c_out = -method.sigma_data * (alpha_s * sigma_t - alpha_t * sigma_s) / n.sqrt()
    else:
        c_skip, c_out = torch.ones_like(t), -method.sigma_data * (t - s)
    return 1 / (method.sigma_data * n.sqrt()), c_skip, c_out


def time_inputs(method: Method, t: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """τ₁ and τ₂."""
    return method.time_scale * t, method.time_scale * (t - s if method.time_embedding == "stride" else s)


def jump(
    network: Backbone,
    method: Method,
    x_t: Tensor,
    t: Tensor,
    s: Tensor,
    labels: Tensor,
    seeds: Tensor,
    edits: Tensor | None = None,
) -> Tensor:
    """f(x_t, t, s) = c_skip·x_t + c_out·G(c_in·x_t, τ₁, τ₂, class)."""
    c_in, c_skip, c_out = (_per_image(c, x_t) for c in coefficients(method, t, s))
    tau1, tau2 = time_inputs(method, t, s)
    dtype = next(network.parameters()).dtype  # float32 under autocast too, which keeps t and r apart
    g = network((c_in * x_t).to(dtype), tau1.to(dtype), tau2.to(dtype), labels, seeds, edits)
    return c_skip * x_t + c_out * precise(g)
