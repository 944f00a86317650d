"""Running a job as several real processes."""

import os
import socket
import sys
import time
from pathlib import Path

import jobs
import psutil
import torch

from onward.cluster import watch

LINE = """
import torch, onward

class Line(onward.Recipe):
    steps: int = 20
    batch_size: int = 7
    device: str = "cpu"

    def state(self):
        return {"model": torch.nn.Linear(1, 1)}

    def stages(self, state):
        loss = lambda state, x: onward.Mean((state["model"](x) - 3 * x).square())
        phase = onward.Phase(loss, torch.optim.SGD(state["model"].parameters(), lr=0.1))
        return onward.Stage(state=state, data=onward.Stream(torch.randn(32, 1)), phases=[phase])
"""


def rank():
    return int(os.environ.get("RANK", 0))


def _as_rank(environment, folder, job, settings):
    os.chdir(folder)
    os.environ.update(environment)
    torch.set_num_threads(1)
    with Path(f"stderr{rank()}.txt").open("w") as file:
        os.dup2(file.fileno(), 2)
    try:
        job(**settings)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def start(count, job, /, **settings):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    processes = []
    for number in range(count):
        place = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        environment = {name: str(value) for name, value in place.items()} if count > 1 else {}
        environment["ONWARD_CACHE"] = os.environ.get("ONWARD_CACHE", "")
        processes.append(jobs.processes.Process(target=_as_rank, args=(environment, Path.cwd(), job, settings)))
        processes[-1].start()
    return processes


def finish(processes, patience=240):
    """The exit codes. A process that hangs fails the test."""
    deadline = time.monotonic() + patience
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    hanging = [process for process in processes if process.is_alive()]
    for process in hanging:
        process.kill()
    assert not hanging, errors(len(processes))
    return [process.exitcode for process in processes]


def errors(count):
    return "".join(Path(f"stderr{number}.txt").read_text() for number in range(count))


def run(count, job, /, **settings):
    assert finish(start(count, job, **settings)) == [0] * count, errors(count)


def fail(count, job, /, **settings):
    """Run a job that must end badly on every process, and return what each printed."""
    assert all(finish(start(count, job, **settings))), errors(count)
    return [Path(f"stderr{number}.txt").read_text() for number in range(count)]


def crash(count, job, /, at, **settings):
    run(count, _crashing, doomed=job, at=at, **settings)


def _crashing(doomed, at, **settings):
    """All stop at the same step, but only the first to say so gets its own exception back."""
    watch.end_process = lambda cause: None  # or the watchdog would race a slower process to its own crash
    try:
        jobs.crashing(doomed, at, **settings)
    except jobs.onward.OnwardError as error:
        assert "Crash" in str(error)


def wait_until(condition, processes=(), patience=240):
    deadline = time.monotonic() + patience
    while not condition() and all(process.is_alive() for process in processes):
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def assert_gone(members):
    def running(member):
        try:
            return member.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(running, members)), patience=30)
