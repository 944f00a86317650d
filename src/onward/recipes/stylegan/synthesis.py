"""From styles to an image, in both versions.

Each has `reads`: for every style that it takes, which of the w's makes it and how wide it is; and `noise_sides`.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onward import winograd
from onward.precision import unmixed
from onward.recipes.stylegan.config import Network
from onward.recipes.stylegan.filters import blur, doubled, smoothly_doubled, spread
from onward.recipes.stylegan.layers import (
    EPSILON,
    ROOT_2,
    Conv,
    Scaled,
    channels_last,
    leaky,
    per_channel,
    sides_up_to,
)


class FirstSynthesis(nn.Module):
    def __init__(self, config: Network, side: int, channels: int) -> None:
        super().__init__()
        self.noise_sides = [size for size in sides_up_to(side) for _ in range(2)]
        widths = list(map(config.width, self.noise_sides))
        self.reads = [(i, 2 * width) for i, width in enumerate(widths)]
        self.layers = nn.ModuleList(
            NormalisedLayer(widths[i - 1] if i else None, width, up=i % 2 == 0) for i, width in enumerate(widths)
        )
        self.outputs = nn.ModuleList(Conv(channels, width, 1, 1) for width in widths[::2])

    def forward(self, styles: list[Tensor], noises: list[Tensor], fade: Tensor | None = None) -> Tensor:
        """As large as the given styles reach. `fade` is the share of the image from the size before."""
        x = coarse = None
        for i, style in enumerate(styles):
            if fade is not None and i == len(styles) - 2:
                coarse = doubled(self.outputs[i // 2 - 1](x))
            x = self.layers[i](x, style, noises[i])
        image = self.outputs[len(styles) // 2 - 1](x).to(styles[0].dtype)
        return image if coarse is None or fade is None else image + fade * (coarse - image)


class NormalisedLayer(nn.Module):
    def __init__(self, inputs: int | None, outputs: int, up: bool) -> None:
        super().__init__()
        self.up, self.scale = up, ROOT_2 / (9 * (inputs or 1)) ** 0.5
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3) if inputs else torch.ones(1, outputs, 4, 4))
        self.bias, self.noise_gain = nn.Parameter(torch.zeros(outputs)), nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor | None, style: Tensor, noise: Tensor) -> Tensor:
        if x is None:
            x = channels_last(self.weight.expand(len(style), -1, -1, -1))
        elif self.up:
            kernel = spread(self.weight).flip(2, 3).transpose(0, 1) * (4 * self.scale)
            x = blur(F.conv_transpose2d(x, kernel, stride=2, padding=1), 3, 1)
        else:
            x = winograd.convolve(x, self.weight * self.scale)
        x = leaky(torch.addcmul(x, noise.to(x.dtype), per_channel(self.noise_gain, x)).add_(per_channel(self.bias, x)))
        centred = x - x.mean((2, 3), keepdim=True)
        variance = centred.to(style.dtype).square().mean((2, 3))
        scale, shift = style.chunk(2, 1)
        return torch.addcmul(per_channel(shift, x), centred, per_channel((1 + scale) * (variance + EPSILON).rsqrt(), x))


class SecondSynthesis(nn.Module):
    def __init__(self, config: Network, side: int, channels: int) -> None:
        super().__init__()
        self.noise_sides = [size for size in sides_up_to(side) for _ in range(2)][1:]
        widths = [config.width(4), *map(config.width, self.noise_sides)]
        self.const = nn.Parameter(torch.randn(1, widths[0], 4, 4))
        self.layers, self.outputs = nn.ModuleList(), nn.ModuleList()
        self.reads: list[tuple[int, int]] = []
        for i, (inputs, outputs) in enumerate(zip(widths, widths[1:], strict=False)):  # noqa: RUF007
            self.layers.append(ModulatedLayer(inputs, outputs, up=i % 2 == 1, clamp=config.clamp))
            self.reads.append((i, inputs))
            if i % 2 == 0:
                self.outputs.append(ModulatedOutput(channels, outputs, 1, 1))
                self.reads.append((i + 1, outputs))

    def forward(self, styles: list[Tensor], noises: list[Tensor], fade: None = None) -> Tensor:
        x, image, each = channels_last(self.const.expand(len(styles[0]), -1, -1, -1)), None, iter(styles)
        for i, layer in enumerate(self.layers):
            x = layer(x, next(each) + 1, noises[i])
            if i % 2 == 0:
                detail = self.outputs[i // 2](x, next(each) + 1)
                image = detail if image is None else detail + smoothly_doubled(image)
        assert image is not None
        return image


class ModulatedLayer(Scaled):
    """Scaling the input by the style, and the output by the demodulation, lets all samples share one kernel."""

    def __init__(self, inputs: int, outputs: int, up: bool, clamp: float | None) -> None:
        super().__init__(outputs, inputs, 3, 3)
        self.up, self.clamp = up, clamp
        self.noise_gain = nn.Parameter(torch.zeros(()))

    def convolved(self, x: Tensor, style: Tensor) -> tuple[Tensor, Tensor]:
        """The modulated convolution, and the factors that demodulate it."""
        weight = self.weight * self.scale
        with unmixed(x):
            factors = (style.square() @ weight.square().sum((2, 3)).T + EPSILON).rsqrt()
        if x.dtype == torch.float16:  # which a large style would overflow
            largest = style.detach().abs().amax(1, keepdim=True).clamp(min=1)
            style, factors = style / largest, factors * largest
        x = x * per_channel(style, x)
        if self.up:
            return blur(F.conv_transpose2d(x, weight.flip(2, 3).transpose(0, 1), stride=2), 4, 1), 4 * factors
        return winograd.convolve(x, weight), factors

    def forward(self, x: Tensor, style: Tensor, noise: Tensor) -> Tensor:
        x, factors = self.convolved(x, style)
        x = torch.addcmul(per_channel(ROOT_2 * self.scaled_bias(), x), x, per_channel(ROOT_2 * factors, x))
        return leaky(x.add_((ROOT_2 * self.noise_gain * noise).to(x.dtype)), self.clamp)


class ModulatedOutput(Scaled):
    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        """With so few outputs, a kernel for each sample is less work than scaling the input."""
        kernels = (self.scale * style)[:, :, None] * self.weight.flatten(1).T
        pixels = (x.permute(0, 2, 3, 1).flatten(1, 2) @ kernels).to(style.dtype) + self.scaled_bias()
        return pixels.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
