import re
from pathlib import Path
from typing import Annotated

import typer

from onward.cli.arguments import At, Run
from onward.errors import OnwardError


def command(
    run: Run,
    words: Annotated[
        list[str], typer.Argument(metavar="INPUT... [KEY=VALUE]...", help="Files or folders, and settings to change.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the predictions.")],
    at: At = "last",
) -> None:
    """Apply a trained model to new files."""
    overrides = [word for word in words if re.match(r"[\w.]+=", word) and not Path(word).exists()]
    inputs = [Path(word).expanduser() for word in words if word not in overrides]
    if not inputs:
        raise OnwardError("Name at least one file or folder to predict from, after the run.")
    if missing := [path for path in inputs if not path.exists()]:
        raise OnwardError(f"{missing[0]} does not exist. Give files or folders to predict from.")

    from onward.run.journal import Journal
    from onward.run.weights import locate
    from onward.trained import Trained

    count = 0
    with Journal() as journal, journal.task("predict", None) as advance:
        trained = Trained(locate(run, at, journal), overrides)
        with trained.state() as state:
            for made in trained.recipe.predictions_from(state, inputs, out):
                count += made
                advance(made)
    print(f"Wrote {count:,} prediction{'s' * (count != 1)} of step {trained.step} to {out}")
