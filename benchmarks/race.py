"""Contenders side by side. Each has a fresh process, and they take short turns, so that all meet the same machine.

The first steps, which hold start-up and any compiling, are timed apart. Every contender compiles from an empty cache,
except that the peers of a case share theirs.
"""

import contextlib
import importlib
import io
import logging
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
import warnings
from dataclasses import dataclass, field


class Done(BaseException):
    """Ends a contender, through any trainer's handlers."""


class Stopwatch:
    """Told of every step. Between turns, it holds the contender still."""

    def __init__(self, pipe, warm_up, steps):
        self.pipe, self.left, self.steps, self.losses = pipe, warm_up, steps, []
        self.begin()

    def begin(self):
        """Start-up counts from here."""
        self.began = time.perf_counter()

    def tick(self, loss):
        """`loss` is a scalar tensor, or a function that gives one."""
        self.losses.append(
            loss if callable(loss) else loss.detach().to(loss.device, copy=loss.is_cuda)
        )  # a graph overwrites it
        self.left -= 1
        if self.left:
            return
        import torch

        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self.began
        peak = torch.cuda.max_memory_allocated() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        losses = [float(loss() if callable(loss) else loss) for loss in self.losses]
        self.pipe.send((seconds, losses, peak / 1e9))
        if not self.pipe.recv():
            raise Done
        self.left, self.losses, self.began = self.steps, [], time.perf_counter()


@dataclass
class Entry:
    """`function` is `module.name`, and gets the stopwatch, a folder and the `arguments`."""

    name: str
    function: str
    arguments: tuple
    start_up: float = 0
    seconds: list = field(default_factory=list)  # of a step, in each turn
    relative: list = field(default_factory=list)  # the same, over those of Onward in the turn beside it
    losses: list = field(default_factory=list)
    peak: float = 0

    @property
    def ours(self):
        return self.name.startswith("Onward")

    @property
    def ratio(self):
        return statistics.median(self.relative)

    @property
    def median(self):
        return statistics.median(self.seconds)


def _contend(pipe, entry, warm_up, steps, cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    module, _, name = entry.function.rpartition(".")
    function, quiet = getattr(importlib.import_module(module), name), io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stderr(quiet),
        contextlib.redirect_stdout(quiet),
        contextlib.suppress(Done),
    ):
        function(Stopwatch(pipe, warm_up, steps), folder, *entry.arguments)


@contextlib.contextmanager
def _started(entry, warm_up, steps, caches):
    """Yields the function that gives the contender a turn."""
    pipe, theirs = multiprocessing.Pipe()
    cache = f"{caches}/{'onward' if entry.ours else 'peers'}"
    process = multiprocessing.get_context("spawn").Process(target=_contend, args=(theirs, entry, warm_up, steps, cache))
    process.start()
    theirs.close()

    def turn():
        time.sleep(0.05)  # the threads of the last contender spin for a moment
        pipe.send(True)
        seconds, losses, entry.peak = pipe.recv()
        entry.seconds.append(seconds / steps)
        entry.losses += losses

    try:
        entry.start_up, entry.losses, _ = pipe.recv()
        yield turn
        pipe.send(False)
        process.join(60)
    finally:
        process.kill()


def race(ours, others, warm_up, steps, turns, caches, at_once):
    """Fills in the entries. The others come in heats that fit in memory, and `ours` runs in every heat."""
    with _started(ours, warm_up, steps, caches) as our_turn:
        for heat in (others[start : start + at_once] for start in range(0, len(others), at_once)):
            with contextlib.ExitStack() as stack:
                waiting = [stack.enter_context(_started(entry, warm_up, steps, caches)) for entry in heat]
                for turn in [our_turn, *waiting] * turns:
                    turn()
            for entry in heat:
                entry.relative = [a / b for a, b in zip(entry.seconds, ours.seconds[-turns:], strict=True)]
    ours.relative, ours.losses = [1], ours.losses[: warm_up + turns * steps]  # of the same steps as the others
    for entry in (ours, *others):
        entry.start_up = max(0, entry.start_up - warm_up * entry.median)
