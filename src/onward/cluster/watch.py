"""Ending every process promptly, with the first cause, when one of them fails, dies or hangs."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import psutil

from onward.errors import OnwardError

LAUNCHER = "ONWARD_LAUNCHER_PID"
_PERIOD = 0.25


class PeerLost(Exception):
    """A collective failed, which is nearly always the echo of a failure elsewhere."""


class _Pulse:
    """The main thread's signs of life."""

    def __init__(self) -> None:
        self.beats = self.excuses = 0
        self.failed = False

    def beat(self) -> None:
        self.beats += 1

    @contextlib.contextmanager
    def patient(self) -> Iterator[None]:
        """For work that may rightly take long, such as compiling, and for waiting on other processes."""
        main = threading.current_thread() is threading.main_thread()
        self.excuses += main
        try:
            yield
        finally:
            self.excuses -= main
            self.beats += main


pulse = _Pulse()


class Watch:
    """A thread that watches this process's pulse, the next rank's thread, the launcher, and a shared cause of death.

    It ends the process itself, because the main thread may be stuck inside a collective.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: float, record: Callable[[str], None]) -> None:
        self.store, self.rank, self.size, self.timeout, self.record = store, rank, size, timeout, record
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self._run, name="onward-watch", daemon=True)
        self.launcher = int(os.environ.get(LAUNCHER, os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else 0))

    def stop(self) -> None:
        self.stopping.set()
        self.thread.join(5)

    def blame(self, error: BaseException) -> BaseException:
        """Tell the others of a failure here. Returns what this process should raise: the first cause, if it knows."""
        pulse.failed = True
        self.stop()
        if isinstance(error, PeerLost):
            time.sleep(4 * _PERIOD)  # whoever failed may still be saying why
            cause = f"Process {self.rank} lost contact with another, which was killed or crashed ({error})"
        else:
            what = error if isinstance(error, OnwardError) else f"{type(error).__name__}: {error}"
            cause = f"Process {self.rank} failed: {what}"
        first = self._publish(cause)
        return error if first == cause and not isinstance(error, PeerLost) else OnwardError(first)

    def _publish(self, cause: str) -> str:
        with contextlib.suppress(RuntimeError):  # the store lives in another process, which may be gone
            cause = self.store.compare_set("cause", "", cause).decode()
            time.sleep(4 * _PERIOD * (self.rank == 0))  # or in this one, and the others have yet to read it
        return cause

    def _run(self) -> None:
        neighbour = (self.rank + 1) % self.size
        seen: dict[str, tuple[int, float]] = {}

        def silent(name: str, count: int) -> bool:
            if name not in seen or seen[name][0] != count:
                seen[name] = count, time.monotonic()
            return time.monotonic() - seen[name][1] > self.timeout

        while not self.stopping.wait(_PERIOD):
            if self.launcher and os.getppid() != self.launcher:
                self._exit(f"The launcher of process {self.rank} is gone.")
            if pulse.excuses:
                seen.pop("own", None)
            elif silent("own", pulse.beats):
                stack = "".join(traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0])[-6:])
                self._hung(self.rank, f" It is at:\n{stack}")
            try:
                self.store.add(str(self.rank), 1)
                if self.store.check(["cause"]):
                    self._exit(self._publish(""))
                if silent("neighbour", self.store.add(str(neighbour), 0)):
                    self._hung(neighbour, "")
            except RuntimeError:
                self._exit(f"Process {self.rank} lost contact with process 0, which was killed, crashed or hangs.")

    def _hung(self, rank: int, detail: str) -> None:
        cause = f"Process {rank} made no progress for {self.timeout:g} s. If it is only slow, raise timeout.{detail}"
        self.record(f"Error: {cause}")
        self._exit(self._publish(cause))

    def _exit(self, cause: str) -> None:
        if not self.stopping.is_set():
            end_process(cause)


def end_process(cause: str) -> NoReturn:
    with contextlib.suppress(OSError):
        print(f"Error: {cause}", file=sys.stderr, flush=True)
    kill_descendants(os.getpid())
    os._exit(1)


def kill_descendants(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
