"""Onward: you declare data and losses; it takes the steps, exactly and fast.

Names are imported on first use, so that the command line answers without waiting for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onward import keyed as keyed
    from onward import winograd as winograd
    from onward.average import ema as ema
    from onward.buckets import Buckets as Buckets
    from onward.engine.loop import Result as Result
    from onward.engine.start import train as train
    from onward.errors import BadFiles as BadFiles
    from onward.errors import Interrupted as Interrupted
    from onward.errors import OnwardError as OnwardError
    from onward.measures import Mean as Mean
    from onward.measures import Sum as Sum
    from onward.picture import Picture as Picture
    from onward.plan import Eval as Eval
    from onward.plan import Phase as Phase
    from onward.plan import Seeds as Seeds
    from onward.plan import Stage as Stage
    from onward.plan import Step as Step
    from onward.plan import Stream as Stream
    from onward.plan import Update as Update
    from onward.recipe import Recipe as Recipe
    from onward.settings import Listed as Listed
    from onward.settings import Section as Section
    from onward.short import fit as fit
    from onward.trained import load as load

_HOMES = {
    "average": ["ema"],
    "buckets": ["Buckets"],
    "engine.loop": ["Result"],
    "engine.start": ["train"],
    "errors": ["BadFiles", "Interrupted", "OnwardError"],
    "measures": ["Mean", "Sum"],
    "picture": ["Picture"],
    "plan": ["Eval", "Phase", "Seeds", "Stage", "Step", "Stream", "Update"],
    "recipe": ["Recipe"],
    "settings": ["Listed", "Section"],
    "short": ["fit"],
    "trained": ["load"],
}
_MODULES = ("keyed", "winograd")
__all__ = [*_MODULES, *(name for names in _HOMES.values() for name in names)]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"onward.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"onward.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'onward' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
