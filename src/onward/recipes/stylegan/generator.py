"""The generator: from z and a class to w, from w to styles, and from those to an image."""

import math
from enum import IntEnum

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onward import keyed
from onward.recipes.stylegan.config import Network
from onward.recipes.stylegan.layers import Dense, Mapping, one_hot, unit_length
from onward.recipes.stylegan.synthesis import FirstSynthesis, SecondSynthesis


class Salt(IntEnum):
    """The uses of a seed. Each phase has seeds of its own."""

    LATENT = 0
    SECOND_LATENT = 1
    NOISE = 2
    PROBE = 3
    MIRROR = 4
    CHANCES = 5
    AMOUNTS = 6


class Generator(nn.Module):
    """Attributes:
    w_avg: The running mean of w, towards which truncation pulls.
    noise: The maps of all layers, end to end, for use outside training.
    lod: How many times the side has yet to double. It has a fraction while the next side fades in.
    """

    w_avg: Tensor
    noise: Tensor
    lod: Tensor

    def __init__(self, config: Network, side: int, channels: int, classes: int) -> None:
        super().__init__()
        self.side, self.latent, self.classes, inputs = side, config.latent, classes, config.latent
        self.embed = self.label_weight = None
        if classes and config.conditioning == "ada":
            self.embed, inputs = Dense(config.style, classes), inputs + config.style
        elif classes:
            self.label_weight, inputs = nn.Parameter(torch.randn(classes, config.latent)), 2 * inputs
        self.mapping = Mapping(inputs, config.style, config.mapping_layers, config.version)
        self.synthesis = (FirstSynthesis if config.version == 1 else SecondSynthesis)(config, side, channels)
        self.affines = nn.ModuleList(Dense(width, config.style) for _, width in self.synthesis.reads)
        self.register_buffer("w_avg", torch.zeros(config.style))
        self.register_buffer("noise", torch.randn(sum(size**2 for size in self.synthesis.noise_sides)))
        self.register_buffer("lod", torch.zeros(()))

    def latents(self, seeds: Tensor, salt: int = Salt.LATENT) -> Tensor:
        return keyed.normal(seeds, self.latent, salt=salt).to(self.w_avg.dtype)

    def mapped(self, z: Tensor, labels: Tensor) -> Tensor:
        if self.embed is not None:
            z = torch.cat([unit_length(z), unit_length(self.embed(one_hot(labels, self.classes)))], 1)
            return self.mapping(z)
        return self.mapping(
            unit_length(z if self.label_weight is None else torch.cat([z, self.label_weight[labels]], 1))
        )

    def truncated(self, w: Tensor, psi: float = 1, first: int = 0) -> Tensor:
        """One w for each style, as [N, styles, width], of which the `first` are pulled towards the mean."""
        pulled = self.w_avg + psi * (w - self.w_avg)
        return torch.stack([pulled if i < first else w for i in range(count_at(self.side))], 1)

    def styles(self, ws: Tensor) -> list[Tensor]:
        """Fewer w's than the full side has give the styles for a smaller one."""
        each, reads = ws.unbind(1), self.synthesis.reads
        return [affine(each[i]) for affine, (i, _) in zip(self.affines, reads, strict=True) if i < len(each)]

    def rendered(self, styles: list[Tensor], seeds: Tensor | None = None, fade: Tensor | None = None) -> Tensor:
        """With noise from the seeds, or else the stored maps."""
        sides = self.synthesis.noise_sides[: len(styles)]
        sizes = [size**2 for size in sides]
        noise = self.noise[None, : sum(sizes)] if seeds is None else keyed.normal(seeds, sum(sizes), salt=Salt.NOISE)
        maps = [part.reshape(-1, 1, size, size) for part, size in zip(noise.split(sizes, 1), sides, strict=True)]
        return self.synthesis(styles, maps, fade)

    def forward(self, ws: Tensor) -> Tensor:
        """Outside training: as far as the generator has grown, and enlarged to the full side."""
        level = math.floor(lod := float(self.lod))
        fade = self.lod - level if lod > level else None
        image = self.rendered(self.styles(ws[:, : count_at(self.side >> level)]), fade=fade)
        return F.interpolate(image, self.side) if level else image


def count_at(side: int) -> int:
    """How many w's an image of this side takes."""
    return 2 * side.bit_length() - 4
