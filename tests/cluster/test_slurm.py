"""srun, sbatch and `onward submit`, on a real Slurm."""

import os
import re
import shlex
import sys
from pathlib import Path

import jobs
import machines
import private_slurm
import pytest
from machines import logged_step, saved_step, wait_for
from private_slurm import call, field

from onward import OnwardError

SCRIPT = f"""
import sys
sys.path.insert(0, {str(Path(jobs.__file__).parent)!r})
import jobs
jobs.fit(steps=20, batch_size=7, log_every=5, out=sys.argv[1] if sys.argv[1:] else None)
"""
UNDER_WAY = ("RUNNING", "SIGNALING", "CONFIGURING", "COMPLETING")
PLACE = "import os; from onward.cluster.placement import find_placement as f; p = f(os.environ); print(p.rank, p.size)"


@pytest.fixture(scope="module")
def cluster():
    with private_slurm.running():
        yield


@pytest.fixture(autouse=True)
def empty_queue(cluster, scratch):
    Path("paced.py").write_text(machines.RECIPE)
    yield
    private_slurm.cancel_all()
    for log in Path().rglob("*.out"):
        print(log, log.read_text(), sep="\n")  # shown if the test failed


def submit(*arguments):
    printed = jobs.cli(shlex.join(["submit", *arguments]))
    return re.search(r"job (\d+)", printed)[1], Path(re.search("Log: (.+)", printed)[1])


def ending(job):
    wait_for(lambda: field(job, "JobState") not in ("PENDING", *UNDER_WAY))
    return field(job, "JobState"), int(field(job, "Restarts"))


def wait_for_requeue(job, restarts):
    wait_for(lambda: field(job, "JobState") not in UNDER_WAY or field(job, "Restarts") == str(restarts))
    wait_for(lambda: field(job, "JobState") != "COMPLETING")
    assert field(job, "JobState") in ("PENDING", "RUNNING") and field(job, "Restarts") == str(restarts)


def wait_for_progress(run):
    before = max(saved_step(run), logged_step(run))
    return wait_for(lambda: (step := logged_step(run)) > before and step)


def test_srun_makes_one_run_that_agrees_with_one_process():
    Path("script.py").write_text(SCRIPT)
    call("srun", "-n", "2", sys.executable, "script.py")
    jobs.fit(steps=20, batch_size=7, log_every=5, out="alone")
    (run,) = Path("runs").glob("0*")
    assert jobs.log(run).count("Finished") == 1
    jobs.assert_close(run, "alone")


def test_a_batch_script_that_forgets_srun_fails_at_once():
    Path("script.py").write_text(SCRIPT)
    job = call("sbatch", "--parsable", "--ntasks=2", "--wrap", shlex.join([sys.executable, "script.py"]))
    assert ending(job) == ("FAILED", 0)
    assert "Put srun before the command" in Path(f"slurm-{job}.out").read_text()


def test_a_command_in_an_allocation_is_alone_until_srun_starts_it():
    assert call("salloc", "-n", "2", sys.executable, "-c", PLACE) == "0 1"
    assert sorted(call("salloc", "-n", "2", "srun", sys.executable, "-c", PLACE).splitlines()) == ["0 2", "1 2"]


