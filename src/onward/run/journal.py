"""What a run tells its user: `log.txt`, and either a progress bar or plain lines."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from rich.progress import Progress

SECONDS_BETWEEN_LINES = 5.0


class Journal:
    """A `quiet` journal, that of any process but the leader, writes only what is passed to `record`."""

    def __init__(self, path: Path | None = None, quiet: bool = False) -> None:
        self.path, self.quiet = path, quiet
        self.warns_alone = False  # whether this process has troubles that the leader does not hear of
        self.told: set[str] = set()
        self.bar: Progress | None = None
        self.next_line = 0.0

    def __enter__(self) -> Self:
        if sys.stderr.isatty() and not self.quiet:
            from rich.console import Console
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
            from rich.table import Column

            self.bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(16),
                MofNCompleteColumn(),
                TextColumn("{task.fields[status]}", markup=False, table_column=Column(overflow="fold")),
                console=Console(stderr=True),
                transient=True,
                refresh_per_second=4,
                redirect_stdout=sys.stdout.isatty(),
            )
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar:
            self.bar.stop()
            self.bar = None

    def info(self, message: str) -> None:
        if self.quiet:
            return
        self.record(message)
        if self.bar:
            self.bar.console.print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)
        else:
            with contextlib.suppress(OSError):  # a closed pipe or a full disk must not stop training
                print(message, file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        if self.quiet and self.warns_alone:
            self.record(f"Warning from another process: {message}")
        self.info(f"Warning: {message}")

    def once(self, message: str) -> None:
        if message not in self.told:
            self.told.add(message)
            self.info(message)

    def record(self, message: str) -> None:
        """Write to the file alone."""
        if self.path:
            with contextlib.suppress(OSError), self.path.open("a", encoding="utf-8") as file:
                file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {message}\n")

    @contextlib.contextmanager
    def task(self, name: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
        """A bar for as long as the block runs. Yields the function that advances it."""
        if not (bar := self.bar):
            yield lambda _: None
            return
        task = bar.add_task(name, total=total, completed=done, status="")
        try:
            yield lambda amount: bar.advance(task, amount)
        finally:
            bar.remove_task(task)

    def progress(self, done: int, steps: int, row: Mapping[str, Any], seconds_left: float) -> None:
        """Show a row of training metrics: on the bar at once, and as a line every few seconds."""
        losses = {key: value for key, value in row.items() if not _is_detail(key)}
        status = (
            f"{brief(losses)}  {row['time/samples_per_second']:,.0f} samples/s  {row['time/memory_gb']:.1f} GB  "
            f"{timedelta(seconds=round(seconds_left))} left"
        )
        if self.bar:
            self.bar.update(self.bar.task_ids[0], status=status)
        if done == steps or time.monotonic() >= self.next_line:
            self.next_line = time.monotonic() + SECONDS_BETWEEN_LINES
            (self.record if self.bar and done < steps else self.info)(f"step {done}/{steps}  {status}")


def brief(values: Mapping[str, Any]) -> str:
    """The numbers. Of many, those a level further down, such as val/iou/car, are left to metrics.jsonl."""
    numbers = {key: value for key, value in values.items() if isinstance(value, int | float)}
    return "  ".join(f"{key} {value:.4g}" for key, value in numbers.items() if len(numbers) <= 8 or key.count("/") < 2)


def _is_detail(key: str) -> bool:
    return not {"time", "lr", "grad_norm", "loss_scale", "samples"}.isdisjoint(key.split("/"))
