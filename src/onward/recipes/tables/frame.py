"""Tables of several sizes on one canvas, in such a way that none can tell.

Before each convolution, every table is mirrored about its own edges, as it would be alone. The mirror image fills the
rest of the canvas, so batch statistics see nothing but tables either.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onward import winograd


class Frame:
    """Each table lies in the top left corner, and its height and width are multiples of every stride."""

    def __init__(self, sizes: Sequence[Sequence[int]], canvas: Sequence[int], device: torch.device) -> None:
        self.sizes, self.canvas = torch.tensor(sizes).to(device, non_blocking=True), canvas
        self._sources: dict[tuple[int, int, bool], Tensor] = {}

    def sizes_in(self, x: Tensor) -> Tensor:
        """[B, 2], in the features' own positions."""
        return self.sizes // (self.canvas[0] // x.shape[2])

    def inside(self, axis: int, length: int) -> Tensor:
        """[B, length]: which of so many even steps along the canvas belong to each table."""
        return torch.arange(length, device=self.sizes.device) * self.canvas[axis] < self.sizes[:, axis, None] * length

    def means(self, axis: int, length: int, parts: int = 1) -> Tensor:
        """[B, parts, length]: the weights that average over each of so many even parts of a table."""
        places = (torch.arange(length, device=self.sizes.device) + 0.5) * (self.canvas[axis] / length)
        part = (places * parts / self.sizes[:, axis, None]).floor()
        weights = (part[:, None] == torch.arange(parts, device=part.device)[:, None]).float()
        return weights / weights.sum(2, keepdim=True).clamp(1)

    def extended(self, x: Tensor, border: int, mirrored: bool = True) -> Tensor:
        """With a border all round, and with each table mirrored beyond its edges, or else its edges repeated."""
        count, channels, height, width = x.shape
        if (key := (height, border, mirrored)) not in self._sources:
            lasts = (self.sizes_in(x) - 1).T[..., None]
            places = [torch.arange(-border, length + border, device=x.device) for length in (height, width)]
            rows, columns = (
                last - (own % (2 * last).clamp(1) - last).abs() if mirrored else own.clamp(0).minimum(last)
                for own, last in zip(places, lasts, strict=True)
            )
            rows = rows + height * torch.arange(count, device=x.device)[:, None]
            self._sources[key] = (rows[:, :, None] * width + columns[:, None]).flatten()
        pixels = x.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, self._sources[key])
        return pixels.view(count, height + 2 * border, width + 2 * border, channels).permute(0, 3, 1, 2)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1) -> Tensor:
        side = weight.shape[-1]
        x = self.extended(x, side // 2) if side > 1 else x
        if (side, stride) == (3, 1):
            return winograd.convolve(x, weight, bias=bias, padded=True)
        return F.conv2d(x, weight, bias, stride)

    def doubled(self, x: Tensor) -> Tensor:
        return F.interpolate(self.extended(x, 0, mirrored=False), scale_factor=2, mode="bilinear")


class Conv(nn.Conv2d):
    def forward(self, x: Tensor, frame: Frame) -> Tensor:  # type: ignore[override]
        return frame.convolve(x, self.weight, self.bias, self.stride[0])
