import sys
from pathlib import Path
from typing import Annotated

import typer

from onward.cli.arguments import Overrides


def command(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A preset, a YAML file, or file.py:name.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run directory. [default: under runs/]")] = None,
    nproc: Annotated[int, typer.Option(metavar="N", min=1, help="How many processes to start on this machine.")] = 1,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Weights, a checkpoint or a run to start a new run from.")
    ] = None,
) -> None:
    """Start a run, or continue it."""
    from onward.cluster.launcher import is_launched, run_processes
    from onward.config import Config

    recipe, found_as = Config().read(config).override(overrides or ()).recipe()

    if nproc > 1 and not is_launched():  # each runs this same command, and finds its place in its environment
        raise typer.Exit(run_processes(nproc, [sys.executable, "-m", "onward", *sys.argv[1:]]))

    from onward.engine.start import launch
    from onward.trained import first_state

    name = config.rpartition(":")[2] if ".py:" in config else Path(config).stem if Path(config).is_file() else config
    launch(recipe.stages(first_state(recipe)), recipe, out, weights, found_as, name.lower())
