"""Where the lines between rows and between columns lie.

Each kind of splitter gives logits [B, L, M] for the rows and for the columns: L counts pixels across the lines, and M
steps along them.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from onward import Mean
from onward.recipes.tables.frame import Conv, Frame
from onward.recipes.tables.table import Lines

_PARTS, _DILATIONS = 4, (1, 2, 4, 8, 16)


class PixelSplitter(nn.Module):
    """The published one, with both first convolutions as one. A feature has a logit for each pixel that it spans."""

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.hidden, self.stride = Conv(channels, 2 * width, 3), stride
        self.rows, self.columns = nn.Linear(width, stride), nn.Linear(width, stride)

    def forward(self, x: Tensor, frame: Frame) -> tuple[Tensor, Tensor]:
        weight, bias = torch.block_diag(self.rows.weight, self.columns.weight), (self.rows.bias, self.columns.bias)
        logits = F.linear(self.hidden(x, frame).relu().permute(0, 2, 3, 1), weight, torch.cat(bias))
        rows, columns = logits.float().split(self.stride, 3)
        return rows.transpose(2, 3).flatten(1, 2), columns.permute(0, 2, 3, 1).flatten(1, 2)


class LineSplitter(nn.Module):
    """For a small backbone, which cannot see along a whole line: features are pooled along it, and then compared with
    those of the lines around it and of the whole table.
    """

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.rows, self.columns = _Across(channels, width, stride), _Across(channels, width, stride)

    def forward(self, x: Tensor, frame: Frame) -> tuple[Tensor, Tensor]:
        x = x.relu().permute(0, 2, 3, 1)
        count, height, width, _ = x.shape
        rows = frame.means(1, width, _PARTS)[:, None] @ x
        columns = (frame.means(0, height, _PARTS) @ x.flatten(2)).view(count, _PARTS, width, -1).transpose(1, 2)
        return self.rows(rows.flatten(2), frame, 0), self.columns(columns.flatten(2), frame, 1)


class _Across(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(_PARTS * channels, width), nn.Linear(width, stride)
        self.near = nn.ModuleList(nn.Linear(3 * width, width) for _ in _DILATIONS)
        self.whole = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in _DILATIONS)
        self.out = nn.ModuleList(nn.Linear(width, width) for _ in _DILATIONS)

    def forward(self, pooled: Tensor, frame: Frame, axis: int) -> Tensor:
        x, length = self.first(pooled), pooled.shape[1]
        inside, mean = frame.inside(axis, length)[..., None], frame.means(axis, length)
        for near, whole, out, step in zip(self.near, self.whole, self.out, _DILATIONS, strict=True):
            own = F.layer_norm(x, x.shape[2:]) * inside
            wide = F.pad(own, (0, 0, step, step))
            x = x + out((near(torch.cat([wide[:, :length], own, wide[:, -length:]], 2)) + whole(mean @ own)).relu())
        return self.last(x).float().flatten(1)[..., None]


def profile(logits: Tensor, frame: Frame, axis: int) -> Tensor:
    """[B, L]: how likely each line of pixels is to be a separator."""
    along = frame.inside(1 - axis, logits.shape[2])[:, None]
    return (logits.detach().sigmoid() * along).sum(2) / along.sum(2)


def loss(logits: Tensor, separators: Tensor, frame: Frame, axis: int, weight: float) -> Mean:
    """Summed over the tables' own pixels, and divided by those of their separators."""
    inside = frame.inside(axis, logits.shape[1])[..., None] & frame.inside(1 - axis, logits.shape[2])[:, None]
    targets = separators[..., None] & inside
    errors = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
    return Mean(errors, inside, weight, count=targets)


def lines_of(profile: NDArray[np.float32], narrowest: int = 1) -> Lines:
    """The peak of each run above a half. Runs are one if no band of `narrowest` pixels fits between them."""
    edges = np.flatnonzero(np.diff(profile > 0.5, prepend=False, append=False))
    dips = 1 + 2 * np.flatnonzero(edges[2::2] - edges[1:-1:2] < narrowest)
    if len(runs := np.delete(edges, np.r_[dips, dips + 1]).reshape(-1, 2)) <= 2:
        return np.array([0, len(profile) - 1])
    return np.array([start + profile[start:stop].argmax() for start, stop in runs])


def closed_lines(profile: NDArray[np.float32], narrowest: int = 1) -> Lines:
    """Both margins are separators in every label, so a row is not lost where the text touches the image's edge."""
    profile = profile.copy()
    profile[[0, -1]] = profile[[0, -1]].clip(0.501)
    return lines_of(profile, narrowest)
