"""Graph Convolutional Units: pixels are assigned softly to a few vertices, which talk, and hand the result back."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SCALES = (0.05, 0.95)  # a channel that is constant within a cluster must not shut every later pixel out of it
_NEGLIGIBLE = 1e-20  # assignments are nearly hard, and CPUs are slow with the denormal numbers that this gives


class Unit(nn.Module):
    def __init__(self, channels: int, vertices: int, width: int, norm: bool) -> None:
        super().__init__()
        self.anchors, self.scale_logits, self.mixing = (
            nn.Parameter(nn.init.xavier_uniform_(torch.empty(shape)))
            for shape in ((vertices, channels), (vertices, channels), (channels, width))
        )
        self.norm = nn.BatchNorm1d(width) if norm else nn.Identity()

    def forward(self, residuals: Tensor) -> Tensor:
        """From each vertex's summed residual [N, V, d] to its features after the graph convolution, [N, V, width]."""
        # Dividing by the vertex's mass first would not change the direction. An empty vertex comes out as 0.
        z = F.normalize(residuals, dim=2, eps=1e-6)
        return F.relu(self.norm((z @ z.mT @ (z @ self.mixing)).flatten(0, 1))).unflatten(0, z.shape[:2])


class Units(nn.Module):
    """Units side by side on the same features. They share their products, and no [pixels, V, d] tensor is made."""

    def __init__(self, channels: int, vertices: Sequence[int], width: int, norm: bool) -> None:
        super().__init__()
        self.vertices = list(vertices)
        # Not a ModuleList, whose entries are sharded one by one: `assign` reads all their anchors at once.
        self.units: Any = nn.Module()
        for number, count in enumerate(vertices):
            self.units.add_module(str(number), Unit(channels, count, width, norm))

    def assign(self, x: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """For pixels [N, P, d], of which `real` are no padding: Q as [N, P, ΣV], and the residuals as [N, ΣV, d]."""
        anchors = torch.cat([unit.anchors for unit in self.units.children()])
        scales = torch.cat([unit.scale_logits for unit in self.units.children()]).sigmoid()
        precision = scales**-2
        closeness = x @ (anchors * precision).T - (x.square() @ precision.T + (anchors**2 * precision).sum(1)) / 2
        q = torch.cat([part.softmax(2) for part in closeness.split(self.vertices, 2)], 2)
        q = torch.where(real[..., None] & ~(q < _NEGLIGIBLE), q, 0)
        return q, (q.mT @ x - q.sum(1)[..., None] * anchors) / scales

    def forward(self, features: Tensor, extents: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Each unit's output is its columns of the maps [N, H, W, ΣV] times its vertices' features."""
        count, _, height, width = features.shape
        with torch.autocast(features.device.type, enabled=False):  # distances are small differences of large sums
            x = features.permute(0, 2, 3, 1).flatten(1, 2).to(torch.promote_types(features.dtype, torch.float32))
            q, residuals = self.assign(x, inside(extents, height, width).flatten(1))
            parts = zip(self.units.children(), residuals.split(self.vertices, 1), strict=True)
            return q.view(count, height, width, -1), [unit(part) for unit, part in parts]

    @torch.no_grad()
    def place(self, points: Tensor) -> None:
        """Put the vertices at the centres of k-means clusters of these features [P, d], scaled by their spread."""
        for unit, count in zip(self.units.children(), self.vertices, strict=True):
            centres, members = k_means(points, count)
            variance = (members.T @ points.square()) / members.sum(0).clamp(min=1)[:, None] - centres.square()
            unit.anchors.copy_(centres)
            unit.scale_logits.copy_((variance.clamp(min=0) + 1e-6).sqrt().clamp(*_SCALES).logit())


def inside(extents: Tensor, height: int, width: int) -> Tensor:
    """[N, height, width]: whether each place lies within its image's extent."""
    rows, columns = (
        torch.arange(n, device=extents.device) < extents[:, i, None] for i, n in enumerate((height, width))
    )
    return rows[:, :, None] & columns[:, None]


def k_means(points: Tensor, count: int, rounds: int = 25) -> tuple[Tensor, Tensor]:
    """Lloyd's algorithm from a k-means++ start: the centres, and each point's cluster as a one-hot row."""
    centres = points[torch.randint(len(points), (1,))]
    while len(centres) < count:
        far = torch.cdist(points, centres).amin(1).square() + 1e-12
        centres = torch.cat([centres, points[torch.multinomial(far, 1)]])
    for _ in range(rounds):
        members = F.one_hot(torch.cdist(points, centres).argmin(1), count).to(points.dtype)
        sizes = members.sum(0)[:, None]
        centres = torch.where(sizes > 0, members.T @ points / sizes, centres)
    return centres, members
