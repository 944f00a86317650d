"""Signals, failures and hangs: every process ends, none is left behind, and the cause is shown."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jobs
import psutil
import pytest
import ranks
import torch

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")


def disturbed(action=None, culprit=0, **settings):
    """On one process, `action` happens in the middle of the backward pass of step 9."""
    backward, calls = torch.Tensor.backward, []

    def act(gradient):
        if len(calls) == 9 and ranks.rank() == culprit and action:
            Path("family").write_text(" ".join(str(child.pid) for child in psutil.Process().children()))
            action()

    def watched(loss, **options):
        calls.append(1)
        loss.register_hook(act)
        backward(loss, **options)

    torch.Tensor.backward = watched
    jobs.classifier(**settings)


class Send:
    """As a terminal or Slurm does, to the loader workers too."""

    def __init__(self, number):
        self.number = number

    def __call__(self):
        for member in (*psutil.Process().children(), psutil.Process()):
            member.send_signal(self.number)


@pytest.mark.parametrize(
    ("count", "name", "settings"),
    [
        (1, "SIGINT", {"workers": 2}),
        (2, "SIGTERM", {"workers": 1}),
        (3, "SIGUSR1", {}),
        (2, "SIGUSR2", {"shard": True}),
        (2, "SIGTERM", {"sync_every": 3}),
    ],
)
def test_a_signal_to_one_process_makes_all_finish_the_step_and_save(count, name, settings):  # pitfalls 11 and 12
    number = getattr(signal, name)
    processes = ranks.start(count, disturbed, action=Send(number), culprit=count - 1, **settings)
    assert ranks.finish(processes) == [128 + number] * count, ranks.errors(count)
    assert list(jobs.checkpoints_in(Path("run"))) == [9, 7]
    assert ranks.errors(count).count(f"Stopped by {name}") == 1 and "Traceback" not in ranks.errors(count)
    ranks.run(count, jobs.classifier, **settings)
    ranks.run(count, jobs.classifier, out="unbroken", **settings)
    jobs.assert_identical("run", "unbroken")


def interrupt_twice():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.6)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(1000)


def test_a_second_ctrl_c_does_not_wait():
    assert "KeyboardInterrupt" in ranks.fail(1, disturbed, action=interrupt_twice)[0]


def raise_error():
    raise ValueError("the first cause")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(1000)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def family():
    return [psutil.Process(int(pid)) for pid in Path("family").read_text().split() if psutil.pid_exists(int(pid))]


@pytest.mark.parametrize(
    ("action", "culprit", "cause"),
    [
        (raise_error, 0, "ValueError: the first cause"),
        (raise_error, 2, "ValueError: the first cause"),
        (die, 0, "killed"),
        (die, 1, "killed"),
        (hang, 1, "Process 1 made no progress for 8 s"),
    ],
)
def test_a_failure_on_one_process_ends_all_with_its_cause(action, culprit, cause):  # pitfall 12
    patience = {"timeout": 8} if action is hang else {}
    messages = ranks.fail(3, disturbed, action=action, culprit=culprit, workers=1, **patience)
    for number, text in enumerate(messages):
        assert cause in text or (action is die and number == culprit)
        assert ("Traceback" in text) == (action is raise_error and number == culprit)
    assert action is die or action.__name__ in jobs.log()
    ranks.assert_gone(family())


def test_a_frozen_process_is_noticed_by_its_neighbour():
    leader, frozen = ranks.start(2, disturbed, action=freeze, culprit=1, timeout=8)
    assert ranks.finish([leader]) == [1]
    frozen.kill()
    assert "Process 1 made no progress" in ranks.errors(1)


class Failing(jobs.Augmented):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def __getitem__(self, index):
        if index == 7:
            Path("family").write_text(str(os.getpid()))
            self.action()
        return super().__getitem__(index)


@pytest.mark.parametrize(("action", "cause"), [(die, "worker"), (hang, "worker of the stream 'data' hangs")])
def test_a_loader_worker_that_dies_or_hangs_ends_the_run(action, cause):
    (message,) = ranks.fail(1, jobs.fit, data=Failing(action), workers=1, timeout=3)
    assert cause in message
    ranks.assert_gone(family())


def test_a_hung_worker_does_not_outlive_a_killed_run():
    (process,) = ranks.start(1, jobs.fit, data=Failing(hang), workers=1)
    ranks.wait_until(lambda: Path("family").exists() and Path("family").read_text(), [process])
    process.kill()
    ranks.assert_gone(family())


def test_the_launcher_passes_signals_on_reports_a_killed_process_and_takes_its_processes_with_it():
    Path("line.py").write_text(ranks.LINE)
    command = [sys.executable, "-m", "onward", "train", "line.py:Line", "steps=1e7", "compile=false", "--nproc", "2"]

    def disturb(action):
        starts = Path("runs/001-line/log.txt").exists() and jobs.log("runs/001-line").count("Training")
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
            log = Path("runs/001-line/log.txt")
            ranks.wait_until(lambda: log.exists() and log.read_text().count("Training") > starts)
            members = psutil.Process(launcher.pid).children()
            action(launcher, members)
            text = launcher.communicate(timeout=60)[1]
        ranks.assert_gone(members)
        return launcher.returncode, text

    status, text = disturb(lambda launcher, members: launcher.terminate())
    assert status == 128 + signal.SIGTERM and "Stopped by SIGTERM" in text
    status, text = disturb(lambda launcher, members: members[1].kill())
    assert status == 128 + signal.SIGKILL and "was ended by SIGKILL" in text and "Continuing from step" in text
    assert "launcher" in disturb(lambda launcher, members: launcher.kill())[1]


@jobs.needs_compiler
def test_a_signal_that_also_reaches_the_compiler_does_not_change_the_tier():
    model = torch.nn.Linear(4, 5 + int(time.time()) % 5000)  # a shape that no cache holds
    (process,) = ranks.start(1, jobs.fit, model=model, compile=True)

    def compilers():
        with contextlib.suppress(psutil.Error):
            return [
                p
                for p in psutil.Process(process.pid).children(recursive=True)
                if "cc1" in p.name() or "clang" in p.name()
            ]

    ranks.wait_until(compilers, [process])
    for member in (*(compilers() or ()), psutil.Process(process.pid)):
        with contextlib.suppress(psutil.Error):
            member.send_signal(signal.SIGUSR2)
    assert ranks.finish([process]) == [128 + signal.SIGUSR2]
    assert "compiled whole" in jobs.log()
