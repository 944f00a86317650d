"""The gradient of a global batch that comes in pieces, on one process or several.

A term's denominator is known only when every piece has been through the forward pass, yet each piece's backward pass
needs it. So the first sweep divides by a guess. If the guess is wrong by the same factor for all terms, as it must be
when there is only one, the sum is corrected afterwards. If not, that sweep only counts, and a second one, with the
same random draws, uses the true denominators.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from onward.data.feed import Piece
from onward.engine.memory import retriable
from onward.engine.peers import Peers
from onward.engine.terms import Terms, added, objective
from onward.measures import divide


class Passes(NamedTuple):
    forward: Callable[[Piece], Terms]
    backward: Callable[[Tensor | None], None]
    undo: Callable[[], None]  # forgets the gradients and restores the buffers


def accumulate(pieces: Sequence[Piece], rounds: int, passes: Passes, peers: Peers | None) -> tuple[Terms, Any]:
    """Run the passes, at most `rounds` on any process. Returns the batch's terms, and any factor left to apply."""
    attempt = peers.attempt if peers else retriable
    first: list[Terms] = []
    with attempt():
        first += [passes.forward(piece) for piece in pieces[:1]]
    counts = _trained_counts(first[0] if first else {})

    # The guesses must agree between processes, unless there is one term, whose guess each can take out again.
    shared = peers is not None and (peers.lockstep or len(peers.trained) != 1)
    if peers and shared:
        counts = _trained_counts(peers.add(first[0] if first else {})[0])
    exact = rounds == 1 and (shared or not peers)
    guesses = counts if exact else {name: (count + (count == 0)) * rounds for name, count in counts.items()}
    lockstep = peers is not None and peers.lockstep
    alike = exact or not lockstep or len(guesses) == 1
    if peers and not shared:
        alike = list(counts) in ([], peers.trained)
    committed = lockstep and alike  # a process may not leave out a backward pass that the others make

    sums: Terms = {}
    with attempt():
        for piece in pieces if first else ():
            terms = first.pop() if first else passes.forward(piece)
            alike = alike and (exact or _proportional(_trained_counts(terms), guesses))
            if alike or committed:
                passes.backward(objective(terms, guesses))
            sums = added(sums, terms)
            del terms  # frees a graph that had no backward pass before the next one is built

    guess = next(iter(guesses.values()), None)
    if peers:
        sums, alike = peers.add(sums, gradients=True, factor=None if shared else guess, alike=alike)
        guess = guess if shared else 1
    totals = _trained_counts(sums)
    if alike:
        name = next(iter(guesses or totals), None)
        return sums, None if exact or name is None else divide(guess, totals[name])  # type: ignore[arg-type]

    passes.undo()
    with attempt():
        for piece in pieces:
            passes.backward(objective(passes.forward(piece), totals))
    if peers:
        peers.add({}, gradients=True)
    return sums, None


def _trained_counts(terms: Terms) -> dict[str, Any]:
    return {name: term.count for name, term in terms.items() if term.weight is not None}


def _proportional(counts: dict[str, Any], guesses: dict[str, Any]) -> bool:
    if counts.keys() != guesses.keys():
        return False
    if len(counts) < 2:
        return True
    if any(isinstance(value, Tensor) for value in (*counts.values(), *guesses.values())):
        return False  # to look would make the host wait for the device
    ratios = [counts[name] / guesses[name] for name in counts]
    return math.isclose(min(ratios), max(ratios), rel_tol=3e-7)
