"""The end of a submitted job's script: once every task has gone, put the job back in the queue if it was cut short.

Deciding here rather than in a task means that every save is complete, and that a task which a signal killed while it
was still importing counts the same as one that saved.
"""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping

_WARNED = (128 + signal.SIGUSR1, 128 + signal.SIGUSR2)
_RUNNING = ("RUNNING", "SIGNALING")  # the second while Slurm is delivering a signal
_ATTEMPTS = 4


def cut_short(status: int, job: Mapping[str, str]) -> bool:
    """Whether to requeue, given srun's exit status and what `scontrol show job` says.

    SIGTERM alone does not tell `scancel` from pre-emption. But a cancelled job is no longer running, while one in its
    time of grace still is. Where there is no grace, Slurm has requeued the job itself.
    """
    if status == 0:
        return False
    if job.get("JobState") in _RUNNING:
        return status in _WARNED or job.get("PreemptTime", "None") != "None"
    return job.get("Reason") == "TimeLimit"


def requeue(status: int, most: int) -> None:
    number = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # one of an array's jobs has the id that also stands for them all
        number = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    fields = re.findall(r"(?<!\S)(\w+)=(\S*)", _scontrol("show", "job", number))
    job = dict(reversed(fields))  # the first of each name, as later fields quote the user's text
    if not cut_short(status, job):
        return
    if (restarts := int(os.environ.get("SLURM_RESTART_COUNT", 0))) >= most:
        print(f"Job {number} has restarted {restarts} time(s), as many as --requeues allows. Submit it again to go on.")
        return
    print(f"Requeueing job {number}.", flush=True)
    # `Incomplete` leaves the job alone if it has been cancelled this very moment.
    _scontrol("requeue", *["Incomplete"] * (job["JobState"] in _RUNNING), number)


def _scontrol(*arguments: str) -> str:
    for attempt in range(_ATTEMPTS):  # a busy controller drops requests
        time.sleep(attempt)
        try:
            return subprocess.run(["scontrol", *arguments], stdout=subprocess.PIPE, check=True).stdout.decode("latin-1")
        except (OSError, subprocess.CalledProcessError) as error:
            failure = error
    sys.exit(f"Error: the job is not requeued. Submit it again to continue the run. {failure}")


if __name__ == "__main__":
    requeue(*map(int, sys.argv[1:]))
