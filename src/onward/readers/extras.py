"""Libraries that only some recipes need."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from onward.errors import OnwardError


def optional(module: str, extra: str) -> Any:
    """Import a module that comes with one of Onward's extras, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise OnwardError(f'{error.name} is not installed. Run `pip install ".[{extra}]"` in the checkout.') from None


def first_line(error: Exception) -> str:
    """What such a library complains of, to quote in a message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


@contextlib.contextmanager
def explained(problem: str, remedy: str) -> Iterator[None]:
    """Around a download. The libraries and their backends have no common error, and one raises Exception itself."""
    try:
        yield
    except OnwardError:
        raise
    except Exception as error:
        raise OnwardError(f"{problem}: {first_line(error)}. {remedy}") from None


@contextlib.contextmanager
def quiet(library: str, extra: str) -> Iterator[Any]:
    """Yields `transformers` or `diffusers`, without its advice and progress bars."""
    module = optional(library, extra)
    logging = module.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield module
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
