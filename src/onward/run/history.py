"""`history.jsonl`: a line for each time that training began, and for how it ended."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any, Literal

from onward.errors import OnwardError

FILE = "history.jsonl"

Event = Literal["forked", "started", "stopped", "failed", "finished"]


def record(run: Path, event: Event, step: int | None, cause: str = "") -> None:
    line = json.dumps({"time": round(time.time(), 3), "event": event, "step": step, "cause": cause})
    with contextlib.suppress(OSError), (run / FILE).open("a", encoding="utf-8") as file:
        file.write(f"{line}\n")


def cause_of(error: BaseException) -> str:
    """Of an error that is not ours, not the message, which may quote anything."""
    return str(error).partition("\n")[0] if isinstance(error, OnwardError) else type(error).__name__


def read(run: Path) -> list[dict[str, Any]]:
    events = []
    for line in (run / FILE).read_bytes().splitlines() if (run / FILE).exists() else ():
        with contextlib.suppress(ValueError):  # cut short by a full disk
            events.append(json.loads(line))
    return events
