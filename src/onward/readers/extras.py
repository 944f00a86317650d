"""Libraries that only some users need."""

import contextlib
import importlib
import importlib.metadata
import re
from collections.abc import Iterator
from typing import Any

from onward.errors import OnwardError


def optional(module: str, extra: str) -> Any:
    """Import a module that comes with one of Onward's extras, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing(error.name or module, extra) from None


def missing(module: str, extra: str) -> OnwardError:
    """The command names the extra's own packages, so it holds however Onward was installed."""
    lines = importlib.metadata.requires("onward") or ()
    wanted = [line.partition(";")[0].strip() for line in lines if re.search(f"extra == .{extra}.$", line)]
    command = " ".join(f'"{requirement}"' for requirement in wanted or [module])
    return OnwardError(f"{module} is not installed. It comes with Onward's extra `{extra}`. Run: pip install {command}")


def first_line(error: Exception) -> str:
    """What such a library complains of, to quote in a message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def without_secrets(text: str) -> str:
    """Without the credentials and the query of any URL in it."""
    return re.sub(r"(?<=://)\S*@|\?\S*=\S*", "", text)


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
