"""A follower's own process. It catches up every few seconds, and once more when the run ends or dies."""

import os
import sys
import threading
import time
from pathlib import Path
from typing import Protocol

from filelock import FileLock

from onward.cluster.watch import kill_descendants
from onward.followers.mirror import Mirror
from onward.followers.trackers import Mlflow, Wandb
from onward.readers.extras import first_line, without_secrets
from onward.run.journal import Journal

_SECONDS_BETWEEN, _MOST_SECONDS_BETWEEN, _SECONDS_AS_AN_ORPHAN = 2, 120, 30


class Follower(Protocol):
    def catch_up(self) -> None: ...

    def close(self) -> None: ...


def follow(name: str, run: Path, target: str) -> bool:
    """Whether all was passed on in the end."""
    journal, ended = Journal(run / "log.txt"), threading.Event()
    threading.Thread(target=_await_end, args=(ended,), daemon=True).start()
    follower: Follower | None = None
    pause = _SECONDS_BETWEEN
    with FileLock(run / f".{name}.lock"):  # the follower of a killed start may still be at work
        while True:
            last = ended.is_set()
            try:
                follower = follower or (
                    Mirror(run, target) if target else {"wandb": Wandb, "mlflow": Mlflow}[name](run)
                )
                follower.catch_up()
                if last:
                    follower.close()
                    return True
                pause = _SECONDS_BETWEEN
            except Exception as error:
                if last or pause == _SECONDS_BETWEEN:
                    then = "The same command tries again" if last else "Training goes on, and it will be tried again"
                    journal.warn(f"{name} failed: {without_secrets(first_line(error))}. {then}.")
                if last:
                    return False
                pause = min(2 * pause, _MOST_SECONDS_BETWEEN)
            ended.wait(pause)


def _await_end(ended: threading.Event) -> None:
    told = os.read(0, 1)
    ended.set()
    if not told:  # the run was killed, so nobody else will end this
        time.sleep(_SECONDS_AS_AN_ORPHAN)
        kill_descendants(os.getpid())
        os._exit(1)


if __name__ == "__main__":
    sys.exit(not follow(sys.argv[1], Path(sys.argv[2]), sys.argv[3]))
