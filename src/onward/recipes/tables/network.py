"""Split, embed and merge: the loss of a batch, and the prediction for one image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from onward import Mean
from onward.recipes.tables import config, decoding, labels, splitter
from onward.recipes.tables.backbone import Pyramid, ResNet
from onward.recipes.tables.embedder import Divide, Embedder, Grids
from onward.recipes.tables.filling import filled
from onward.recipes.tables.frame import Frame
from onward.recipes.tables.inputs import Page
from onward.recipes.tables.merger import Guide, Merger
from onward.recipes.tables.reader import Reader, texts_by_position
from onward.recipes.tables.table import MAX_POSITIONS, Cell, Lines, Table

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_PAPER = (1.0, 1.0, 1.0), (0.25, 0.25, 0.25)  # white is 0, where no norm would take it away


class Prediction(NamedTuple):
    table: Table
    rows: Lines  # in the image's own pixels
    columns: Lines


class Split(NamedTuple):
    frame: Frame
    fine: Tensor
    coarse: Tensor
    logits: tuple[Tensor, Tensor]
    profiles: list[tuple[NDArray[np.float32], NDArray[np.float32]]]  # for each table, of its rows and of its columns


class Network(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        backbone: config.Backbone,
        splitting: config.Splitter,
        embedding: config.Embedder,
        merging: config.Merger,
        reader: Reader | None,
    ) -> None:
        super().__init__()
        self.backbone, self.pyramid = ResNet(backbone), Pyramid(backbone, embedding.level or len(backbone.widths))
        kind = splitter.PixelSplitter if splitting.kind == "pixels" else splitter.LineSplitter
        self.splitter = kind(backbone.pyramid, splitting.width, backbone.stride)
        self.divide = Divide(backbone.pyramid, embedding.heads)
        self.embedder = Embedder(
            backbone.pyramid, embedding.width, embedding.heads, embedding.samples, embedding.convolutions
        )
        self.narrow = nn.Linear(embedding.width, merging.width) if merging.width else nn.Identity()
        self.reader, self.merger = reader, Merger(merging.width or embedding.width)
        self.is_local, self.narrowest = merging.reach == "cell", splitting.narrowest
        for name, values in zip(("mean", "deviation"), _PAPER if backbone.norm == "none" else _IMAGENET, strict=True):
            self.register_buffer(name, 255 * torch.tensor(values), persistent=False)
        for part in (self.backbone, self.pyramid, self.splitter):
            part.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def split(self, pixels: Tensor, pages: Sequence[Page]) -> Split:
        frame = Frame([page.size for page in pages], pixels.shape[1:3], pixels.device)
        x = ((pixels - self.mean) / self.deviation).permute(0, 3, 1, 2)
        fine, coarse = self.pyramid(self.backbone(x, frame), frame)
        logits = self.splitter(fine, frame)
        both = torch.cat([splitter.profile(own, frame, axis) for axis, own in enumerate(logits)], 1).cpu().numpy()
        profiles = [
            (own[: page.size[0]], own[frame.canvas[0] :][: page.size[1]]) for own, page in zip(both, pages, strict=True)
        ]
        return Split(frame, fine, coarse, logits, profiles)

    def embed(
        self, split: Split, pages: Sequence[Page], rows: Sequence[Lines], columns: Sequence[Lines]
    ) -> tuple[Tensor, Tensor]:
        """The logits of the line under the header, and the grid positions' vectors."""
        grids = Grids(rows, columns, split.fine.device)
        embeddings = self.embedder(split.coarse, split.frame, grids)
        if self.reader:
            each, shape = zip(pages, rows, columns, strict=True), embeddings.shape[1:3]
            texts = [text for page, *own in each for text in texts_by_position(*page.in_image(*own), page.texts, shape)]
            embeddings = self.reader(embeddings, grids.inside, texts)
        return self.divide(split.fine, split.frame, grids), self.narrow(embeddings).to(self.mean.dtype)

    def forward(self, pixels: Tensor, pages: Sequence[Page], weights: config.Loss) -> dict[str, Mean]:
        split, device, terms = self.split(pixels, pages), pixels.device, {}
        for axis, name in enumerate(("rows", "columns")):
            targets = np.stack([labels.separators(page.edges[axis], pixels.shape[1 + axis]) for page in pages])
            separators = torch.from_numpy(targets).to(device, non_blocking=True)
            terms[name] = splitter.loss(split.logits[axis], separators, split.frame, axis, weights.split)

        found = [
            labels.with_false_lines(page.table, *map(labels.lines_to_train_on, profiles, page.edges))
            for page, profiles in zip(pages, split.profiles, strict=True)
        ]
        tables, rows, columns = zip(*found, strict=True)
        header, embeddings = self.embed(split, pages, rows, columns)
        counts = [len(table.cells) for table in tables]
        layout, kinds, headers = (own.to(device, non_blocking=True) for own in _targets(tables, embeddings.shape[1:3]))
        with torch.autocast(device.type, enabled=False):
            logits, masks, classes = self.merger(embeddings, layout, counts)
        counted = (kinds >= 0)[..., None] & (layout.flatten(1) >= 0)[:, None]
        if self.is_local:
            counted = counted & _with_next(masks.unflatten(2, layout.shape[1:])).flatten(2)
        merge = F.binary_cross_entropy_with_logits(logits, masks.to(logits.dtype), reduction="none") * counted
        classes = F.cross_entropy(classes.mT, kinds, ignore_index=-1, reduction="none")
        cells = (kinds >= 0).sum(1)
        return terms | {
            "header": Mean(F.cross_entropy(header, headers, reduction="none"), weight=weights.header),
            "merge": Mean(merge.sum((1, 2)) / cells, weight=weights.merge),
            "classes": Mean(classes.sum(1) / cells, weight=weights.classes),
        }

    def predict(self, pixels: Tensor, page: Page, beam: int) -> Prediction:
        """The outer cells reach to the image's edges, so that every text in it lands in a cell."""
        split = self.split(pixels[None], [page])
        rows, columns = _within_limit(split.profiles[0], self.narrowest)
        header, embeddings = self.embed(split, [page], [rows], [columns])
        with torch.autocast(pixels.device.type, enabled=False):
            cells = decoding.search(
                Guide(self.merger, embeddings[0]), (len(rows) - 1, len(columns) - 1), beam, self.is_local
            )
        # In HTML no cell reaches from the header into the body.
        crossed = [line for cell in cells for line in range(cell.top + 1, cell.bottom)]
        header[0, crossed] = -torch.inf
        rows[[0, -1]], columns[[0, -1]] = (0, page.size[0]), (0, page.size[1])
        table, rows, columns = _without_unused_lines(
            Table(cells, int(header[0].argmax())), *page.in_image(rows, columns)
        )
        return Prediction(table._replace(cells=filled(table.cells, rows, columns, page.texts)), rows, columns)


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


