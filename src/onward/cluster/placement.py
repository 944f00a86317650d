"""Which process this is, of how many, and where they meet, from the variables that torchrun or srun sets."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from onward.errors import OnwardError

TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

_LOOPBACK = "127.0.0.1"
_PORTS = range(15_000, 29_000)  # below torchrun's own, and below those that Linux hands to clients
_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm numbers the batch script and salloc's shell from here up
_TORCHRUN_REMEDY = f"Start the run with torchrun, srun or --nproc, or unset {', '.join(TORCHRUN[:4])}."
_SRUN_REMEDY = "Start the run with srun, and leave the SLURM_ variables as it sets them."


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = _LOOPBACK
    port: int = 0


def find_placement(environ: Mapping[str, str]) -> Placement:
    """torchrun's placement, or else srun's, or else that of one process. Counts that could only hang are refused."""
    environ = {name: value.strip() for name, value in environ.items() if value.strip()}
    if "RANK" in environ:
        return _from_torchrun(environ)
    placement = _from_srun(environ) if _in_step(environ) else _alone(environ)
    # Job scripts written for plain PyTorch often export some of these, which is harmless as long as they agree.
    for name, actual in (("WORLD_SIZE", placement.size), ("LOCAL_RANK", placement.local_rank)):
        if name in environ and _number(environ, name) != actual:
            raise OnwardError(f"{name} is {environ[name]}, but RANK is not set. {_TORCHRUN_REMEDY}")
    return placement


def _from_torchrun(environ: Mapping[str, str]) -> Placement:
    rank, size = _rank_and_size(environ, "RANK", "WORLD_SIZE")
    local_rank, local_size = 0, 1
    if "LOCAL_WORLD_SIZE" not in environ and _in_step(environ) and environ.get("SLURM_STEP_NUM_TASKS") == str(size):
        local_rank, local_size = _place_on_node(environ, size)  # a wrapper that copies srun's numbers
    elif "LOCAL_WORLD_SIZE" in environ or environ.get("LOCAL_RANK", "0") != "0":
        local_rank, local_size = _rank_and_size(environ, "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if local_size > size:
        raise OnwardError(f"LOCAL_WORLD_SIZE is {local_size}, more than WORLD_SIZE, {size}. {_TORCHRUN_REMEDY}")
    if size == 1:
        return Placement()
    return Placement(rank, size, local_rank, local_size, _text(environ, "MASTER_ADDR"), _port(environ))


def _from_srun(environ: Mapping[str, str]) -> Placement:
    rank, size = _rank_and_size(environ, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    if size == 1:
        return Placement()
    local_rank, local_size = _place_on_node(environ, size)
    nodes = len(_tasks_by_node(environ))
    if "SLURM_NTASKS_PER_NODE" in environ and (each := _number(environ, "SLURM_NTASKS_PER_NODE")) * nodes != size:
        raise OnwardError(
            f"Slurm started {size} tasks, but --ntasks-per-node={each} on {nodes} node(s) makes {each * nodes}. "
            "Give --nodes and --ntasks-per-node, and leave out --ntasks."
        )
    first = _LOOPBACK if nodes == 1 else _first_host(_text(environ, "SLURM_STEP_NODELIST"))
    # Neighbouring jobs and steps may share a node, so they get different ports.
    own = _PORTS[(101 * _number(environ, "SLURM_JOB_ID") + _number(environ, "SLURM_STEP_ID")) % len(_PORTS)]
    port = _port(environ) if "MASTER_PORT" in environ else own
    return Placement(rank, size, local_rank, local_size, environ.get("MASTER_ADDR", first), port)


def _alone(environ: Mapping[str, str]) -> Placement:
    in_batch_script = "SLURM_PROCID" in environ and "SLURM_STEP_ID" not in environ
    for name, what in (("SLURM_NTASKS", "tasks"), ("SLURM_JOB_NUM_NODES", "nodes")):
        if in_batch_script and name in environ and (count := _number(environ, name)) > 1:
            raise OnwardError(
                f"This Slurm job has {count} {what}, but its script started only one process. Put srun before the "
                "command. For one process with several cores, ask for --nodes=1 --ntasks=1 --cpus-per-task=N."
            )
    return Placement()


def _in_step(environ: Mapping[str, str]) -> bool:
    """Whether srun started this program as one of its tasks, rather than a shell in which someone typed it."""
    if "SLURM_STEP_ID" not in environ or _number(environ, "SLURM_STEP_ID") >= _SPECIAL_STEPS:
        return False
    # A step started from the shell of `srun --pty` inherits the shell's variables, but not its terminal.
    return not ("SLURM_PTY_PORT" in environ and environ.get("SLURM_TASK_PID") != str(os.getpid()) and _has_terminal())


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _place_on_node(environ: Mapping[str, str], size: int) -> tuple[int, int]:
    tasks, node, task = _tasks_by_node(environ), _number(environ, "SLURM_NODEID"), _number(environ, "SLURM_LOCALID")
    if sum(tasks) != size or node >= len(tasks) or task >= tasks[node]:
        raise OnwardError(
            f"SLURM_STEP_TASKS_PER_NODE is {environ['SLURM_STEP_TASKS_PER_NODE']}, which does not fit {size} tasks "
            f"with this as task {task} of node {node}. {_SRUN_REMEDY}"
        )
    return task, tasks[node]


def _tasks_by_node(environ: Mapping[str, str]) -> list[int]:
    """Slurm writes 2, 2, 2, 1 as `2(x3),1`."""
    text = _text(environ, "SLURM_STEP_TASKS_PER_NODE")
    tasks = []
    for part in text.split(","):
        if not (match := re.fullmatch(r"(\d{1,6})(?:\(x(\d{1,6})\))?", part)):
            raise OnwardError(f"SLURM_STEP_TASKS_PER_NODE is {text!r}, not a list such as 2(x3),1. {_SRUN_REMEDY}")
        tasks += [int(match[1])] * int(match[2] or 1)
    return tasks


def _first_host(hosts: str) -> str:
    """The first of `rack[2-3]-gpu[07,10-12],spare` is `rack2-gpu07`."""
    first = re.sub(r"\[(\w+)[\w,-]*\]", r"\1", hosts).partition(",")[0]
    if not re.fullmatch(r"[\w.-]+", first):
        raise OnwardError(f"SLURM_STEP_NODELIST is {hosts!r}, not a list of hosts. {_SRUN_REMEDY}")
    return first


def _rank_and_size(environ: Mapping[str, str], rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = _number(environ, rank_name), _number(environ, size_name)
    if rank >= size:
        raise OnwardError(f"{rank_name} is {rank}, but must be below {size_name}, {size}. {_remedy(rank_name)}")
    return rank, size


def _port(environ: Mapping[str, str]) -> int:
    if not 0 < (port := _number(environ, "MASTER_PORT")) < 2**16:
        raise OnwardError(f"MASTER_PORT is {port}. Set it to a free port from 1 to 65535, the same for all processes.")
    return port


def _number(environ: Mapping[str, str], name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text := _text(environ, name)):
        raise OnwardError(f"{name} is {text!r}, not a whole number from 0 up. {_remedy(name)}")
    return int(text)


def _text(environ: Mapping[str, str], name: str) -> str:
    if name not in environ:
        raise OnwardError(f"{name} is not set, though other variables that place this process are. {_remedy(name)}")
    return environ[name]


def _remedy(name: str) -> str:
    return _SRUN_REMEDY if name.startswith("SLURM_") else _TORCHRUN_REMEDY


def cpu_count() -> int:
    """The cores that this process may use, which a job scheduler may have limited."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
