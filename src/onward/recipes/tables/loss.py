"""The five terms of a batch."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onward import Mean
from onward.recipes.tables import config, labels, splitter
from onward.recipes.tables.inputs import Page
from onward.recipes.tables.network import Network
from onward.recipes.tables.table import Table


def terms(model: Network, pixels: Tensor, pages: Sequence[Page], weights: config.Loss) -> dict[str, Mean]:
    split, device, found = model.split(pixels, pages), pixels.device, {}
    for axis, name in enumerate(("rows", "columns")):
        targets = np.stack([labels.separators(page.edges[axis], pixels.shape[1 + axis]) for page in pages])
        separators = torch.from_numpy(targets).to(device, non_blocking=True)
        found[name] = splitter.loss(split.logits[axis], separators, split.frame, axis, weights.split)

    finer = [
        labels.with_false_lines(page.table, *map(labels.lines_to_train_on, profiles, page.edges))
        for page, profiles in zip(pages, split.profiles, strict=True)
    ]
    tables, rows, columns = zip(*finer, strict=True)
    header, embeddings = model.embed(split, pages, rows, columns)
    counts = [len(table.cells) for table in tables]
    layout, kinds, headers = (own.to(device, non_blocking=True) for own in _targets(tables, embeddings.shape[1:3]))
    with torch.autocast(device.type, enabled=False):
        logits, masks, classes = model.merger(embeddings, layout, counts)
    counted = (kinds >= 0)[..., None] & (layout.flatten(1) >= 0)[:, None]
    if model.is_local:
        counted = counted & _with_next(masks.unflatten(2, layout.shape[1:])).flatten(2)
    merge = F.binary_cross_entropy_with_logits(logits, masks.to(logits.dtype), reduction="none") * counted
    classes = F.cross_entropy(classes.mT, kinds, ignore_index=-1, reduction="none")
    cells = (kinds >= 0).sum(1)
    return found | {
        "header": Mean(F.cross_entropy(header, headers, reduction="none"), weight=weights.header),
        "merge": Mean(merge.sum((1, 2)) / cells, weight=weights.merge),
        "classes": Mean(classes.sum(1) / cells, weight=weights.classes),
    }


def _targets(tables: Sequence[Table], shape: Sequence[int]) -> list[Tensor]:
    """Layouts and cell classes, padded with −1, and the rows of each header."""
    layouts = np.full((len(tables), *shape), -1)
    kinds = np.full((len(tables), max(len(table.cells) for table in tables)), -1)
    for table, layout, own in zip(tables, layouts, kinds, strict=True):
        layout[: table.shape[0], : table.shape[1]] = table.layout()
        own[: len(table.cells)] = [cell.kind for cell in table.cells]
    return [torch.from_numpy(layouts), torch.from_numpy(kinds), torch.tensor([table.header for table in tables])]


def _with_next(masks: Tensor) -> Tensor:
    """Cells [..., R, C], and the position after each one's first row, and the one below its first column."""
    right, below = F.pad(masks, (1, -1)), F.pad(masks, (0, 0, 1, -1))
    return masks | (right & ~F.pad(right, (0, 0, 1, -1))) | (below & ~F.pad(below, (1, -1)))
