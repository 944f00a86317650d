"""The classifier over an encoder's features and their context. The names of the weights are CSAIL's.

Both kinds of context have few degrees of freedom: a GCU's output is its vertices' features spread by the assignments,
and a pyramid branch's is its bins' features spread by bilinear weights. So the classifier's 3×3 convolution runs over
those few maps, with kernels made for each image, and the thousands of channels are never laid out.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onward import winograd
from onward.recipes.segmentation import resampling
from onward.recipes.segmentation.config import Head
from onward.recipes.segmentation.gcu import Units

BINS = (1, 2, 3, 6)


class Pyramid(nn.ModuleList):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__(nn.Sequential(nn.Identity(), *_block(channels, width, 1)) for _ in BINS)

    def forward(self, features: Tensor, extents: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Maps [N, H, W, Σ bins²], and each branch's features [N, bins², width]. Padding is in no bin."""
        x, pools, spreads = features.permute(0, 2, 3, 1), [], []
        axes = [(extents[:, axis, None, None], x.shape[axis + 1]) for axis in (0, 1)]
        for bins in BINS:
            down, across = (resampling.pooling(real, bins, length, x) for real, length in axes)
            pools.append((down[:, :, None, :, None] * across[:, None, :, None]).flatten(3).flatten(1, 2))
            down, across = (resampling.bilinear(bins, real, (length, bins), x) for real, length in axes)
            spreads.append((down[:, :, None, :, None] * across[:, None, :, None]).flatten(3))
        pooled = (torch.cat(pools, 1) @ x.flatten(1, 2)).split([bins**2 for bins in BINS], 1)
        return torch.cat(spreads, 3), [
            branch(p.mT[..., None])[..., 0].mT for branch, p in zip(self, pooled, strict=True)
        ]


class Classifier(nn.Module):
    def __init__(self, settings: Head, channels: int, earlier_channels: int | None, classes: int) -> None:
        super().__init__()
        self.kind, added = settings.kind, 0
        if settings.kind == "gcu":
            self.gcu = Units(channels, settings.vertices, settings.vertex_width, settings.vertex_norm)
            added = len(settings.vertices) * settings.vertex_width
        elif settings.kind == "ppm":
            self.ppm, added = Pyramid(channels, settings.width), len(BINS) * settings.width
        last = nn.Dropout2d(settings.dropout), nn.Conv2d(settings.width, classes, 1)
        self.conv_last = _Last(*_block(channels + added, settings.width, 3, _WithContext), *last)
        if earlier_channels:
            width = max(channels // 4, 1)
            self.cbr_deepsup = nn.Sequential(*_block(earlier_channels, width, 3), nn.Dropout2d(settings.dropout))
            self.conv_last_deepsup = nn.Conv2d(width, classes, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
            elif isinstance(layer, nn.BatchNorm2d):
                nn.init.constant_(layer.bias, 1e-4)

    def forward(self, features: Tensor, extents: Tensor) -> Tensor:
        """`extents` [N, 2] is how many rows and columns of features are not padding."""
        context = () if self.kind == "plain" else self.get_submodule(self.kind)(features, extents)
        return self.conv_last(features, *context)

    def auxiliary(self, earlier: Tensor) -> Tensor:
        return self.conv_last_deepsup(self.cbr_deepsup(earlier))


class _Last(nn.Sequential):
    def forward(self, x: Tensor, maps: Tensor | None = None, parts: Sequence[Tensor] = ()) -> Tensor:  # type: ignore[override]
        first, *rest = self
        x = first(x) if maps is None else first(x, maps, parts)
        for layer in rest:
            x = layer(x)
        return x


class _WithContext(nn.Conv2d):
    def forward(self, x: Tensor, maps: Tensor | None = None, parts: Sequence[Tensor] = ()) -> Tensor:
        """The convolution of `x` followed by the channels `maps[..., own] @ part` of each part."""
        if maps is None:
            return winograd.convolve(x, self.weight)
        own, *weights = self.weight.permute(0, 2, 3, 1).split([x.shape[1], *(part.shape[2] for part in parts)], 3)
        kernels = [part @ weight.flatten(0, 2).T for part, weight in zip(parts, weights, strict=True)]
        taps = torch.cat(kernels, 1).unflatten(2, (-1, 9)).permute(0, 3, 1, 2).flatten(1, 2)  # [N, 9V, out]
        count, height, width, _ = maps.shape
        maps = F.pad(maps, (0, 0, 1, 1, 1, 1))
        around = torch.cat([maps[:, i : i + height, j : j + width] for i in range(3) for j in range(3)], 3)
        context = (around.flatten(1, 2) @ taps).view(count, height, width, -1).permute(0, 3, 1, 2)
        return winograd.convolve(x, own.permute(0, 3, 1, 2)) + context


def _block(channels: int, width: int, kernel: int, kind: type[nn.Conv2d] = nn.Conv2d) -> list[nn.Module]:
    convolution = kind(channels, width, kernel, padding=kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
