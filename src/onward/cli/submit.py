from pathlib import Path
from typing import Annotated, Any

import typer

from onward.cli.arguments import ConfigName, Out, Overrides, Weights
from onward.cluster.request import Request
from onward.errors import OnwardError


def command(
    config: ConfigName,
    overrides: Overrides = None,
    out: Out = None,
    weights: Weights = None,
    nodes: Annotated[int, typer.Option(metavar="N", min=1, help="Machines.")] = Request.nodes,
    nproc: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Processes on each node. [default: one for each GPU, or 1]")
    ] = None,
    gpus: Annotated[int | None, typer.Option(metavar="N", min=0, help="GPUs on each node.")] = None,
    cpus: Annotated[int | None, typer.Option(metavar="N", min=1, help="Cores for each process.")] = None,
    memory: Annotated[str | None, typer.Option("--mem", metavar="SIZE", help="Memory on each node, as in 64G.")] = None,
    time: Annotated[
        str | None, typer.Option(metavar="LIMIT", help="The limit of each start: minutes, H:MM:SS or DAYS-HOURS.")
    ] = None,
    partition: Annotated[str | None, typer.Option(metavar="NAME", help="The partition.")] = None,
    account: Annotated[str | None, typer.Option(metavar="NAME", help="The account to charge.")] = None,
    warning: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, max=65535, help="How long before the limit to save and requeue.")
    ] = Request.warning,
    requeues: Annotated[
        int, typer.Option(metavar="N", min=0, help="The most times that the job restarts itself.")
    ] = Request.requeues,
    slurm: Annotated[
        list[str] | None, typer.Option(metavar="KEY[=VALUE]", help="Any other long option of sbatch. May be repeated.")
    ] = None,
) -> None:
    """Send a run to Slurm. At the time limit or on pre-emption it saves, requeues and continues."""
    from onward.cli.train import run_name
    from onward.cluster.submit import submit
    from onward.config import Config
    from onward.run.files import files_named

    request = Request(nodes, nproc, gpus, cpus, memory, time, partition, account, warning, requeues, slurm or ())
    awaited = "dependency" in request.options()  # an earlier job may yet write the weights
    if weights and not (files_named(weights) or awaited or (out and (out / "checkpoints").exists())):
        raise OnwardError(f"--weights {weights} does not exist. Give a weights file, a checkpoint or a run.")
    settings, name = Config().read(config).override(overrides or ()), run_name(config)
    settings.recipe()  # a mistake shows now, not after hours in the queue

    given = {"values": settings.values, "name": name, "out": out, "weights": weights}
    job, log = submit(_train, given, name, (out or Path("runs")) / "slurm", request)
    print(f"Submitted job {job}. `scancel {job}` saves the run and stops it.\nLog: {log}")


def _train(given: dict[str, Any]) -> None:
    from onward.cli.train import train
    from onward.config import Config

    out, weights = (given[key] and Path(given[key]) for key in ("out", "weights"))
    train(Config().merge(given["values"], "the submitted settings"), given["name"], out, weights)
