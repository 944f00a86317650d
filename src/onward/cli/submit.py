from pathlib import Path
from typing import Any

from onward.cli import arguments as given
from onward.cluster.request import Request
from onward.errors import OnwardError


def command(
    config: given.ConfigName,
    overrides: given.Overrides = None,
    out: given.Out = None,
    weights: given.Weights = None,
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
    """Send a run to Slurm. At the time limit or on pre-emption it saves, requeues and continues."""
    from onward.cluster.submit import submit
    from onward.config import Config, run_name
    from onward.run.files import files_named

    request = Request(nodes, nproc, gpus, cpus, memory, time, partition, account, warning, requeues, slurm or ())
    awaited = "dependency" in request.options()  # an earlier job may yet write the weights
    if weights and not (files_named(weights) or awaited or (out and (out / "checkpoints").exists())):
        raise OnwardError(f"--weights {weights} does not exist. Give a weights file, a checkpoint or a run.")
    settings, name = Config().read(config).override(overrides or ()), run_name(config)
    settings.recipe()  # a mistake shows now, not after hours in the queue

    order = settings.as_plain() | {"name": name, "out": out, "weights": weights}
    ((job, log),) = submit(_train, [order], name, (out or Path("runs")) / "slurm", request)
    print(f"Submitted job {job}. `scancel {job}` saves the run and stops it.\nLog: {log}")


def _train(order: dict[str, Any]) -> None:
    from onward.config import Config
    from onward.configured import train_recipe

    out, weights = (order[key] and Path(order[key]) for key in ("out", "weights"))
    train_recipe(Config.from_plain(order), order["name"], out, weights)
