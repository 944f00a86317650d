"""What a sweep varies. A point is the text of each value, as it would follow `key=` on the command line."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from onward.errors import OnwardError
from onward.readers.extras import optional

MOST_RUNS = 10_000

Point = dict[str, str]

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"
_RANGE = re.compile(rf"(log:)?\s*({_NUMBER})\s*\.\.\s*({_NUMBER})", re.IGNORECASE)


class Space(NamedTuple):
    """Each key has a list of choices or, in a search, a dict of `low`, `high` and `log`. A grid has no `trials`."""

    axes: dict[str, Any]
    trials: int | None

    @classmethod
    def parse(cls, grid: Sequence[str], search: Sequence[str], trials: int) -> "Space":
        if grid and search:
            raise OnwardError("A sweep is a grid or a search. In a search, give the choices as --search KEY=A,B,C.")
        option, axes = "--search" if search else "--grid", {}
        for text in search or grid:
            key, _, values = (part.strip() for part in text.partition("="))
            if not (key and values) or key in axes:
                raise OnwardError(f"{option} {text}: give each key once, with its values, as in {option} lr=1e-3,3e-3.")
            axes[key] = _axis(values, f"{option} {text}", ranges=bool(search))
        return cls(axes, trials if search else None)

    @property
    def size(self) -> int:
        return self.trials or math.prod(map(len, self.axes.values()))

    def grid(self) -> Iterator[Point]:
        return (dict(zip(self.axes, values, strict=True)) for values in itertools.product(*self.axes.values()))

    def extremes(self) -> Iterator[Point]:
        """Each choice of a search, and each end of a range, with the first of every other key."""
        ends = {key: axis if isinstance(axis, list) else [axis["low"], axis["high"]] for key, axis in self.axes.items()}
        first = {key: str(values[0]) for key, values in ends.items()}
        return (first | {key: str(value)} for key, values in ends.items() for value in values)

    def suggest(self, number: int, tried: Sequence[tuple[Point, float | None]]) -> Point:
        """Optuna's choice, given each earlier point and its loss, or None while it has none. The study is built afresh
        each time, so a kill loses nothing and several machines need no database.
        """
        optuna = optional("optuna", "search")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        kinds, states = optuna.distributions, optuna.trial.TrialState

        def distribution(axis: Any) -> Any:
            if isinstance(axis, list):
                return kinds.CategoricalDistribution(axis)
            return (kinds.IntDistribution if isinstance(axis["low"], int) else kinds.FloatDistribution)(**axis)

        distributions = {key: distribution(axis) for key, axis in self.axes.items()}
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=number, constant_liar=True))
        for point, loss in tried:
            values = {k: v if isinstance(a := self.axes[k], list) else type(a["low"])(v) for k, v in point.items()}
            state = states.RUNNING if loss is None else states.COMPLETE
            study.add_trial(
                optuna.trial.create_trial(state=state, value=loss, params=values, distributions=distributions)
            )
        return {key: self._written(key, value) for key, value in study.ask(distributions).params.items()}

    def _written(self, key: str, value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return str(min(max(float(f"{value:.4g}"), self.axes[key]["low"]), self.axes[key]["high"]))


def _axis(text: str, origin: str, ranges: bool) -> Any:
    if match := _RANGE.fullmatch(text):
        if not ranges:
            raise OnwardError(f"{origin}: a grid needs its values, as in 1,2,4. A range goes with --search.")
        kind = int if all(end.lstrip("+-").isdecimal() for end in match.groups()[1:]) else float
        low, high = kind(match[2]), kind(match[3])
        if not (-math.inf < low < high < math.inf) or (match[1] and low <= 0):
            raise OnwardError(f"{origin}: the first number must be the lower, and with log: above 0.")
        return {"low": low, "high": high, "log": bool(match[1])}
    if not re.search(r"\],\s*\[", text) and re.fullmatch(r"\[[^][]*\]", text):
        raise OnwardError(f"{origin}: write the choices without brackets, as in 1,2. Lists are written [1,2],[3,4].")
    choices = (choice.strip() for choice in re.findall(r"(?:\[[^]]*\]|[^,])+", text))
    return list(dict.fromkeys(filter(None, choices)))
