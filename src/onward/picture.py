"""Images that an evaluation or a sampler hands back."""

import math
from pathlib import Path

import PIL.Image
import torch
from torch import Tensor

from onward.errors import OnwardError


class Picture:
    """A grid of images, given as `[N, C, H, W]` or one `[C, H, W]`: uint8, or floats from 0 to 1; C is 1, 3 or 4."""

    def __init__(self, images: Tensor, columns: int | None = None) -> None:
        images = images.detach().cpu()
        images = images[None] if images.ndim == 3 else images
        if images.ndim != 4 or images.shape[1] not in (1, 3, 4) or not len(images):
            raise OnwardError(f"Picture takes [N, C, H, W] with 1, 3 or 4 channels, not {list(images.shape)}.")
        if images.dtype != torch.uint8:
            images = (images.float().nan_to_num() * 255).round().clamp(0, 255).to(torch.uint8)
        count, channels, height, width = images.shape
        columns = min(columns or math.ceil(math.sqrt(count)), count)
        rows = math.ceil(count / columns)
        cells = torch.cat([images, images.new_zeros(rows * columns - count, channels, height, width)])
        cells = cells.view(rows, columns, channels, height, width).permute(0, 3, 1, 4, 2)
        self.image = PIL.Image.fromarray(cells.reshape(rows * height, columns * width, channels).squeeze(2).numpy())

    def save(self, path: Path) -> None:
        self.image.save(path)
