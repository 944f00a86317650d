"""The one exception that means "fix your input" rather than "found a bug"."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from signal import SIGINT
from types import TracebackType
from typing import Any


class OnwardError(Exception):
    """A problem with settings, data or a run directory. The message names the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """What is shown if nothing catches it, under the name that IPython looks for. Frames would only bury it."""
        return [f"Error: {self}", *getattr(self, "__notes__", ())]


class BadFiles(OnwardError):
    """Several files cannot be used. The message names the first few, and `onward check` all."""

    SHOWN = 10

    def __init__(self, problems: Sequence[str], conclusion: str) -> None:
        self.problems, self.conclusion = problems, conclusion
        rest = [f"And {len(problems) - self.SHOWN:,} more, which `onward check` names."] * (len(problems) > self.SHOWN)
        super().__init__("\n".join([*problems[: self.SHOWN], *rest, conclusion]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems, self.conclusion)


class Interrupted(SystemExit):
    """A signal stopped the run, after it had finished its step and saved."""

    def __init__(self, signal: int) -> None:
        super().__init__(128 + signal)
        self.signal = signal


class _CellInterrupted(KeyboardInterrupt):
    def _render_traceback_(self) -> list[str]:
        return ["Interrupted, and saved. Run the cell again to continue."]


def interrupted(signal: int) -> BaseException:
    """A notebook's stop button must end the cell as it does any other, not ask the kernel to exit."""
    return _CellInterrupted() if signal == SIGINT and "ipykernel" in sys.modules else Interrupted(signal)


@contextlib.contextmanager
def exiting_on_error() -> Iterator[None]:
    """For a process's entry point."""
    try:
        yield
    except OnwardError as error:
        sys.exit("\n".join(error._render_traceback_()))


_earlier_hook = sys.excepthook


def _report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if isinstance(error, OnwardError):
        print(*error._render_traceback_(), sep="\n", file=sys.stderr)
    else:
        _earlier_hook(kind, error, trace)


sys.excepthook = _report
