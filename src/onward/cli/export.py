from pathlib import Path
from typing import Annotated

import typer

from onward.cli.arguments import At, Run
from onward.errors import OnwardError


def command(
    run: Run,
    file: Annotated[Path, typer.Argument(metavar="FILE.safetensors", help="The file to write.")],
    at: At = "last",
    state: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which model. [default: the main one, averaged if it has an EMA]")
    ] = None,
) -> None:
    """Write one model's plain weights."""
    if file.suffix.lower() != ".safetensors":
        raise OnwardError(f"Weights are exported as safetensors. Call the file {file.stem}.safetensors.")

    from onward.run.journal import Journal
    from onward.run.weights import export, locate

    checkpoint = locate(run, at, Journal())
    name = state or checkpoint.meta["preferred"]
    export(checkpoint, name, file)
    print(f"Wrote {name!r} of step {checkpoint.meta['step']} to {file}")
