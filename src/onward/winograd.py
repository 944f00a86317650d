"""3×3 convolutions on a CPU with a quarter of the multiplications (Lavin and Gray, arXiv 1509.09308).

Each 6×6 patch of the input, and the kernel, are evaluated as polynomials at six points along each axis. There the
convolution is 36 plain matrix products, from which a 4×4 tile of the output is interpolated.
"""

import math
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from onward.products import Rate

_TILE, _PATCH = 4, 6
_POINTS = (0, 0.75, -0.75, 1.5, -1.5)  # with infinity. They round less than whole numbers do
# Transforms are bound by memory, so quicker arithmetic needs wider layers to hide them.
_NARROWEST = 112 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 80


def _transforms() -> tuple[Tensor, Tensor, Tensor]:
    """For a patch, a kernel and a tile, each over both axes at once."""

    def evaluation(terms: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1:]])

    matrices = np.linalg.inv(evaluation(_PATCH)).T, evaluation(3), evaluation(_TILE).T
    patch, kernel, tile = (torch.from_numpy(np.kron(matrix, matrix)).float() for matrix in matrices)
    return patch, kernel, tile


_OF_PATCH, _OF_KERNEL, _TO_TILE = _transforms()


def _rows(count: int, height: int, width: int, dilation: int, border: int) -> tuple[Tensor, Tensor]:
    """Where each pixel of each patch lies in the list of pixels, whose last entry is the padding; and where each pixel
    of the output lies in the list of tiles. A dilated convolution is a plain one on each interleaved grid.
    """

    def axis(length: int) -> tuple[Tensor, Tensor, Tensor]:
        span = _TILE * dilation
        corners = (torch.arange(math.ceil(length / span))[:, None] * span + torch.arange(dilation)).flatten()
        places = torch.arange(length)
        reads = corners + dilation * (torch.arange(_PATCH)[:, None] - 1) + border
        return reads, places % span // dilation, places // span * dilation + places % dilation

    (rows, row_in_tile, tile_row), (columns, column_in_tile, tile_column) = axis(height), axis(width)
    down, across, images = rows.shape[1], columns.shape[1], torch.arange(count)[:, None, None]
    rows, columns = rows[:, None, None, :, None], columns[:, None, None, :]
    height, width = height + 2 * border, width + 2 * border
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    patches = torch.where(inside, (images * height + rows) * width + columns, count * height * width)
    within = row_in_tile[:, None] * _TILE + column_in_tile
    tiles = ((within * count + images) * down + tile_row[:, None]) * across + tile_column
    return patches.flatten(), tiles.flatten()


_remembered_rows = lru_cache(maxsize=16)(_rows)


def _pays(x: Tensor, out: int, dilation: int) -> bool:
    """Transforming the patches must be cheap beside the products, and so must transforming the kernels."""
    if Rate.halved or not x.is_cpu or x.dtype != torch.float32 or x.ndim != 4 or torch.is_autocast_enabled("cpu"):
        return False
    (count, channels, height, width), span = x.shape, _TILE * dilation
    covered = math.ceil(height / span) * math.ceil(width / span) * span**2
    wide = 2 * channels * out >= _NARROWEST * (channels + out)
    return wide and count * height * width >= 512 and covered <= 1.6 * height * width


def convolve(x: Tensor, weight: Tensor, dilation: int = 1, bias: Tensor | None = None, padded: bool = False) -> Tensor:
    """`F.conv2d` with a 3×3 kernel and `padding=dilation`, or none if `x` is `padded` already, to a relative 2e-6.
    Where nothing is gained, it is that.
    """
    border = dilation * padded
    if not _pays(x, len(weight), dilation):
        return F.conv2d(x, weight, bias, 1, dilation - border, dilation)
    (count, channels, height, width), out = x.shape, len(weight)
    height, width = height - 2 * border, width - 2 * border
    rows = _rows if torch.compiler.is_compiling() else _remembered_rows
    patches, tiles = rows(count, height, width, dilation, border)
    pixels = F.pad(x.permute(0, 2, 3, 1).reshape(-1, channels), (0, 0, 0, 1))
    values = (_OF_PATCH @ pixels.index_select(0, patches).view(_PATCH**2, -1)).view(_PATCH**2, -1, channels)
    kernels = (_OF_KERNEL @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(_PATCH**2, channels, out)
    result = (_TO_TILE @ (values @ kernels).view(_PATCH**2, -1)).view(-1, out)
    result = result.index_select(0, tiles)
    return (result if bias is None else result + bias).view(count, height, width, out).permute(0, 3, 1, 2)


class _Conv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.dilation[0], self.bias)


def adopt(model: nn.Module) -> None:
    """Make the model's plain 3×3 convolutions of stride 1 use `convolve`. Its weights and their names stay."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and layer.padding == layer.dilation == layer.dilation[::-1]:
            shape = layer.kernel_size, layer.stride, layer.groups, layer.padding_mode
            layer.__class__ = _Conv2d if shape == ((3, 3), (1, 1), 1, "zeros") else nn.Conv2d
