from pathlib import Path
from typing import Annotated

import typer

from onward.cli.arguments import Overrides


def command(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A preset, a YAML file, or file.py:name.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run directory. [default: under runs/]")] = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Weights, a checkpoint or a run to start a new run from.")
    ] = None,
) -> None:
    """Start a run, or continue it."""
    from onward.config import Config

    recipe, found_as = Config().read(config).override(overrides or ()).recipe()

    from onward.engine.start import launch
    from onward.trained import first_state

    name = config.rpartition(":")[2] if ".py:" in config else Path(config).stem if Path(config).is_file() else config
    launch(recipe.stages(first_state(recipe)), recipe, out, weights, found_as, name.lower())
