"""torchrun on two nodes: network namespaces that can reach each other and nothing else."""

import contextlib
import os
import secrets
import subprocess
import sys
from pathlib import Path

import jobs
import machines
import psutil
import pytest
from machines import logged_step, saved_step, wait_for

ADDRESSES = ["10.0.0.1", "10.0.0.2"]

# After the restart one process comes late, so that the other finds only the dead one's address in torchrun's store.
LATE = "import os, time; time.sleep(3 * (os.environ.get('RANK') == '0' and os.path.exists('killed')))"


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


@pytest.fixture
def nodes():
    machines.require("ip")
    names = [f"onward-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with contextlib.ExitStack() as stack:
        for name in names:
            if (made := subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True)).returncode:
                machines.lacking(f"needs network namespaces: {made.stderr}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names


@contextlib.contextmanager
def torchrun(nodes, *arguments):
    """Start one agent on each node. At the end of the block, both must succeed."""
    with contextlib.ExitStack() as stack:
        agents = []
        for node, address in zip(nodes, ADDRESSES, strict=True):
            options = (
                f"--nnodes=2 --nproc-per-node=1 --max-restarts=2 --local-addr={address} --rdzv-backend=c10d "
                f"--rdzv-id=test --rdzv-endpoint={ADDRESSES[0]}:29400 --rdzv-conf=is_host={address == ADDRESSES[0]}"
            )
            command = ["ip", "netns", "exec", node, sys.executable, "-m", "torch.distributed.run", *options.split()]
            environ = os.environ | {"GLOO_SOCKET_IFNAME": "wire"}
            agents.append(subprocess.Popen([*command, "-m", "onward", "train", *arguments], env=environ))
            stack.callback(machines.end, agents[-1])
        yield agents
        for agent in reversed(agents):
            assert agent.wait(120) == 0


def test_an_elastic_restart_after_a_kill_changes_nothing(nodes):
    Path("paced.py").write_text(LATE + machines.RECIPE)
    settings = ["paced.py:Paced", "steps=60", "save_every=5"]
    jobs.command("train", *settings, "--out", "unbroken", "--nproc", 2)

    Path("slow").touch()
    with torchrun(nodes, *settings, "--out", "run") as agents:
        wait_for(lambda: 0 < saved_step("run") < logged_step("run"))
        (worker,) = psutil.Process(agents[1].pid).children()
        worker.kill()
        Path("slow").rename("killed")

    assert [jobs.log(run).count("Training") for run in ("unbroken", "run")] == [1, 2]
    assert jobs.log("run").count("Finished") == 1
    jobs.assert_identical("run", "unbroken")
