"""The parts of the network, and the passes through them that training and prediction share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from onward.readers.images import IMAGENET
from onward.recipes.tables import config, splitter
from onward.recipes.tables.backbone import Pyramid, ResNet
from onward.recipes.tables.embedder import Divide, Embedder, Grids
from onward.recipes.tables.frame import Frame
from onward.recipes.tables.inputs import Page
from onward.recipes.tables.merger import Merger
from onward.recipes.tables.reader import Reader, texts_by_position
from onward.recipes.tables.table import Lines

_PAPER = (1.0, 1.0, 1.0), (0.25, 0.25, 0.25)  # white is 0, where no norm would take it away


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
        for name, values in zip(("mean", "deviation"), _PAPER if backbone.norm == "none" else IMAGENET, strict=True):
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
