"""Whether compiling repays itself, for `compile=auto`.

A timing would make a restart decide otherwise. So the rule counts what the first step's forward passes do, and prices
that with constants from the jobs in benchmarks/models.py. Compiling saves the overhead of each operation, and some of
the passes over memory; it takes a fixed time, and more for each operation.
"""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

#: Below this many steps nothing is compiled, and from that many on all is, without counting.
FEWEST_STEPS, SURELY_ENOUGH_STEPS = 200, 50_000

_COMPILING_SECONDS, _COMPILING_SECONDS_AN_OPERATION = 18.0, 0.2
_SAVED_AN_OPERATION = 25e-6
_SAVED_AN_ELEMENT = {"cpu": 2e-10, "cuda": 4e-12}  # a GPU's is 8 bytes at 2 TB/s
_MARGIN = 1.5  # as the prices are rough, and it is better to gain nothing than to lose
#: Weights and views, which take no pass over memory.
_FREE = re.compile(r".*AccumulateGrad|(T|Transpose|Permute|(Unsafe)?View|Expand|Slice|Select|Unbind|Split)Backward")


class Extent(NamedTuple):
    """Of one forward pass: its operations, the elements of their results, and how often it runs in a step."""

    operations: int
    elements: int
    passes: float

    @classmethod
    def of(cls, totals: Iterable[Tensor], passes: float) -> "Extent":
        seen: set[Any] = set()
        pending, elements = [total.grad_fn for total in totals], 0
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [following for following, _ in node.next_functions]
                results = () if _FREE.match(node.name()) else node._input_metadata
                elements += sum(math.prod(result.shape) for result in results if not result.is_nested_tensor)
        return cls(len(seen), elements, passes)


def repays(extents: Iterable[Extent], steps: float, device: str) -> bool:
    """`steps` are those that one program would take."""
    saved, cost = 0.0, _COMPILING_SECONDS
    for operations, elements, passes in extents:
        saved += passes * (operations * _SAVED_AN_OPERATION + elements * _SAVED_AN_ELEMENT[device])
        cost += operations * _COMPILING_SECONDS_AN_OPERATION
    return steps * saved >= _MARGIN * cost
