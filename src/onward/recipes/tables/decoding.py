"""From the merger's probabilities to cells that tile the grid, by beam search."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from onward.recipes.tables.table import CLASSES, Cell

Mask = NDArray[np.bool_]


class Guide(Protocol):
    def look(self) -> NDArray[np.float32]: ...
    def follow(self, parents: Sequence[int], cells: Mask) -> list[int]: ...
    def keep(self, paths: Sequence[int]) -> None: ...


class _Path(NamedTuple):
    score: float
    free: Mask
    cells: tuple[Cell, ...]


def _run(flags: Any) -> int:
    return len(flags) if flags.all() else int(flags.argmin())


def candidates(probabilities: NDArray[np.float32], free: Mask, is_local: bool = False) -> list[tuple[Cell, float]]:
    """Rectangles from the first free position, each with the logarithm of its mean probability.

    If `is_local`, a probability means something only while all between it and that position are likely.
    """
    top, left = divmod(int(free.argmax()), free.shape[1])
    # Earlier cells start no lower than this row, so whatever is free in it is free below it too.
    probabilities = probabilities[top:, left : left + _run(free[top, left:])]
    likely = probabilities > 0.5
    likely[0, 0] = True
    if is_local:
        likely = likely[: _run(likely[:, 0]), : _run(likely[0])]
    rows, columns = likely.nonzero()
    height, width = int(rows[-1]) + 1, int(columns.max()) + 1
    sizes = [(height, width)]
    if len(rows) < height * width:
        across, down = _run(likely[0]), _run(likely[:, 0])
        sizes = [
            (_run(likely[:, :across].all(1)), across),
            (down, _run(likely[:down].all(0))),
            (height, width),
            (_run((likely == likely[0]).all(1)), width),
            (height, _run((likely == likely[:, :1]).all(0))),
        ]
    means = [float(probabilities[:height, :width].sum()) / (height * width) for height, width in sizes]
    cells = [Cell(top, left, top + height, left + width) for height, width in sizes]
    return [(cell, math.log(max(1e-30, mean))) for cell, mean in zip(cells, means, strict=True)]


def search(guide: Guide, shape: tuple[int, int], beam: int, is_local: bool = False) -> Sequence[Cell]:
    """A cell that the merger takes for blank has that class's markup."""
    paths, best = [_Path(0, np.ones(shape, bool), ())], None
    while paths:
        options = [
            (path.score + score, number, cell)
            for number, (path, probabilities) in enumerate(zip(paths, guide.look(), strict=True))
            for cell, score in dict(candidates(probabilities, path.free, is_local)).items()
        ]
        options = sorted(options, key=lambda option: -option[0])[:beam]
        masks = np.zeros((len(options), *shape), bool)
        for mask, (_, _, cell) in zip(masks, options, strict=True):
            mask[cell.span] = True
        kinds = guide.follow([number for _, number, _ in options], masks)
        paths = [
            _Path(score, paths[number].free & ~mask, (*paths[number].cells, cell._replace(markup=CLASSES[kind] or "")))
            for (score, number, cell), mask, kind in zip(options, masks, kinds, strict=True)
        ]
        ended = [path for path in paths if not path.free.any()]
        best = max([best, *ended] if best else ended, key=lambda path: path.score, default=None)
        # Scores only fall, so a path behind one that has ended cannot win.
        going = [n for n, path in enumerate(paths) if path.free.any() and not (best and path.score <= best.score)]
        if going and len(going) < len(paths):
            guide.keep(going)
        paths = [paths[number] for number in going]
    assert best
    return best.cells
