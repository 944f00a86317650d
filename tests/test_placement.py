"""Finding a process's place from the variables of torchrun and Slurm."""

import os

import pytest

from onward import OnwardError
from onward.cluster import placement
from onward.cluster.placement import Placement, find_placement

TORCHRUN = {
    "RANK": "5",
    "WORLD_SIZE": "8",
    "LOCAL_RANK": "1",
    "LOCAL_WORLD_SIZE": "4",
    "MASTER_ADDR": "head",
    "MASTER_PORT": "29500",
}
SALLOC = {"SLURM_JOB_ID": "70", "SLURM_NTASKS": "5", "SLURM_JOB_NUM_NODES": "3"}
SBATCH = SALLOC | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
SRUN = SALLOC | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_STEP_NODELIST": "gpu[07-09]",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "1",
}


@pytest.mark.parametrize(
    "environ",
    [
        {},
        {"RANK": "", "WORLD_SIZE": ""},
        {"MASTER_ADDR": "head", "MASTER_PORT": "29500"},
        {"RANK": "0", "WORLD_SIZE": "1"},
        SALLOC,
        SBATCH | {"SLURM_STEP_ID": str(0xFFFFFFFA)},  # salloc's shell on the first node
        SBATCH | {"SLURM_NTASKS": "1", "SLURM_JOB_NUM_NODES": "1"},
        SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS_PER_NODE": "4"},
    ],
)
def test_one_process(environ):
    assert find_placement(environ) == Placement()


@pytest.mark.parametrize("around", [{}, SBATCH, SRUN])
def test_torchrun_wins(around):
    assert find_placement(around | TORCHRUN) == Placement(5, 8, 1, 4, "head", 29500)


def test_srun():
    found = find_placement(SRUN)
    assert found == Placement(3, 5, 1, 2, "gpu07", found.port)
    last = find_placement(SRUN | {"SLURM_PROCID": "4", "SLURM_LOCALID": "0", "SLURM_NODEID": "2"})
    assert last == Placement(4, 5, 0, 1, "gpu07", found.port)
    assert find_placement(SRUN | {"SLURM_STEP_TASKS_PER_NODE": "5", "SLURM_NODEID": "0"}).address == "127.0.0.1"


@pytest.mark.parametrize("copied", [{}, {"WORLD_SIZE": "5"}, {"WORLD_SIZE": "5", "RANK": "3", "LOCAL_RANK": "1"}])
def test_srun_with_variables_exported_by_the_job_script(copied):
    environ = SRUN | copied | {"MASTER_ADDR": "head", "MASTER_PORT": "1234"}
    assert find_placement(environ) == Placement(3, 5, 1, 2, "head", 1234)


@pytest.mark.parametrize(
    ("hosts", "first"), [("a,b[1-2]", "a"), ("n[9,11-12]", "n9"), ("r[2-3]-g[07,10].lab,spare", "r2-g07.lab")]
)
def test_first_host(hosts, first):
    assert find_placement(SRUN | {"SLURM_STEP_NODELIST": hosts}).address == first


def test_neighbouring_jobs_and_steps_get_their_own_ports():
    steps = [{"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)} for job in range(100) for step in range(20)]
    ports = {find_placement(SRUN | step).port for step in steps}
    assert len(ports) == len(steps)
    assert 1024 < min(ports) < max(ports) < 29500


@pytest.mark.parametrize(("terminal", "is_task", "size"), [(True, False, 1), (False, False, 5), (True, True, 5)])
def test_only_a_command_typed_in_the_shell_of_srun_pty_is_alone(monkeypatch, terminal, is_task, size):
    monkeypatch.setattr(placement, "_has_terminal", lambda: terminal)
    task = os.getpid() if is_task else os.getppid()
    assert find_placement(SRUN | {"SLURM_PTY_PORT": "40000", "SLURM_TASK_PID": str(task)}).size == size


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (SBATCH, "5 tasks.*Put srun before"),
        (SBATCH | {"SLURM_NTASKS": ""}, "3 nodes.*Put srun before"),
        (SRUN | {"SLURM_NTASKS_PER_NODE": "2"}, "5 tasks.*makes 6.*leave out --ntasks"),
        (SRUN | {"SLURM_PROCID": "5"}, "must be below SLURM_STEP_NUM_TASKS"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "2(x3)"}, "does not fit 5 tasks"),
        (SRUN | {"SLURM_NODEID": "3"}, "does not fit"),
        (SRUN | {"SLURM_LOCALID": "2"}, "does not fit"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "2x"}, "not a list"),
        (SRUN | {"SLURM_STEP_NODELIST": "gpu[07"}, "not a list of hosts"),
        (SRUN | {"WORLD_SIZE": "8"}, "WORLD_SIZE is 8, but RANK is not set"),
        ({"WORLD_SIZE": "2"}, "RANK is not set"),
        ({"LOCAL_RANK": "1"}, "RANK is not set"),
        ({"RANK": "0"}, "WORLD_SIZE is not set"),
        (TORCHRUN | {"RANK": "8"}, "must be below WORLD_SIZE"),
        (TORCHRUN | {"RANK": "-1"}, "not a whole number"),
        (TORCHRUN | {"WORLD_SIZE": "two"}, "not a whole number"),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": ""}, "LOCAL_WORLD_SIZE is not set"),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "9"}, "more than WORLD_SIZE"),
        (TORCHRUN | {"MASTER_ADDR": ""}, "MASTER_ADDR is not set"),
        (TORCHRUN | {"MASTER_PORT": "70000"}, "1 to 65535"),
    ],
)
def test_contradictions_are_refused(environ, message):
    with pytest.raises(OnwardError, match=message):
        find_placement(environ)
