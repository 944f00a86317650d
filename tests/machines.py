"""What tests of several machines share: a recipe that can be held back, and ways to wait for it."""

import contextlib
import json
import os
import shutil
import socket
import time
from pathlib import Path

import psutil
import pytest

STEPS = 500

# While a file called `slow` exists, the run lasts for minutes, so that a test can interrupt it at leisure.
RECIPE = f"""
import os
import time

import pydantic
import torch
import torch.nn.functional as F

import onward

class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.randn(4) + index / 25 - 1

class Paced(onward.Recipe):
    steps: int = {STEPS}
    batch_size: int = 7
    device: str = "cpu"
    threads: int = 1
    compile: bool = False
    log_every: int = 2
    save_every: int = 100
    lr: float = 0.01
    note: str = ""
    token: pydantic.SecretStr | None = None

    def state(self):
        layers = [torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Dropout(0.2), torch.nn.Linear(16, 2)]
        return {{"model": torch.nn.Sequential(*layers)}}

    def error(self, state, x):
        time.sleep(0.25 * os.path.exists("slow"))
        return onward.Mean(F.cross_entropy(state["model"](x), (x[:, 0] > 0).long(), reduction="none"))

    def stages(self, state):
        optimizer = torch.optim.AdamW(state["model"].parameters(), lr=self.lr)
        data = onward.Stream(Noisy())
        return onward.Stage(state=state, data=data, phases=[onward.Phase(self.error, optimizer)])
"""


def lacking(reason):
    """Skip, except in CI, where a skip would hide that these tests never ran."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        lacking(f"needs {', '.join(missing)}")
    if os.geteuid() != 0:
        lacking("needs root")


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} seconds"
        time.sleep(0.1)
    return result


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def logged_step(run):
    metrics = Path(run, "metrics.jsonl")
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return json.loads(lines[-1])["step"] if lines else 0


def saved_step(run):
    return max((int(path.name[5:]) for path in Path(run).glob("checkpoints/step-" + "[0-9]" * 8)), default=0)


def end(process):
    """Kill a process that a test started, and its descendants."""
    if process.poll() is None:
        for member in [parent := psutil.Process(process.pid), *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
