"""A sweep's runs: which there are, and the settings of each. A trial is a point's number and a repeat of it."""

import contextlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from onward.catalogue import entries, grouped
from onward.config import Config
from onward.configured import train_recipe
from onward.errors import OnwardError
from onward.readers.extras import optional
from onward.run import directory
from onward.run.files import writable, write_text
from onward.run.summary import Summary
from onward.settings import LENGTHS, Settings, flatten
from onward.sweep.ledger import Ledger
from onward.sweep.ranking import ranked
from onward.sweep.space import MOST_RUNS, Point, Space

Trial = tuple[int, int]

#: The settings that may differ among runs which are ranked together.
_FREE = {
    "data.path",
    *(entry.key for title in ("Hardware", "Logging and saving") for entry in grouped(Settings)[title]),
}


@dataclass
class Sweep:
    """Plain values, so that it can be sent to another process."""

    settings: dict[str, Any]
    space: Space
    seeds: int
    out: str
    weights: str | None

    def __post_init__(self) -> None:
        self.space, self.ledger = Space(*self.space), Ledger(Path(self.out))
        self.model = Config.from_plain(self.settings).recipe_class()

    def order(self, number: int, repeat: int) -> dict[str, Any]:
        """All that another process needs to train one run."""
        return {"sweep": asdict(self), "number": number, "repeat": repeat}

    def begin(self, score: str | None, best: str | None) -> None:
        """Refuse what cannot work before anything is trained, and number the points of a grid."""
        folder, space = self.ledger.folder, self.space
        if space.size * self.seeds > MOST_RUNS:
            raise OnwardError(f"That would be {space.size * self.seeds:,} runs. A sweep has at most {MOST_RUNS:,}.")
        if (folder / directory.MARKER).exists():
            raise OnwardError(f"{folder} is a run. Give the sweep a folder of its own.")
        if self.seeds > 1 and "seed" in space.axes:
            raise OnwardError("Vary the seed with --seeds or as a key, not both.")
        if secret := next(
            (entry.key for entry in entries(self.model) if entry.secret and entry.key in space.axes), None
        ):
            raise OnwardError(f"{secret} is a secret, and a sweep shows the values that it varies. Vary another key.")
        if space.trials:
            optional("optuna", "search")
        for point in space.extremes() if space.trials else space.grid():
            self.config(point, 0, "").typed(self.model, without="recipe")
        self._require_same_experiment()
        with writable(self.ledger.path), self.ledger.changing() as content:
            searched = space.axes if space.trials else None
            if content.setdefault("search", searched) != searched:
                raise OnwardError(f"{folder} holds a sweep that searched otherwise. Choose another --out.")
            content |= {"seeds": self.seeds, "score": score, "best": best}
            known = {frozenset(point.items()) for point in content["points"].values()}
            for point in () if space.trials else space.grid():
                if frozenset(point.items()) not in known:
                    content["points"][str(len(content["points"]) + 1)] = point

    def _require_same_experiment(self) -> None:
        """All that is ranked together must be what this command would train."""
        wanted, witness = {number for number, _ in self.trials()}, None
        for number, point in self.ledger.read()["points"].items():
            run = Summary(self.ledger.run_of(int(number), point, 0))
            if run.state != "finished":
                continue
            changed = self._changed(point, 0, run) - _FREE
            if refused := changed - set(LENGTHS) if int(number) in wanted else changed:
                raise OnwardError(
                    f"{run.path} is of another experiment, as {', '.join(sorted(refused))} changed. Undo that, or "
                    "choose another --out."
                )
            if not (changed or witness):
                witness = point, run.path
        if witness:  # started again, a finished run trains nothing, but refuses if the code or the data has changed
            point, path = witness
            config = self.config(point, 0, "").override(["device=cpu", "trackers=[]", "mirror=none"])
            train_recipe(config, path.name, path, Path(self.weights) if self.weights else None)

    def _changed(self, point: Point, repeat: int, run: Summary) -> set[str]:
        wanted = flatten(self.config(point, repeat, run.path.name).typed(self.model, without="recipe").as_config())
        return {key for key, value in wanted.items() if run.config.get(key, None if key in LENGTHS else value) != value}

    def trials(self) -> list[Trial]:
        wanted = {frozenset(point.items()) for point in (() if self.space.trials else self.space.grid())}
        numbers = [int(n) for n, point in self.ledger.read()["points"].items() if frozenset(point.items()) in wanted]
        return [
            (number, repeat)
            for number in (range(1, self.space.size + 1) if self.space.trials else numbers)
            for repeat in range(self.seeds)
        ]

    def point(self, number: int) -> Point:
        """A search chooses it now, if no process has before."""
        if (point := self.ledger.read()["points"].get(str(number))) is not None:
            return point
        with self.ledger.changing() as content:
            if str(number) not in content["points"]:
                tried = [(outcome.point, outcome.loss) for outcome in self.ledger.outcomes()]
                content["points"][str(number)] = self.space.suggest(number, tried)
            return content["points"][str(number)]

    def run_of(self, number: int, repeat: int) -> Path:
        return self.ledger.run_of(number, self.point(number), repeat)

    def config(self, point: Point, repeat: int, name: str) -> Config:
        config = Config.from_plain(self.settings).override([f"{key}={value}" for key, value in point.items()])
        base = config.typed(self.model, without="recipe")
        config.put("seed", base.seed + repeat, "--seeds")
        if base.mirror:
            config.put("mirror", f"{base.mirror.rstrip('/')}/{name}", "the sweep")
        return config

    def is_done(self, number: int, repeat: int) -> bool:
        """Finished, with the length that is asked for now, and sent to the same trackers and mirror."""
        if str(number) not in self.ledger.read()["points"]:
            return False
        run = Summary(self.run_of(number, repeat))
        return run.state == "finished" and not self._changed(self.point(number), repeat, run) & {
            *LENGTHS,
            "trackers",
            "mirror",
        }

    def conclude(self) -> str:
        """The ranking, which is also kept in the sweep's folder."""
        with self.ledger.changing():
            text = ranked(self.ledger)
            with contextlib.suppress(OSError):
                write_text(self.ledger.folder / "ranking.txt", f"{text}\n")
        return text
