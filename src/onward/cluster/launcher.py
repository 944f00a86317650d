"""`--nproc`: several processes on this machine. Unlike torchrun, it lets a run take all the time it needs to save."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from onward.cluster.placement import cpu_count, find_placement
from onward.cluster.signals import STOPPING
from onward.cluster.watch import LAUNCHER, kill_descendants
from onward.errors import OnwardError

_GRACE_SECONDS = 5


def is_launched() -> bool:
    return LAUNCHER in os.environ


def run_processes(count: int, command: Sequence[str]) -> int:
    """Run a command `count` times as one run, and return the exit status of the first that fails."""
    in_step = "SLURM_STEP_ID" in os.environ or "RANK" in os.environ
    if in_step and find_placement(os.environ).size > 1:
        raise OnwardError("--nproc starts processes itself, but torchrun or srun already started several. Drop one.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    shared |= {
        LAUNCHER: os.getpid(),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", max(1, cpu_count() // count)),
    }
    processes: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, _frame: object) -> None:
        for process in processes:
            process.send_signal(number)

    for number in STOPPING:
        signal.signal(number, pass_on)
    try:
        for rank in range(count):
            own = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            processes.append(subprocess.Popen(command, env=os.environ | own))
        return _wait(processes)
    finally:
        for process in (process for process in processes if process.poll() is None):
            kill_descendants(process.pid)
            process.kill()
            process.wait()


def _wait(processes: Sequence[subprocess.Popen[bytes]]) -> int:
    status, deadline = 0, float("inf")
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        if not status and any(codes):
            rank, code = min(((rank, code) for rank, code in enumerate(codes) if code), key=lambda ended: ended[1])
            status, deadline = code if code > 0 else 128 - code, time.monotonic() + _GRACE_SECONDS
            if code < 0:
                print(f"Error: Process {rank} was ended by {signal.Signals(-code).name}.", file=sys.stderr)
        if None not in codes:
            break
        time.sleep(0.05)
    return status
