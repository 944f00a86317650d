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
Runs = Annotated[
    list[Path] | None, typer.Argument(metavar="[RUN]...", help="Runs, or folders that hold some. [default: runs]")
]
Processes = Annotated[int, typer.Option(metavar="N", min=1, help="How many processes to start on this machine.")]

# What a job asks of Slurm.
Nodes = Annotated[int, typer.Option(metavar="N", min=1, help="Machines.")]
Tasks = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Processes on each node. [default: one for each GPU, or 1]")
]
Gpus = Annotated[int | None, typer.Option(metavar="N", min=0, help="GPUs on each node.")]
Cpus = Annotated[int | None, typer.Option(metavar="N", min=1, help="Cores for each process.")]
Memory = Annotated[str | None, typer.Option("--mem", metavar="SIZE", help="Memory on each node, as in 64G.")]
Time = Annotated[
    str | None, typer.Option(metavar="LIMIT", help="The limit of each start: minutes, H:MM:SS or DAYS-HOURS.")
]
Partition = Annotated[str | None, typer.Option(metavar="NAME", help="The partition.")]
Account = Annotated[str | None, typer.Option(metavar="NAME", help="The account to charge.")]
Notice = Annotated[
    int, typer.Option(metavar="SECONDS", min=1, max=65535, help="How long before the limit to save and requeue.")
]
Requeues = Annotated[int, typer.Option(metavar="N", min=0, help="The most times that the job restarts itself.")]
Others = Annotated[
    list[str] | None, typer.Option(metavar="KEY[=VALUE]", help="Any other long option of sbatch. May be repeated.")
]
