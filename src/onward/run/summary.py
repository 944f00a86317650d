"""Where a run stands, read from its files while it may be writing them. Nothing here imports torch."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from onward.errors import OnwardError
from onward.references import unescaped
from onward.run import directory, history
from onward.run.checkpoint import newest_readable
from onward.settings import flatten

_TAIL_BYTES = 2**18


class Summary:
    def __init__(self, path: Path) -> None:
        self.path, self.live = path, directory.is_live(path)
        self.events = history.read(path)
        checkpoint = newest_readable(path)
        self.meta: dict[str, Any] = checkpoint.meta if checkpoint else {}
        self.experiment: dict[str, Any] = self.meta.get("experiment", {})
        with contextlib.suppress(OSError, ValueError):  # that of the last start, which may have made the run longer
            self.experiment = json.loads((path / directory.MARKER).read_bytes())

    @property
    def state(self) -> Literal["running", "finished", "failed", "stopped"]:
        if self.live:
            return "running"
        last = self.events[-1]["event"] if self.events else None
        inherited = any(event["event"] == "forked" and event["step"] == self.meta.get("step") for event in self.events)
        if self.meta.get("finished") and self.meta["experiment"]["steps"] >= self.steps and not inherited:
            return "finished"
        return "failed" if last == "failed" else "stopped"

    @property
    def steps(self) -> int:
        return self.experiment.get("steps", 0)

    @property
    def step(self) -> int:
        """That of the last row while it runs, and afterwards the one that it would continue from."""
        return max(self.meta.get("step", 0), self.last_row.get("step", 0) * self.live)

    @property
    def best(self) -> tuple[str, str, float, int] | None:
        """min or max, the score's name, the score and its step."""
        if (best := self.meta.get("best", {})).get("score") is None:
            return None
        direction, _, name = best["measure"].partition(" ")
        return direction, name, best["score"], best["step"]

    @property
    def best_in_words(self) -> str:
        return "{1} {2:.4g} at {3:,}".format(*self.best) if self.best else ""

    @property
    def remark(self) -> str:
        """The time left, or why the run is not running."""
        state, last = self.state, self.events[-1] if self.events else {}
        if state == "running" and (rate := self.last_row.get("time/samples_per_second")):
            seconds = (self.steps / self.last_row["step"] - 1) * self.last_row["samples"] / rate
            return f"{duration(seconds)} left"
        if state == "finished":
            trouble = last.get("cause", "") if last.get("event") == "finished" else ""
            return trouble or "early, for want of a new best" * (self.step < self.steps)
        return "" if self.live else "killed" if last.get("event") == "started" else last.get("cause", "")

    @cached_property
    def last_row(self) -> dict[str, Any]:
        """The last one with training values."""
        with contextlib.suppress(OSError), (self.path / "metrics.jsonl").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            for line in reversed(file.read().split(b"\n")[:-1]):
                with contextlib.suppress(ValueError, TypeError):
                    if "samples" in (row := json.loads(line)):
                        return row
        return {}

    @cached_property
    def config(self) -> dict[str, Any]:
        """By dotted key."""
        with contextlib.suppress(OSError, YAMLError, AttributeError):
            return flatten(unescaped(YAML(typ="safe").load(self.path / "config.yaml")))
        return flatten(self.meta.get("config", {}))


def runs_in(paths: Sequence[Path]) -> list[Path]:
    """The runs that the paths are, or that lie up to two folders below them."""

    def below(path: Path, depth: int) -> Iterator[Path]:
        if is_run := (path / directory.MARKER).exists():
            yield path
        for folder in sorted(path.glob("[!.]*/")) if depth and not is_run else ():
            yield from below(folder, depth - 1)

    found: dict[Path, Path] = {}
    for path in paths:
        if not (runs := list(below(path, 2))):
            raise OnwardError(f"{path} {'holds no run' if path.is_dir() else 'is no folder'}. Give a run directory.")
        found |= {run.resolve(): run for run in runs}
    return list(found.values())


def duration(seconds: float) -> str:
    units = (("days", 86400), ("h", 3600), ("min", 60))
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns, in which a name with a line break or a terminal's escape stays text."""
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
