"""ADA's thirteen transforms of what the discriminator sees. Each fires for a sample with one shared chance."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from onward import keyed
from onward.generative.warp import Warp, product, rotation, scaling
from onward.recipes.stylegan.generator import Salt


class Draws(NamedTuple):
    """For each sample. Shifts are pairs, in pixels."""

    flip: Tensor
    quarter_turns: Tensor
    whole_shift: Tensor
    zoom: Tensor
    turn: Tensor
    stretch: Tensor
    second_turn: Tensor
    shift: Tensor
    brightness: Tensor
    contrast: Tensor
    luma_flip: Tensor
    hue: Tensor
    saturation: Tensor


def draw(seeds: Tensor, strength: Tensor, side: int) -> Draws:
    chances, even = keyed.uniform(seeds, 2, len(Draws._fields), salt=Salt.CHANCES).unbind(1)
    normal = keyed.normal(seeds, 7, salt=Salt.AMOUNTS)
    fires = Draws(*(chances < strength).T)
    turns = (chances < 1 - (1 - strength).sqrt())[:, 4:7:2].T  # so that one of the two fires with the full chance
    angles = (2 * even.T - 1) * math.pi
    return Draws(
        flip=fires.flip * (2 * even[:, 0]).floor(),
        quarter_turns=fires.quarter_turns * (4 * even[:, 1]).floor(),
        whole_shift=fires.whole_shift[:, None] * ((2 * even[:, 2:4] - 1) * side / 8).round(),
        zoom=2 ** (fires.zoom * 0.2 * normal[:, 0]),
        turn=turns[0] * angles[4],
        stretch=2 ** (fires.stretch * 0.2 * normal[:, 1]),
        second_turn=turns[1] * angles[5],
        shift=fires.shift[:, None] * normal[:, 2:4] * side / 8,
        brightness=fires.brightness * 0.2 * normal[:, 4],
        contrast=2 ** (fires.contrast * 0.5 * normal[:, 5]),
        luma_flip=fires.luma_flip * (2 * even[:, 6]).floor(),
        hue=fires.hue * angles[7],
        saturation=2 ** (fires.saturation * normal[:, 6]),
    )


def moved(warp: Warp, images: Tensor, draws: Draws) -> Tensor:
    blit = product(
        scaling(1 - 2 * draws.flip, torch.ones_like(draws.flip)), rotation(draws.quarter_turns * math.pi / 2)
    )
    stretch = scaling(1 / (draws.stretch * draws.zoom), draws.stretch / draws.zoom)
    matrix = product(blit, rotation(draws.turn), stretch, rotation(draws.second_turn))
    offset = product(blit, draws.whole_shift[:, :, None]) + product(matrix, draws.shift[:, :, None])
    return warp(images, matrix, -offset[:, :, 0]).to(images.dtype)


def recoloured(images: Tensor, draws: Draws) -> Tensor:
    """A colour is a grey and a rest at right angles to it, and each transform acts on one of the two."""
    brightness, contrast, luma_flip, hue, saturation = (values[:, None, None, None] for values in draws[-5:])
    grey = images.mean(1, keepdim=True)
    result = (grey + brightness) * (contrast * (1 - 2 * luma_flip))
    if images.shape[1] == 1:
        return result
    across = (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)  # the grey axis × the colour
    return result + contrast * saturation * (hue.cos() * (images - grey) + hue.sin() * across)