def _within_limit(profiles: Sequence[NDArray[np.float32]], narrowest: int) -> list[Lines]:
    """An untrained splitter, or a photograph, may give any number of lines. The faintest go."""
    lines = [splitter.closed_lines(profile, narrowest) for profile in profiles]
    while (len(lines[0]) - 1) * (len(lines[1]) - 1) > MAX_POSITIONS:
        axis = int(len(lines[1]) > len(lines[0]))
        lines[axis] = np.delete(lines[axis], 1 + profiles[axis][lines[axis][1:-1]].argmin())
    return lines


def _without_unused_lines(table: Table, rows: Lines, columns: Lines) -> Prediction:
    """A line that the merger has undone all along would otherwise stay, as a row or column of nothing but spans."""
    spans = np.array([cell[:4] for cell in table.cells])
    used_rows, used_columns = np.unique(spans[:, ::2]), np.unique(spans[:, 1::2])
    spans[:, ::2], spans[:, 1::2] = used_rows.searchsorted(spans[:, ::2]), used_columns.searchsorted(spans[:, 1::2])
    cells = [Cell(*span)._replace(markup=cell.markup) for span, cell in zip(spans.tolist(), table.cells, strict=True)]
    return Prediction(Table(cells, int(used_rows.searchsorted(table.header))), rows[used_rows], columns[used_columns])