def test_the_time_limit_and_preemption_change_nothing():
    run, note = "a 'run' \"$(touch hit)\" #1", "it's 100%j\n$(touch hit) `touch hit`"
    Path("mine.yaml").write_text("recipe: paced.py:Paced\nlr: 0.02\n")
    settings = ["mine.yaml", f"note={note}", "token=hunter2", "workers=1", "--nproc", "2"]
    unbroken, _ = submit(*settings, "--out", "unbroken")
    job, log = submit(*settings, "--out", run, "--time", "10", "--partition", "grace", "--slurm", "hold")
    Path("mine.yaml").write_text("edited while the jobs wait")
    holders = [path for path in Path().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert [path.stat().st_mode & 0o777 for path in holders] == [0o600] * 2
    assert ending(unbroken) == ("COMPLETED", 0)

    Path("slow").touch()
    call("scontrol", "release", job)
    step = wait_for_progress(run)
    call("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # so that Slurm's next look finds the warning due
    wait_for_requeue(job, 1)
    assert saved_step(run) >= step
    call("scontrol", "update", f"JobId={job}", "TimeLimit=10")

    step = wait_for_progress(run)
    call("sbatch", "--partition=urgent", "--ntasks=2", "--wrap=true")
    wait_for_requeue(job, 2)
    assert saved_step(run) >= step
    Path("slow").unlink()

    assert ending(job) == ("COMPLETED", 2)
    jobs.assert_identical(run, "unbroken")
    assert jobs.last_checkpoint(run).meta["config"].items() >= {"note": note, "lr": 0.02}.items()
    assert log.read_text().count("Requeueing") == 2
    assert "Traceback" not in log.read_text()
    assert not any(path.exists() for path in [*holders, Path("hit")])


def test_preemption_without_grace_and_scancel_both_save_but_only_one_requeues():
    Path("slow").touch()
    job, _ = submit("paced.py:Paced", "workers=1", "--out", "run", "--nproc", "2")  # Slurm signals workers too
    step = wait_for_progress("run")
    call("sbatch", "--partition=urgent", "--ntasks=2", "--wrap=true")
    wait_for_requeue(job, 1)
    assert saved_step("run") >= step

    step = wait_for_progress("run")
    call("scancel", job)
    assert ending(job) == ("CANCELLED", 1)
    assert saved_step("run") >= step


def test_a_warning_before_training_requeues_as_often_as_allowed():
    stall = "import os, time\nif 'SLURM_JOB_ID' in os.environ:\n    open('importing', 'w').close(); time.sleep(100)\n"
    Path("paced.py").write_text(stall + machines.RECIPE)
    job, log = submit("paced.py:Paced", "--requeues", "1")
    assert log.parent == Path("runs/slurm").absolute()
    wait_for(Path("importing").exists)
    Path("importing").unlink()
    call("scancel", "--signal=USR2", job)
    wait_for_requeue(job, 1)
    wait_for(Path("importing").exists)
    call("scancel", "--signal=USR2", job)
    assert ending(job) == ("FAILED", 1)
    assert "as many as --requeues allows" in log.read_text()


def test_a_run_that_fails_is_not_requeued():
    Path("paced.py").write_text(machines.RECIPE + "\n    def state(self):\n        raise onward.OnwardError('Fix me.')")
    job, log = submit("paced.py:Paced")
    assert ending(job) == ("FAILED", 0)
    assert "Error: Fix me." in log.read_text()
    assert "Traceback" not in log.read_text()


def test_options_reach_slurm_as_they_were_written(monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "urgent")
    monkeypatch.setenv("SBATCH_TIMELIMIT", "5")
    comment = 'it\'s "#1" $(touch hit) 100%j'
    options = shlex.split("--cpus 2 --mem 1G --time 1-2 --partition grace --account lab --slurm hold --slurm")
    job, _ = submit("paced.py:Paced", *options, f"comment={comment}")
    shown = call("squeue", "--noheader", f"--jobs={job}", "--format=%j|%c|%m|%l|%P|%a|%k")
    assert shown == f"paced|2|1G|1-02:00:00|grace|lab|{comment}"
    assert os.environ["SBATCH_PARTITION"] == "urgent"


def test_a_refusal_by_slurm_is_passed_on():
    with pytest.raises(OnwardError, match="(?s)not submitted.*invalid partition"):
        submit("paced.py:Paced", "--partition", "nowhere")
    assert not list(Path().rglob("settings-*"))


def test_the_manuals_examples_are_accepted():
    page = Path(__file__).parents[2] / "docs/slurm.md"
    examples = re.findall(r"^onward submit (imm/.+)", page.read_text(), re.MULTILINE)
    assert examples
    for example in examples:
        job, _ = submit(*shlex.split(example), "--slurm", "hold")
        assert field(job, "JobState") == "PENDING"
    (sweep,) = re.findall(r"^onward (sweep .+ --submit.*)", page.with_name("sweeps.md").read_text(), re.MULTILINE)
    job = re.search(r"job (\d+)", jobs.cli(f"{sweep} --slurm hold"))[1]
    assert len(call("squeue", "--noheader", "--array", f"--jobs={job}").splitlines()) == 6
    assert jobs.cli("status sweeps/rates").count("2 of 2 waiting") == 3


def test_a_sweep_is_an_array_whose_jobs_requeue_alone():
    Path("slow").touch()
    line = "sweep paced.py:Paced --search lr=log:1e-3..1e-1 --trials 2 --out sweep --submit"
    job = re.search(r"job (\d+)", jobs.cli(line))[1]
    wait_for(lambda: sum(map(bool, map(logged_step, Path("sweep").glob("00*")))) == 2)
    call("scancel", "--signal=USR2", f"{job}_1")
    wait_for_requeue(f"{job}_1", 1)
    Path("slow").unlink()
    assert [ending(f"{job}_{task}") for task in (0, 1)] == [("COMPLETED", 0), ("COMPLETED", 1)]
    ranking = Path("sweep/ranking.txt").read_text()
    assert [row.split()[0] for row in ranking.splitlines()] == ["Rank", "1", "2"] and jobs.cli(line) == ranking
    assert not list(Path().rglob("settings-*"))
