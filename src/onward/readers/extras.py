"""Libraries that only some recipes need."""

import importlib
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
