import sys
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from onward.cli.arguments import ConfigName, Out, Overrides, Processes, Weights

if TYPE_CHECKING:
    from onward.config import Config
    from onward.run.fork import Fork


def command(
    config: ConfigName, overrides: Overrides = None, out: Out = None, nproc: Processes = 1, weights: Weights = None
) -> None:
    """Start a run, or continue it."""
    from onward.config import Config, run_name

    train(Config().read(config).override(overrides or ()), run_name(config), out, weights, nproc=nproc)


def train(
    settings: "Config", name: str, out: Path | None, weights: Path | None, fork: "Fork | None" = None, nproc: int = 1
) -> None:
    from onward.cluster.launcher import is_launched, run_processes

    if nproc > 1 and not is_launched():  # each runs this same command, and finds its place in its environment
        settings.recipe()  # so that a mistake is reported once
        raise typer.Exit(run_processes(nproc, [sys.executable, "-m", "onward", *sys.argv[1:]]))

    from onward.configured import train_recipe

    train_recipe(settings, name, out, weights, fork)
