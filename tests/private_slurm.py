"""A real Slurm of one node, whose settings, state, key and ports are its own."""

import contextlib
import os
import re
import socket
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from machines import end, free_ports, require, wait_for

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthType=auth/munge
# A requeued job is held until its credential has expired.
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
# Ranks meet on a port that follows from the job's id, so two of these clusters must number their jobs apart.
FirstJobId={ports[0]}
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=node Default=YES PriorityTier=1
PartitionName=grace Nodes=node PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=node PriorityTier=2 PreemptMode=OFF
"""


def call(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def field(job, name):
    return re.search(rf"\b{name}=(\S*)", call("scontrol", "show", "job", job))[1]


def cancel_all():
    if queued := call("squeue", "--noheader", "--format=%F").split():
        subprocess.run(["scancel", *queued], timeout=120)
    wait_for(lambda: not call("squeue", "--noheader"))


@contextlib.contextmanager
def running():
    """Within this block, Slurm's commands talk to the private cluster and to no other."""
    require("munged", "slurmctld", "slurmd", "sbatch", "srun", "scontrol")
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # short, to hold sockets
        home.chmod(0o755)  # munged insists that everyone can reach its socket
        (home / "spool").mkdir()
        (home / "key").touch(0o600)
        (home / "key").write_bytes(os.urandom(128))
        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(SETTINGS.format(home=home, host=host, ports=free_ports(2)))
        environ = {name: value for name, value in os.environ.items() if not re.match("SLURM|SBATCH_|SRUN_", name)}
        environ |= {"SLURM_CONF": str(home / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}
        stack.enter_context(mock.patch.dict(os.environ, environ, clear=True))

        def start(*command):
            stack.callback(end, subprocess.Popen(command, stdin=subprocess.DEVNULL, cwd=home))

        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munged.pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{option}={home / name}" for option, name in files.items()))
        wait_for((home / "munge.socket").exists, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "node")
        wait_for(lambda: "idle\n" in subprocess.run(["sinfo", "-ho%T"], capture_output=True, text=True).stdout, 60)
        stack.callback(cancel_all)
        yield
