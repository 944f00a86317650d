import re
import shutil
import subprocess
import sys
from pathlib import Path

import jobs
from machines import logged_step, wait_for


def shown(run):
    return re.split(" {2,}", jobs.cli(f"status {run}").splitlines()[1])[1:]


def start(line):
    (process := jobs.processes.Process(target=jobs.cli, args=(line,))).start()
    return process


def test_a_run_is_running_then_stopped_then_killed_then_finished():
    line = "train line.py:Line steps=1000 --out run"
    Path("slow").touch()
    process = start(line)
    wait_for(lambda: logged_step("run") > 10)
    state, _, best, left = shown("run")
    assert state == "running" and re.fullmatch(r"val/loss \S+ at \d+", best) and left.endswith(" left")
    process.terminate()
    process.join()
    assert shown("run")[::3] == ["stopped", "SIGTERM"]

    step, process = logged_step("run"), start(line)
    wait_for(lambda: logged_step("run") > step)
    process.kill()
    process.join()
    assert shown("run")[::3] == ["stopped", "killed"]
    Path("slow").unlink()
    jobs.cli(line)
    assert shown("run")[:2] == ["finished", "1,000/1,000 (100%)"]


def test_a_failure_shows_but_a_refused_command_does_not():
    jobs.crashing(jobs.fit, at=7, save_every=5, out="runs/a")
    jobs.fit(out="runs/deeper/b")
    jobs.refused("train line.py:Line --out runs/deeper/b", "another experiment")
    assert shown("runs/a") == ["failed", "5/10 (50%)", "Crash"]
    assert [line.split()[1] for line in jobs.cli("status").splitlines()[1:]] == ["failed", "finished"]
    jobs.crashing(jobs.fit, at=12, steps=20, out="runs/deeper/b")
    assert shown("runs/deeper/b")[:2] == ["failed", "10/20 (50%)"]
    jobs.refused("status nowhere", "nowhere is no folder")


def test_stored_runs_show_without_torch():
    shutil.copytree(Path(jobs.__file__).parent / "stored/format-1", "old")
    code = "import sys, onward.cli; onward.cli.app(standalone_mode=False); assert 'torch' not in sys.modules"
    for command in ("status", "report"):
        done = subprocess.run([sys.executable, "-c", code, command, "old"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert command == "report" or done.stdout.count("%)") == len(list(Path("old").glob("*/experiment.json")))


def test_a_short_run_that_diverged_says_so_and_has_no_best():
    jobs.cli("train line.py:Line lr=50 steps=40 eval_every=40 --out run")
    assert re.fullmatch(r"finished\|40/40 \(100%\)\|its last \d+ updates were skipped", "|".join(shown("run")))
