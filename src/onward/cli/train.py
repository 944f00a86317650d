import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onward.cli.arguments import ConfigName, Out, Overrides, Weights

if TYPE_CHECKING:
    from onward.config import Config


def command(
    config: ConfigName,
    overrides: Overrides = None,
    out: Out = None,
    nproc: Annotated[int, typer.Option(metavar="N", min=1, help="How many processes to start on this machine.")] = 1,
    weights: Weights = None,
) -> None:
    """Start a run, or continue it."""
    from onward.cluster.launcher import is_launched, run_processes
    from onward.config import Config

    settings = Config().read(config).override(overrides or ())
    if nproc > 1 and not is_launched():  # each runs this same command, and finds its place in its environment
        settings.recipe()  # so that a mistake is reported once
        raise typer.Exit(run_processes(nproc, [sys.executable, "-m", "onward", *sys.argv[1:]]))
    train(settings, run_name(config), out, weights)


def run_name(config: str) -> str:
    name = config.rpartition(":")[2] if ".py:" in config else Path(config).stem if Path(config).is_file() else config
    return name.lower()


def train(settings: "Config", name: str, out: Path | None, weights: Path | None) -> None:
    """What each process of a run does, however it was started."""
    recipe, found_as = settings.recipe()

    from onward.engine.start import launch
    from onward.trained import first_state

    launch(recipe.stages(first_state(recipe)), recipe, out, weights, found_as, name)
