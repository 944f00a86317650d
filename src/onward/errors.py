"""The one exception that means "fix your input" rather than "found a bug"."""

import sys
from types import TracebackType


class OnwardError(Exception):
    """A problem with settings, data or a run directory. The message names the cause and the remedy."""


class Interrupted(SystemExit):
    """A signal stopped the run, after it had finished its step and saved."""

    def __init__(self, signal: int) -> None:
        super().__init__(128 + signal)
        self.signal = signal


_earlier_hook = sys.excepthook


def _report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """If nothing catches one, print its message alone: the engine's frames would only bury it."""
    if isinstance(error, OnwardError):
        print(f"Error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
    else:
        _earlier_hook(kind, error, trace)


sys.excepthook = _report
