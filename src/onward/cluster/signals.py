"""Requests to stop or to save, which take effect between steps, once all processes know of them."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator, Sequence

#: Ctrl-C, the polite kill, and the warnings that Slurm and submitit send before a time limit.
STOPPING = [getattr(signal, name) for name in ("SIGUSR2", "SIGUSR1", "SIGINT", "SIGTERM") if hasattr(signal, name)]


@contextlib.contextmanager
def children_shielded() -> Iterator[None]:
    """Terminals and Slurm signal every process. Those started in this block inherit a mask, and so carry on."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Requests:
    def __init__(self, save_minutes: float) -> None:
        self.received: set[int] = set()
        self.interval = 60 * save_minutes
        self.stop: int | None = None
        self.saved()

    def saved(self) -> None:
        self.save, self.deadline = False, time.monotonic() + self.interval

    def own(self) -> list[bool]:
        """This process's requests, as flags to be added up over all."""
        return [time.monotonic() >= self.deadline, *(number in self.received for number in STOPPING)]

    def agree(self, flags: Sequence[float]) -> None:
        if any(flags):
            self.save = True
            self.stop = next((number for number, flag in zip(STOPPING, flags[1:], strict=True) if flag), None)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        first_interrupt: list[float] = []

        def note(number: int, _frame: object) -> None:
            if number == signal.SIGINT:
                # A launcher passes on the Ctrl-C that the terminal already sent, so only a later one is a second.
                first_interrupt.append(time.monotonic())
                if first_interrupt[-1] - first_interrupt[0] > 0.5:
                    raise KeyboardInterrupt
            self.received.add(number)

        allowed = threading.current_thread() is threading.main_thread()
        earlier = {number: signal.signal(number, note) for number in STOPPING if allowed}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
