"""Affine warps that neither blur nor alias: at twice the size, between two low-pass filters (arXiv 2006.06676, B.2).

Padding and filtering are linear along each axis, so each is one matrix. Matrix products and a gather can be
differentiated twice, and the padding is fixed, so no shape depends on the draws.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# fmt: off
_SYM6 = (
    0.015404109327027373, 0.0034907120842174702, -0.11799011114819057, -0.048311742585633, 0.4910559419267466,
    0.787641141030194, 0.3379294217276218, -0.07263752278646252, -0.021060292512300564, 0.04472490177066578,
    0.0017677118642428036, -0.007800708325034148,
)
# fmt: on
_MARGIN = len(_SYM6) // 2 - 1  # half pixels that the last filter reads beyond each edge


class Warp(nn.Module):
    """For square images of one side. They are continued by reflection for one more side, and then by zeros."""

    up: Tensor
    places: Tensor
    down: Tensor
    points: Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        taps = torch.tensor(_SYM6, dtype=torch.float64).view(1, 1, -1) / sum(_SYM6)
        padded = F.pad(torch.eye(side, dtype=torch.float64)[:, None], (side - 1, side - 1), mode="reflect")
        up = F.conv_transpose1d(padded, 2 * taps, stride=2)[:, 0, _MARGIN:-_MARGIN]
        count = 2 * (side + _MARGIN)
        down = F.conv1d(torch.eye(count, dtype=torch.float64)[:, None], taps, stride=2)[:, 0]
        # With zeros for all that lies beyond. Reflection repeats itself, so a third of the columns occur twice.
        columns, places = F.pad(up, (1, 2)).float().T.contiguous().unique(dim=0, return_inverse=True)
        self.register_buffer("up", columns.T.contiguous(), persistent=False)
        self.register_buffer("places", places, persistent=False)
        self.register_buffer("down", down.float(), persistent=False)
        self.register_buffer("points", torch.arange(count) - _MARGIN - (side - 1.0), persistent=False)

    def forward(self, images: Tensor, matrix: Tensor, offset: Tensor) -> Tensor:
        """The output at p reads the input at matrix·p + offset, in pixels from the centre, x right and y down."""
        (count, channels, side, _), size = images.shape, self.up.shape[1]
        fine = (self.up.T @ (images @ self.up)).flatten(2)
        origin = 2 * offset + 3 * (side - 1) + 1
        places = matrix[:, :, :1, None] * self.points + matrix[:, :, 1:, None] * self.points[:, None]
        places = (places + origin[:, :, None, None]).clamp(0, len(self.places) - 2).flatten(2)
        whole = places.floor()
        right, below = (places - whole)[:, :, None].unbind(1)
        columns, rows = self.places[torch.stack([whole, whole + 1], 2).long()].unbind(1)
        corners = (rows[:, :, None] * size + columns[:, None]).flatten(1)
        a, b, c, d = fine.gather(2, corners[:, None].expand(-1, channels, -1)).to(places.dtype).chunk(4, 2)
        read = torch.lerp(torch.lerp(a, b, right), torch.lerp(c, d, right), below)
        return self.down.T @ (read.view(count, channels, len(self.points), -1) @ self.down)


def rotation(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)


def scaling(x: Tensor, y: Tensor) -> Tensor:
    return torch.diag_embed(torch.stack([x, y], 1))


def product(first: Tensor, *others: Tensor) -> Tensor:
    """Of small matrices, by sums: mixed precision or TF32 would move a coordinate by a visible part of a pixel."""
    for other in others:
        first = (first[:, :, :, None] * other[:, None]).sum(2)
    return first
