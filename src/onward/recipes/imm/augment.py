"""EDM's augmentation (arXiv 2206.00364). The network is told what was done, and sampling tells it that nothing was."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from onward import keyed
from onward.generative.warp import Warp, product, rotation, scaling
from onward.precision import unmixed
from onward.recipes.imm.process import Salt

EDITS = 9


class Draws(NamedTuple):
    """For each sample, with 0 for what is not done. `shift` has two columns."""

    x_flip: Tensor
    y_flip: Tensor
    zoom: Tensor
    turn: Tensor
    stretch: Tensor
    axis: Tensor
    shift: Tensor


def draw(seeds: Tensor, chance: float) -> Draws:
    chances, even = keyed.uniform(seeds, 2, 5, salt=Salt.EDIT_CHANCES).permute(1, 2, 0)
    normal, fires, angles = keyed.normal(seeds, 4, salt=Salt.EDIT_AMOUNTS), chances < chance, (2 * even - 1) * math.pi
    return Draws(
        x_flip=(even[0] < 0.5).float(),
        y_flip=fires[0] * (even[1] < 0.5).float(),
        zoom=fires[1] * normal[:, 0],
        turn=fires[2] * angles[2],
        stretch=fires[3] * normal[:, 1],
        axis=(even[3] < 0.5) * angles[4],
        shift=fires[4][:, None] * normal[:, 2:],
    )


def augmented(warp: Warp, images: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    """The images, and the nine numbers that describe their edits."""
    x_flip, y_flip, zoom, turn, stretch, axis, shift = draws
    images = torch.where(x_flip[:, None, None, None] > 0, images.flip(3), images)
    images = torch.where(y_flip[:, None, None, None] > 0, images.flip(2), images)
    sizes = scaling(2 ** (-0.2 * (zoom + stretch)), 2 ** (-0.2 * (zoom - stretch)))
    matrix = product(rotation(turn - axis), sizes, rotation(axis))
    offset = product(matrix, shift[:, :, None] * (-images.shape[2] / 8))[:, :, 0]
    edits = x_flip, y_flip, zoom, turn.cos() - 1, turn.sin(), stretch * axis.cos(), stretch * axis.sin(), *shift.T
    with unmixed(images):
        return warp(images, matrix, offset), torch.stack(edits, 1)
