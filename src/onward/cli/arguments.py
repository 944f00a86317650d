"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory or one of its checkpoints.")]
At = Annotated[str, typer.Option(metavar="best|last|STEP", help="Which of the run's checkpoints.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]
ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A preset, a YAML file, or file.py:name.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The run directory. [default: under runs/]")]
Weights = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Weights, a checkpoint or a run to start a new run from.")
]
