"""From noise to images in a few jumps."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from onward import OnwardError
from onward.recipes.imm import process
from onward.recipes.imm.config import Method, Sampling
from onward.recipes.imm.process import Backbone, Salt

_EDM_POWER, _PUBLISHED_ETA = 7, 1.4


def generate(
    network: Backbone, method: Method, sampling: Sampling, seeds: Tensor, labels: Tensor, shape: Sequence[int]
) -> Tensor:
    """One float32 image in the model's range for each seed, the same in any batch. Put `network` in eval mode first."""
    draws = sampling.steps if sampling.sampler == "restart" else 1
    noises = [process.draw_noise(method, seeds, tuple(shape), Salt.SAMPLING + i) for i in range(draws)]
    return generate_from(network, method, sampling, seeds, labels, noises).float()


@torch.no_grad()
def generate_from(
    network: Backbone, method: Method, sampling: Sampling, seeds: Tensor, labels: Tensor, noises: Sequence[Tensor]
) -> Tensor:
    """Images for given draws: `noises[0]` is the start, and the restart sampler adds `noises[i]` before jump i."""

    def guided_jump(x: Tensor, t: Tensor, s: Tensor) -> Tensor:
        y = process.jump(network, method, x, t, s, labels, seeds)
        if sampling.guidance == 1 or not network.classes:
            return y
        # f is affine in G, so guiding f is guiding G.
        y_null = process.jump(network, method, x, t, s, torch.full_like(labels, network.classes), seeds)
        return y_null + sampling.guidance * (y - y_null)

    x = noises[0]
    times = [x.new_full((len(x),), time) for time in time_grid(method, sampling)]
    for i, (t, s) in enumerate(pairwise(times)):
        if sampling.sampler == "pushforward":
            x = guided_jump(x, t, s)
        else:
            x = guided_jump(process.add_noise(method, x, noises[i], t) if i else x, t, times[-1])
    return x


def time_grid(method: Method, sampling: Sampling) -> list[float]:
    """The `steps + 1` falling times from `t_max` to `t_min`."""
    fraction = torch.linspace(0, 1, sampling.steps + 1, dtype=torch.float64, device="cpu")[1:-1]
    lowest, highest = process.eta_range(method, fraction)
    if sampling.grid == "published" and sampling.steps == 2:
        between = process.time_at(method, fraction.new_tensor([_PUBLISHED_ETA]).clamp(lowest, highest))
    elif sampling.grid in ("uniform", "published"):
        between = method.t_max + fraction * (method.t_min - method.t_max)
    elif sampling.grid == "edm":
        roots = torch.lerp(highest ** (1 / _EDM_POWER), lowest ** (1 / _EDM_POWER), fraction)
        between = process.time_at(method, roots**_EDM_POWER)
    elif all(lowest < eta < highest for eta in sampling.etas):
        between = process.time_at(method, fraction.new_tensor(sampling.etas))
    else:
        raise OnwardError(
            f"etas must lie between {lowest:.4g} and {highest:.4g}, the values of η at t_min and t_max, "
            f"but are {list(sampling.etas)}"
        )
    return [method.t_max, *between.tolist(), method.t_min]
