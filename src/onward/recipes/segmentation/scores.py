"""From logits to a class for each pixel of the original, and from those to scores."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from onward.recipes.segmentation import resampling

_VALUES_AT_ONCE = 2**21  # on a CPU, few enough to stay in its cache
_VALUES_AT_ONCE_ON_A_GPU = 2**26


def bands(logits: Sequence[Tensor], size: tuple[int, int]) -> Iterator[Tensor]:
    """Each scale's logits [C, h, w] at `size`, as [rows, W, C] a few rows at a time, so that memory stays bounded.
    Several scales give their mean probability, and one its logits, which rank the classes alike.
    """
    (height, width), classes = size, len(logits[0])
    rows = max(1, (_VALUES_AT_ONCE if logits[0].is_cpu else _VALUES_AT_ONCE_ON_A_GPU) // (width * classes))
    scales = [each.float().permute(1, 2, 0).contiguous() for each in logits]
    downs = [resampling.bilinear(len(each), height, (height, len(each)), each).split(rows) for each in scales]
    for parts in zip(*downs, strict=True):
        total = None
        for each, down in zip(scales, parts, strict=True):
            with torch.autocast(each.device.type, enabled=False):
                band = (down @ each.flatten(1)).view(1, len(down), -1, classes).permute(0, 3, 1, 2)
            band = F.interpolate(band, (len(down), width), mode="bilinear")[0].permute(1, 2, 0)
            band = band.softmax(2).div_(len(scales)) if len(scales) > 1 else band
            total = band if total is None else total.add_(band)
        assert total is not None
        yield total


def classes_of(logits: Sequence[Tensor], size: tuple[int, int]) -> Tensor:
    dtype = torch.uint8 if len(logits[0]) <= 256 else torch.int32
    # Made beforehand: a small result kept from each band would pin the large blocks freed around it.
    classes, top = torch.empty(size, dtype=dtype, device=logits[0].device), 0
    for band in bands(logits, size):
        classes[top : top + len(band)] = band.max(2).indices
        top += len(band)
    return classes


def confusion(targets: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """Rows are the truth. Unlabelled pixels land in a row that is dropped."""
    cells = ((targets.long() + 1) * classes + predicted).flatten()
    return torch.bincount(cells, minlength=(classes + 1) * classes).view(-1, classes)[1:]


def summary(matrix: Tensor, names: Sequence[str]) -> dict[str, float]:
    """`miou` counts a class that is neither there nor predicted as 0, as published figures do; `miou_present` leaves
    it out, and its own IoU is not a number.
    """
    matrix = matrix.cpu().double()
    hits = matrix.diagonal()
    ious = (hits / (matrix.sum(0) + matrix.sum(1) - hits)).tolist()
    present = [iou for iou in ious if not math.isnan(iou)]
    return {
        "miou": sum(present) / len(ious),
        "miou_present": sum(present) / max(len(present), 1),
        "pixel_accuracy": float(hits.sum() / matrix.sum().clamp(min=1)),
    } | {f"iou/{name}": iou for name, iou in zip(names, ious, strict=True)}
