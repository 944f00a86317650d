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
