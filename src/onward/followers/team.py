"""The run's side: starting its followers, and waiting for them at the end."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from onward.cluster.signals import children_shielded
from onward.cluster.watch import kill_descendants, pulse
from onward.errors import OnwardError
from onward.readers.extras import missing
from onward.run import directory
from onward.run.files import writable
from onward.run.journal import Journal
from onward.settings import Settings

SECONDS_FOR_TRACKERS = 60


def require_libraries(settings: Settings) -> None:
    for name in settings.trackers:
        if not find_spec(name):
            raise missing(name, name)


@contextlib.contextmanager
def following(run: Path, settings: Settings, journal: Journal) -> Iterator[None]:
    """When the block ends, each catches up. A tracker has only so long for that, and a mirror all that it needs."""
    wanted = dict.fromkeys(settings.trackers, "") | ({"mirror": settings.mirror} if settings.mirror else {})
    if wanted:
        with writable(run / directory.ID):
            directory.identity(run)
    with children_shielded():  # so that they outlast a signal to stop
        processes = {
            name: subprocess.Popen(
                [sys.executable, "-P", "-m", "onward.followers.follow", name, run.absolute(), target],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                bufsize=0,
            )
            for name, target in wanted.items()
        }
    try:
        yield
    finally:
        with pulse.patient():
            behind = _finish(processes, journal)
    if "mirror" in behind:
        raise OnwardError(f"The mirror {settings.mirror} lacks the end of {run}. The same command tries again.")


def _finish(processes: dict[str, subprocess.Popen[bytes]], journal: Journal) -> list[str]:
    """The names of those that did not catch up."""
    try:
        for process in processes.values():
            assert process.stdin
            with contextlib.suppress(OSError), process.stdin:
                process.stdin.write(b"\n")  # a forked worker may still hold the pipe open
        for name, process in processes.items():
            try:
                process.wait(None if name == "mirror" else SECONDS_FOR_TRACKERS)
            except subprocess.TimeoutExpired:
                journal.warn(f"{name} has not taken all the metrics. The same command sends the rest.")
    finally:
        for process in (process for process in processes.values() if process.poll() is None):
            kill_descendants(process.pid)
            process.kill()
    return [name for name, process in processes.items() if process.wait()]
