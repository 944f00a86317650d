"""The table that a sweep ends with."""

import math
import statistics
from collections import Counter

from onward.run.summary import table
from onward.sweep.ledger import Ledger, Outcome


def ranked(ledger: Ledger) -> str:
    """The best first; then those that are not complete, and those that failed."""
    outcomes = ledger.outcomes()
    outcomes.sort(key=lambda outcome: (outcome.loss == math.inf, outcome.loss is None, outcome.loss or 0))
    keys = list(dict.fromkeys(key for outcome in outcomes for key in outcome.point))
    title = next((f"{score.name} ({score.best})" for outcome in outcomes for score in outcome.scores), "Score")
    rows = [["Rank", title, *keys, "Run", ""]]
    for rank, outcome in enumerate(outcomes, 1):
        place = str(rank) if outcome.loss not in (None, math.inf) else "-"
        values = (outcome.point.get(key, "") for key in keys)
        run = ledger.run_of(outcome.number, outcome.point, 0)
        rows.append([place, _score(outcome), *values, str(run), _remark(outcome)])
    return table(rows)


def _score(outcome: Outcome) -> str:
    if len(outcome.scores) < 2 or not math.isfinite(outcome.mean):
        return f"{outcome.mean:.4g}" if outcome.scores else ""
    return f"{outcome.mean:.4g} ± {statistics.stdev(score.value for score in outcome.scores):.2g}"


def _remark(outcome: Outcome) -> str:
    left = Counter(state for state in outcome.states if state != "finished")
    several = len(outcome.states) > 1
    return ", ".join(f"{count} of {len(outcome.states)} {state}" if several else state for state, count in left.items())
