"""The gradient of a global batch that comes in pieces.

A term's denominator is known only when every piece has been through the forward pass, yet each piece's backward pass
needs it. So the first sweep divides by a guess. If the guess is wrong by the same factor for all terms, as it must be
when there is only one, the sum is corrected afterwards. If not, that sweep only counts, and a second one, with the
same random draws, uses the true denominators.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from onward.data.feed import Piece
from onward.engine.terms import Terms, added, objective
from onward.measures import divide


def accumulate(
    pieces: Sequence[Piece],
    forward: Callable[[Piece], Terms],
    backward: Callable[[Tensor | None], None],
    undo: Callable[[], None],
) -> tuple[Terms, Tensor | float | None]:
    """Run the passes. Returns the batch's terms, and the factor, if any, by which the gradient is still off."""
    if len(pieces) == 1:
        terms = forward(pieces[0])
        backward(objective(terms))
        return added({}, terms), None

    sums: Terms = {}
    guesses: dict[str, Any] = {}
    alike = True
    for piece in pieces:
        terms = forward(piece)
        counts = {name: term.count for name, term in terms.items() if term.weight is not None}
        guesses = guesses or {name: _guess(count, piece.share) for name, count in counts.items()}
        alike = alike and _proportional(counts, guesses)
        if alike:
            backward(objective(terms, guesses))
        sums = added(sums, terms)
        del terms  # frees a graph that had no backward pass before the next one is built
    if alike:
        name = next(iter(guesses), None)
        return sums, None if name is None else divide(guesses[name], sums[name].count)  # type: ignore[arg-type]

    undo()
    totals = {name: term.count for name, term in sums.items()}
    for piece in pieces:
        backward(objective(forward(piece), totals))
    return sums, None


def _guess(count: Any, share: float) -> Any:
    """Near enough to the denominator to keep half-precision gradients in range, and never 0."""
    return (count + (count == 0)) / share


def _proportional(counts: dict[str, Any], guesses: dict[str, Any]) -> bool:
    if counts.keys() != guesses.keys():
        return False
    if len(counts) < 2:
        return True
    if any(isinstance(value, Tensor) for value in (*counts.values(), *guesses.values())):
        return False  # to look would make the host wait for the device
    ratios = [counts[name] / guesses[name] for name in counts]
    return math.isclose(min(ratios), max(ratios), rel_tol=1e-12)
