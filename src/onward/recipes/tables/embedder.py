"""A vector for each position of a grid, and the line under the header."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from onward.recipes.tables.frame import Frame
from onward.recipes.tables.table import Lines

BINS = 3

# Not cuDNN's, which makes a plan for each shape, as grids have any.
_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Grids:
    """The lines of a batch's tables, padded by repeating the last: `rows` is [B, R + 1] and `columns` [B, C + 1]."""

    def __init__(self, rows: Sequence[Lines], columns: Sequence[Lines], device: torch.device) -> None:
        self.rows, self.columns = (_padded(lines).to(device, non_blocking=True) for lines in (rows, columns))
        self.has_row, self.has_column = self.rows.diff() > 0, self.columns.diff() > 0
        self.inside = self.has_row[:, :, None] & self.has_column[:, None]
        self.has_line = F.pad(self.has_row, (1, 0), value=True)


def _padded(lines: Sequence[Lines]) -> Tensor:
    places = np.arange(max(map(len, lines)))
    return torch.from_numpy(np.stack([own.take(places, mode="clip") for own in lines]))


class Attention(nn.Module):
    """Residual self-attention, with no output projection."""

    def __init__(self, width: int, heads: int, key_width: int) -> None:
        super().__init__()
        self.heads, self.widths = heads, [heads * key_width, heads * key_width, width]
        self.project = nn.Linear(width, sum(self.widths))

    def forward(self, x: Tensor, present: Tensor) -> Tensor:
        parts = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.project(x).split(self.widths, 2))
        (queries, keys, values), mask = parts, present[:, None, None]
        with sdpa_kernel(_ANY_SHAPE):
            mixed = F.scaled_dot_product_attention(queries, keys, values, mask, scale=x.shape[2] ** -0.5)
        return x + mixed.transpose(1, 2).flatten(2)


class Divide(nn.Module):
    """Logits over the row lines."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention, self.logit = Attention(width, heads, width), nn.Linear(width, 1)

    def forward(self, features: Tensor, frame: Frame, grids: Grids) -> Tensor:
        rows = grids.rows // (frame.canvas[0] // features.shape[2])
        pixels = features.permute(0, 2, 3, 1)[torch.arange(len(rows), device=rows.device)[:, None], rows]
        lines = (frame.means(1, pixels.shape[2])[:, None] @ pixels)[:, :, 0]
        logits = self.logit(self.attention(lines, grids.has_line))[..., 0].float()
        return logits.masked_fill(~grids.has_line, -torch.inf)


def aligned(features: Tensor, frame: Frame, grids: Grids, samples: int) -> Tensor:
    """RoIAlign of every grid position, as [B, R, C, BINS² × channels]. On a grid, it is a matrix for each axis."""
    count, channels, height, width = features.shape
    stride, sizes = frame.canvas[0] // height, frame.sizes_in(features)

    def matrix(lines: Tensor, size: Tensor, length: int) -> Tensor:
        fractions = (torch.arange(BINS * samples, device=lines.device) + 0.5) / (BINS * samples)
        places = lines[:, :-1, None] / stride + (lines.diff() / stride).clamp(1)[..., None] * fractions
        places = places.flatten(1).minimum(size[:, None] - 1)[..., None]
        weights = (1 - (places - torch.arange(length, device=lines.device)).abs()).relu()
        return weights.unflatten(1, (-1, samples)).mean(2)

    rows = matrix(grids.rows, sizes[:, 0], height) @ features.permute(0, 2, 3, 1).flatten(2)
    rows = rows.view(count, -1, width, channels).transpose(1, 2).flatten(2)
    bins = matrix(grids.columns, sizes[:, 1], width) @ rows
    bins = bins.view(count, grids.has_column.shape[1], BINS, -1, BINS, channels)
    return bins.permute(0, 3, 1, 4, 2, 5).flatten(3)


class Embedder(nn.Module):
    """[B, R, C, width]."""

    def __init__(self, channels: int, width: int, heads: int, samples: int, convolutions: int) -> None:
        super().__init__()
        self.samples = samples
        self.look = nn.Sequential(nn.Linear(BINS**2 * channels, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.place, self.norm = nn.Sequential(nn.Linear(4, width), nn.LayerNorm(width)), nn.LayerNorm(width)
        self.near = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(convolutions))
        self.rows, self.columns = Attention(width, heads, width // heads), Attention(width, heads, width // heads)

    def forward(self, features: Tensor, frame: Frame, grids: Grids) -> Tensor:
        y, x = (grids.rows / frame.sizes[:, :1])[:, :, None], (grids.columns / frame.sizes[:, 1:])[:, None]
        boxes = torch.stack(torch.broadcast_tensors(x[..., :-1], y[:, :-1], x[..., 1:], y[:, 1:]), 3)
        x = self.norm(self.look(aligned(features, frame, grids, self.samples)) + self.place(boxes))
        for attention, present in ((self.rows, grids.has_column), (self.columns, grids.has_row)):
            present = present[:, None].expand(x.shape[:3]).flatten(0, 1)
            x = attention(x.flatten(0, 1), present).view(x.shape).transpose(1, 2)
        for conv in self.near:
            own = F.layer_norm(x, x.shape[3:]).relu() * grids.inside[..., None]
            x = x + conv(own.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return x
