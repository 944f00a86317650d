"""The discriminator of both versions. Its blocks are named by their side, so that a model of another size fits."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onward.recipes.stylegan.config import Network
from onward.recipes.stylegan.filters import blur, spread
from onward.recipes.stylegan.layers import (
    ROOT_2,
    Conv,
    Dense,
    Mapping,
    activated,
    channels_last,
    leaky,
    one_hot,
    sides_up_to,
    unit_length,
    with_deviation,
)


class Discriminator(nn.Module):
    def __init__(self, config: Network, side: int, channels: int, classes: int) -> None:
        super().__init__()
        self.group, self.classes, self.clamp = config.group, classes, config.clamp
        gain, width, sides = activated(config.version), config.width(4), sides_up_to(side)
        entered = sides if config.version == 1 else [side]
        self.inputs = nn.ModuleDict({str(size): Conv(config.width(size), channels, 1, 1, **gain) for size in entered})  # type: ignore[arg-type]
        self.blocks = nn.ModuleDict({str(size): Block(config, size) for size in sides[1:]})
        self.conv = Conv(width, width + 1, 3, 3, **gain)  # type: ignore[arg-type]
        self.dense = Dense(config.width(2), 16 * width, **gain)  # type: ignore[arg-type]
        projects = classes and config.conditioning == "ada"
        self.score = Dense(width if projects else classes or 1, config.width(2))
        self.embed = Dense(width, classes) if projects else None
        self.mapping = Mapping(width, width, config.label_layers, version=2) if projects else None

    def forward(self, images: Tensor, labels: Tensor, fade: Tensor | None = None) -> Tensor:
        """One score for each image. A growing model takes them at any side, with `fade` as the generator has it."""
        side, images = images.shape[2], channels_last(images)
        x = self._entered(images)
        for size in sides_up_to(side)[:0:-1]:
            x = self.blocks[str(size)](x)
            if fade is not None and size == side:
                x = x + fade.to(x.dtype) * (self._entered(F.avg_pool2d(images, 2)) - x)
        x = leaky(self.conv(with_deviation(x, self.group)), self.clamp)
        scores = self.score(leaky(self.dense(x.flatten(1))))
        if self.embed is not None and self.mapping is not None:
            direction = self.mapping(unit_length(self.embed(one_hot(labels, self.classes))))
            return (scores * direction).sum(1) / scores.shape[1] ** 0.5
        return torch.where(one_hot(labels, self.classes), scores, 0).sum(1) if self.classes else scores[:, 0]

    def _entered(self, images: Tensor) -> Tensor:
        return leaky(channels_last(self.inputs[str(images.shape[2])](images)), self.clamp)


class Block(nn.Module):
    """Halves the side."""

    def __init__(self, config: Network, side: int) -> None:
        super().__init__()
        self.version, self.clamp, gain = config.version, config.clamp, activated(config.version)
        inputs, outputs, residual = config.width(side), config.width(side // 2), config.version == 2 and config.skips
        self.first = Conv(inputs, inputs, 3, 3, **gain)  # type: ignore[arg-type]
        self.second = Conv(outputs, inputs, 3, 3, **({} if residual else gain))  # type: ignore[arg-type]
        self.skip = Conv(outputs, inputs, 1, 1, after=1 / ROOT_2, bias=False) if residual else None

    def forward(self, x: Tensor) -> Tensor:
        h = leaky(self.first(x), self.clamp)
        if self.version == 1:
            kernel = spread(self.second.weight) * self.second.scale
            return leaky(F.conv2d(blur(h, 3, 1), kernel, self.second.bias, stride=2, padding=1))
        if self.skip is None:
            return leaky(self.second(blur(h, 4, 2), stride=2), self.clamp)
        main = leaky(self.second(blur(h, 4, 2), stride=2), self.clamp and self.clamp / ROOT_2)
        return main + self.skip(blur(x, 4, 1, stride=2))
