"""The run directory: choosing it, locking it, and the records in it."""

import contextlib
import importlib.metadata
import io
import json
import platform
import re
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from ruamel.yaml import YAML

from onward.errors import OnwardError
from onward.references import escaped
from onward.run.files import file_name, write_text

RUNS = Path("runs")
MARKER, ID = "experiment.json", "id.txt"
OWN_NAMES = ("config.yaml", "environment.json", "log.txt", "metrics.jsonl", "checkpoints", "pictures", "tensorboard")


@contextlib.contextmanager
def claimed(
    out: Path | None, name: str, experiment: Mapping[str, Any], same: Callable[[Path, Any], bool]
) -> Iterator[Path]:
    """Hold `out`, or else the earlier run under `runs/` that is the `same` experiment, or else a new numbered one."""
    try:
        path = out or _find(name, experiment, same)
        path.mkdir(parents=True, exist_ok=True)
        if not (path / MARKER).exists() and (taken := [own for own in OWN_NAMES if (path / own).exists()]):
            raise OnwardError(f"{path} is not a run directory, but holds {', '.join(taken)}. Choose another directory.")
        # The operating system drops the lock when its holder dies, so a dead run is no obstacle.
        lock = FileLock(path / ".lock")
        lock.acquire(timeout=2)
    except Timeout:
        raise OnwardError(f"Another process is training in {path}. Stop it, or choose another directory.") from None
    except OSError as error:
        raise OnwardError(
            f"Cannot use {out or RUNS} for the run: {error.strerror}. Choose another directory."
        ) from None
    try:
        if not (path / MARKER).exists():
            write_text(path / MARKER, json.dumps(experiment, indent=1))
        yield path
    finally:
        lock.release()


def is_live(path: Path) -> bool:
    """Whether some process holds the run. One that is starting waits long enough for this look."""
    if not (path / ".lock").exists():
        return False
    try:
        with FileLock(path / ".lock", timeout=0.1):  # another look is over by then
            return False
    except Timeout:
        return True
    except OSError:  # someone else's run
        return False


def identity(path: Path) -> str:
    """What trackers and mirrors know the run by, wherever it is moved."""
    if not (path / ID).exists():
        write_text(path / ID, uuid.uuid4().hex)
    return (path / ID).read_text(encoding="utf-8").strip()


def _find(name: str, experiment: Mapping[str, Any], same: Callable[[Path, Any], bool]) -> Path:
    RUNS.mkdir(exist_ok=True)
    with FileLock(RUNS / ".lock"):
        numbered = sorted((int(m[1]), path) for path in RUNS.iterdir() if (m := re.match(r"(\d+)-", path.name)))
        for _, path in reversed(numbered):
            with contextlib.suppress(OSError, ValueError):
                if same(path, json.loads((path / MARKER).read_text(encoding="utf-8"))):
                    return path
        path = RUNS / f"{numbered[-1][0] + 1 if numbered else 1:03d}-{file_name(name)}"
        path.mkdir()
        write_text(path / MARKER, json.dumps(experiment, indent=1))
        return path


def write_records(
    path: Path, config: Mapping[str, Any], experiment: Mapping[str, Any], device: str, fresh: bool
) -> None:
    """Record the settings of this start, and add its code and versions to those of earlier ones."""
    metrics = path / "metrics.jsonl"
    with contextlib.suppress(OSError, ValueError):  # a full disk is reported when a checkpoint does not fit
        if (
            fresh
            and metrics.exists()
            and metrics.stat().st_size
            and json.loads((path / MARKER).read_text(encoding="utf-8")) != experiment
        ):
            metrics.rename(path / f"metrics-before-{datetime.now():%Y%m%d-%H%M%S}.jsonl")  # of another experiment
            (path / ID).unlink(missing_ok=True)  # so trackers begin a new run too
        _write_records(path, config, experiment, device)


def _write_records(path: Path, config: Mapping[str, Any], experiment: Mapping[str, Any], device: str) -> None:
    text = io.StringIO()
    YAML().dump(escaped(config), text)
    write_text(path / "config.yaml", text.getvalue())
    write_text(path / MARKER, json.dumps(experiment, indent=1))

    current = {"git": _git(), "python": platform.python_version(), "platform": platform.platform(), "device": device}
    for package in ("onward", "torch", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            current[package] = importlib.metadata.version(package)
    starts = []
    with contextlib.suppress(FileNotFoundError, ValueError):
        starts = json.loads((path / "environment.json").read_text(encoding="utf-8"))
    if starts[-1:] != [current]:
        write_text(path / "environment.json", json.dumps([*starts, current], indent=1))


def _git() -> str | None:
    """The commit of the running script's repository, or else of the working directory's."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "").resolve()
    for folder in [script.parent] * (script.suffix == ".py") + [Path.cwd()]:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(
                command, cwd=folder, capture_output=True, text=True, check=True, timeout=10
            ).stdout.strip()
    return None
