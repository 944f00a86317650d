from pathlib import Path
from typing import Annotated, Literal

import typer

from onward.cli import arguments as given
from onward.cluster.request import Request
from onward.errors import OnwardError


def command(
    config: given.ConfigName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The sweep's folder, in which each run gets its own.")],
    overrides: given.Overrides = None,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B,C", help="Try every combination of these. May be repeated.")
    ] = None,
    search: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=RANGE", help="Let Optuna choose from LOW..HIGH, log:LOW..HIGH or A,B,C. Likewise."),
    ] = None,
    trials: Annotated[int, typer.Option(metavar="N", min=1, help="How many settings a search tries.")] = 20,
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="Train each with this many seeds.")] = 1,
    score: Annotated[
        str | None, typer.Option(metavar="NAME", help="Rank by this metric's last value. [default: the best score]")
    ] = None,
    best: Annotated[Literal["min", "max"] | None, typer.Option(help="Which way --score is better.")] = None,
    parallel: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Runs at a time. [default: 1; on Slurm all, or 4 of a search]"),
    ] = None,
    weights: given.Weights = None,
    submit: Annotated[bool, typer.Option("--submit", help="Run as a Slurm array, with the options below.")] = False,
    nodes: given.Nodes = Request.nodes,
    nproc: given.Tasks = None,
    gpus: given.Gpus = None,
    cpus: given.Cpus = None,
    memory: given.Memory = None,
    time: given.Time = None,
    partition: given.Partition = None,
    account: given.Account = None,
    warning: given.Notice = Request.warning,
    requeues: given.Requeues = Request.requeues,
    slurm: given.Others = None,
) -> None:
    """Train a grid, several seeds or a search, and rank the results. The same command continues it."""
    from onward.config import Config
    from onward.sweep.plan import Sweep
    from onward.sweep.space import Space

    request = Request(nodes, nproc, gpus, cpus, memory, time, partition, account, warning, requeues, slurm or ())
    if request != Request() and not submit:
        raise OnwardError(
            "Those options are for Slurm. Add --submit; on this machine, --parallel runs several at once."
        )
    if bool(score) != bool(best):
        raise OnwardError("Give --score NAME and --best min or max together.")
    settings, space = Config().read(config).override(overrides or ()), Space.parse(grid or (), search or (), trials)
    sweep = Sweep(settings.as_plain(), space, seeds, str(out), str(weights) if weights else None)
    try:
        sweep.begin(score, best)
    except OnwardError as error:
        for text in (text for text in overrides or () if "," in text and f": {text.partition('=')[0]}: " in str(error)):
            error.add_note(f"To try each of several values, write --grid {text}")
        raise
    if submit:
        from onward.sweep import array

        print(array.run(sweep, request, parallel))
    else:
        from onward.sweep import local

        local.run(sweep, parallel or 1)
