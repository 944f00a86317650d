"""One run of a sweep, in a process of its own."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

from onward.configured import train_recipe
from onward.errors import exiting_on_error
from onward.run import history
from onward.run.checkpoint import checkpoints_in
from onward.run.summary import Summary
from onward.sweep.plan import Sweep


def run(sweep: Sweep, number: int, repeat: int) -> None:
    path = sweep.run_of(number, repeat)
    try:
        config = sweep.config(sweep.point(number), repeat, path.name)
        train_recipe(config, path.name, path, Path(sweep.weights) if sweep.weights else None)
    except Exception as error:
        # One that fails as its model is built has no directory yet, and would seem to be waiting.
        if not checkpoints_in(path) and Summary(path).state == "stopped":
            path.mkdir(exist_ok=True)
            history.record(path, "failed", None, history.cause_of(error))
        raise


def _stop_with_the_sweep() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    order = json.loads(sys.stdin.readline())  # not in the arguments, where all could read its secrets
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    with exiting_on_error():
        run(Sweep(**order["sweep"]), order["number"], order["repeat"])
