"""The merger: it emits a table's cells one by one, each as a set of grid positions. It works in float32."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from onward.recipes.tables.recurrences import AlternatingGRU, Pointing, hidden, windows
from onward.recipes.tables.table import CLASSES


class Merger(nn.Module):
    def __init__(self, width: int, side: int = 7) -> None:
        super().__init__()
        self.key, self.start, self.query = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(2 * width, width)
        self.before, self.after = nn.GRUCell(width, width), nn.GRUCell(width, width)
        self.attended, self.covered, self.logit = (
            nn.Conv2d(1, width, side),
            nn.Conv2d(1, width, side),
            nn.Linear(width, 1),
        )
        self.classify = nn.Sequential(nn.Linear(2 * width, width), nn.Tanh(), nn.Linear(width, len(CLASSES)))

    def keys(self, embeddings: Tensor) -> Tensor:
        return self.key(embeddings) + (self.attended.bias + self.covered.bias)  # type: ignore[operator]

    def kernels(self) -> Tensor:
        return torch.cat([self.attended.weight, self.covered.weight], 1).permute(2, 3, 1, 0).contiguous()

    def forward(self, embeddings: Tensor, layout: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Led by the true cells. `layout` is [B, R, C] with −1 for padding, and `counts` has each table's cells.

        Returns each step's logits and true mask, [B, T, R × C], and its class logits.
        """
        steps, flat, cells = max(counts), embeddings.flatten(1, 2), (self.before, self.after)
        masks = layout.flatten(1)[:, None] == torch.arange(steps, device=layout.device)[:, None]
        regions = torch.cat([layout.flatten(1)[:, None] >= 0, masks], 1).to(flat.dtype)
        contexts = (regions @ flat / regions.sum(2, keepdim=True).clamp(1)).transpose(0, 1)
        inputs = [
            F.linear(own, c.weight_ih, c.bias_ih) for own, c in zip((contexts[:-1], contexts[1:]), cells, strict=True)
        ]
        weights, biases = torch.stack([c.weight_hh for c in cells]), torch.stack([c.bias_hh for c in cells])
        states = AlternatingGRU.apply(torch.stack(inputs, 1), self.start(contexts[0]), weights, biases)
        queries = self.query(torch.cat([contexts[:-1], states[:, 0]], 2))

        order = torch.from_numpy(np.argsort(counts, kind="stable")[::-1].copy()).to(layout.device, non_blocking=True)
        active = (np.array(counts)[:, None] > np.arange(steps)).sum(0).tolist()
        arguments = self.keys(flat)[order], queries[:, order], self.logit.weight[0], self.kernels(), layout[order]
        logits = Pointing.apply(*arguments, active).transpose(0, 1)[order.argsort()] + self.logit.bias
        return logits, masks, self.classify(torch.cat([contexts[1:], states[:, 1]], 2)).transpose(0, 1)


class _Paths(NamedTuple):
    context: Tensor
    state: Tensor
    maps: Tensor


class Guide:
    """The merger on one table, [R, C, width], for a search that follows several paths at once."""

    def __init__(self, merger: Merger, embeddings: Tensor) -> None:
        self.merger, self.shape, self.flat = merger, embeddings.shape[:2], embeddings.flatten(0, 1)
        self.keys, kernels = merger.keys(self.flat), merger.kernels()
        self.side, self.kernels, context = len(kernels), kernels.flatten(0, 2), self.flat.mean(0, keepdim=True)
        maps = self.flat.new_zeros(1, self.shape[0] + self.side - 1, self.shape[1] + self.side - 1, 2)
        self.paths = _Paths(context, merger.start(context), maps)

    def _inner(self, maps: Tensor) -> Tensor:
        return maps[:, self.side // 2 :, self.side // 2 :][:, : self.shape[0], : self.shape[1]]

    def look(self) -> NDArray[np.float32]:
        """For each path, how likely each position is to be part of the next cell."""
        merger, (context, state, maps) = self.merger, self.paths
        state = merger.before(context, state)
        queries = merger.query(torch.cat([context, state], 1))[:, None]
        near = windows(maps, self.side).reshape(len(maps), len(self.flat), -1)
        logits = merger.logit(hidden(self.keys, queries, near, self.kernels))[..., 0]
        self._inner(maps)[..., 0] = logits.softmax(1).view(-1, *self.shape)
        self.paths = _Paths(context, state, maps)
        return logits.sigmoid().view(-1, *self.shape).cpu().numpy()

    def keep(self, paths: Sequence[int]) -> None:
        self.paths = _Paths(*(part[list(paths)] for part in self.paths))

    def follow(self, parents: Sequence[int], cells: NDArray[np.bool_]) -> list[int]:
        """Go on from these paths, each with one more cell, as a mask. Returns the classes of those cells."""
        masks = torch.from_numpy(cells).to(self.flat)
        if list(parents) != list(range(len(self.paths.state))):
            self.keep(parents)
        _, state, maps = self.paths
        self._inner(maps)[..., 1].add_(masks)
        context = masks.flatten(1) @ self.flat / masks.sum((1, 2))[:, None]
        self.paths = _Paths(context, self.merger.after(context, state), maps)
        return self.merger.classify(torch.cat([context, self.paths.state], 1)).argmax(1).tolist()
