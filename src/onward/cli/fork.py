from pathlib import Path
from typing import Annotated

import typer

from onward.cli.arguments import At, Overrides, Processes, Run
from onward.cli.train import train
from onward.errors import OnwardError


def command(
    run: Run,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The new run's directory.")],
    overrides: Overrides = None,
    at: At = "last",
    nproc: Processes = 1,
) -> None:
    """Branch a run at a checkpoint, and train on from that step with other settings."""
    from onward.config import Config
    from onward.run.fork import Fork, origin_of
    from onward.run.journal import Journal
    from onward.run.weights import locate

    fork = Fork(run, at)
    saved = origin_of(out)["config"] if fork.is_made(out) else locate(run, at, Journal()).meta["config"]
    if "recipe" not in saved:
        raise OnwardError(
            f"{run} was trained by a script. In that, give fit or train fork={str(run)!r} and a new out=."
        )
    settings = Config().merge(saved | {"mirror": None, "accept": []}, str(run)).without_secrets()
    train(settings.override(overrides or ()), out.name, out, None, fork, nproc)
