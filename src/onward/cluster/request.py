"""What a job asks of Slurm, checked and spelt as options of sbatch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from onward.errors import OnwardError

# Options that would undo what the job's script relies on, each with what to do instead.
_RESERVED = {
    "nodes": "Use --nodes.",
    "ntasks": "Use --nodes and --nproc.",
    "ntasks-per-node": "Use --nproc.",
    "cpus-per-task": "Use --cpus.",
    "time": "Use --time.",
    "signal": "Use --warning.",
    "requeue": "Use --requeues.",
    "no-requeue": "Use --requeues 0.",
    "output": "The logs go where --out says.",
    "error": "The logs go where --out says.",
    "open-mode": "The logs are always appended to.",
    "chdir": "Submit from that directory.",
    "array": "Use `onward sweep --submit`.",
    "wrap": "Write your own script for sbatch.",
}


@dataclass(frozen=True)
class Request:
    nodes: int = 1
    nproc: int | None = None
    gpus: int | None = None
    cpus: int | None = None
    memory: str | None = None
    time: str | None = None
    partition: str | None = None
    account: str | None = None
    warning: int = 120
    requeues: int = 20
    others: Sequence[str] = ()

    def options(self) -> dict[str, str | int | bool]:
        """sbatch's long options by name. True stands for one that takes no value."""
        if self.time is not None and _seconds(self.time) <= self.warning:
            raise OnwardError(
                f"--time {self.time} leaves nothing before the warning, which comes {self.warning} seconds before the "
                "limit. Give more --time, or a shorter --warning."
            )
        given = {
            "nodes": self.nodes,
            "ntasks-per-node": self.nproc or self.gpus or 1,
            "gpus-per-node": self.gpus or None,
            "cpus-per-task": self.cpus,
            "mem": self.memory,
            "time": self.time,
            "partition": self.partition,
            "account": self.account,
            "signal": f"USR2@{self.warning}",
            "requeue" if self.requeues else "no-requeue": True,
        }
        options = {name: value for name, value in given.items() if value is not None}
        for other in self.others:
            name, equals, text = other.partition("=")
            name = name.removeprefix("--").replace("_", "-")
            if not re.fullmatch(r"[a-z][a-z-]+", name):
                raise OnwardError(f"--slurm {other!r} is not a long option of sbatch. Write it as in --slurm qos=high.")
            if name in _RESERVED:
                raise OnwardError(f"--slurm cannot set {name}. {_RESERVED[name]}")
            options[name] = text if equals else True
        for name, value in options.items():
            if not str(value).isprintable() or "\\" in str(value):
                raise OnwardError(f"Slurm's {name} cannot be {value!r}. Leave out line breaks, tabs and backslashes.")
        return options


def _seconds(limit: str) -> float:
    """A time limit in any of sbatch's forms."""
    if limit.upper() in ("UNLIMITED", "INFINITE"):
        return float("inf")
    if not (match := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", limit)):
        raise OnwardError(f"--time {limit!r} is not a time. Write minutes, as in 90, or 4:00:00, or days, as in 2-0.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return seconds or float("inf")  # zero asks for no limit
