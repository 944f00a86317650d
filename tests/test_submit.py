"""What `onward submit` refuses, and when a job requeues. Neither needs Slurm."""

import shlex
from pathlib import Path

import jobs
import machines
import pytest

from onward import OnwardError
from onward.cluster.request import Request
from onward.cluster.requeue import cut_short


@pytest.fixture(autouse=True)
def without_slurm(scratch, monkeypatch):
    monkeypatch.setenv("PATH", "")
    Path("paced.py").write_text(machines.RECIPE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "sbatch is not on the PATH.*login node"),
        (["stepz=3"], "Did you mean steps"),
        (["--weights", "gone.pt"], "gone.pt does not exist"),
        (["--out", "100%j"], "without %"),
        (["--out", "a\ntouch hit"], "line breaks"),
        (["--partition", "a\ntouch hit"], "line breaks"),
        (["--slurm", "comment=a\\"], "backslashes"),
        (["--slurm", "a\ntouch hit=1"], "not a long option"),
        (["--slurm", "ntasks=4"], "Use --nodes and --nproc"),
        (["--time", "4h"], "not a time"),
        (["--time", "2"], "shorter --warning"),
        (["--time", "1:30", "--warning", "90"], "shorter --warning"),
        (["--time", "0-1", "--warning", "3600"], "shorter --warning"),
    ],
)
def test_refusals_leave_nothing_behind(arguments, message):
    with pytest.raises(OnwardError, match=message):
        jobs.cli(shlex.join(["submit", "paced.py:Paced", *arguments]))
    assert {path.name for path in Path().iterdir()} <= {"paced.py", "__pycache__"}


@pytest.mark.parametrize("limit", ["3", "2:01", "1:00:00", "0-1", "0-0:03", "1-0:0:0", "0", "unlimited"])
def test_slurms_forms_of_time(limit):
    assert Request(time=limit).options()["time"] == limit


def test_one_process_for_each_gpu():
    assert Request(gpus=4).options().items() >= {"gpus-per-node": 4, "ntasks-per-node": 4}.items()
    assert Request(gpus=4, nproc=2).options()["ntasks-per-node"] == 2


@pytest.mark.parametrize(
    ("status", "job", "expected"),
    [
        (140, {"JobState": "RUNNING"}, True),
        (140, {"JobState": "SIGNALING"}, True),
        (143, {"JobState": "RUNNING", "PreemptTime": "2025-01-01T00:00:00"}, True),
        (143, {"JobState": "COMPLETING", "Reason": "TimeLimit"}, True),
        (0, {"JobState": "RUNNING", "PreemptTime": "2025-01-01T00:00:00"}, False),
        (1, {"JobState": "RUNNING", "PreemptTime": "None"}, False),
        (143, {"JobState": "RUNNING", "PreemptTime": "None"}, False),
        (140, {"JobState": "COMPLETING", "Reason": "None"}, False),  # cancelled while it saved after the warning
        (143, {"JobState": "COMPLETING", "PreemptTime": "2025-01-01T00:00:00"}, False),
    ],
)
def test_when_a_job_requeues(status, job, expected):
    assert cut_short(status, job) == expected
