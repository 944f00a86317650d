import json
import math
import re
import subprocess
import sys
from pathlib import Path

import jobs
import psutil
import pytest
from machines import logged_step, wait_for

from onward.sweep import local
from onward.sweep.space import Space


@pytest.fixture
def here(monkeypatch):
    monkeypatch.setattr(local, "_start", jobs.TrialHere)


def ranking(printed):
    return [re.split(" {2,}", line) for line in printed[printed.index("Rank") :].splitlines()]


def test_a_killed_sweep_stops_its_runs_and_the_same_command_ends_with_the_ranking():
    line = "sweep line.py:Line steps=100 token=hunter2 --grid lr=0.001,0.01 --parallel 2 --out sweep"
    Path("slow").touch()
    process = subprocess.Popen([sys.executable, "-m", "onward", *line.split()])
    wait_for(lambda: logged_step("sweep/001-lr-0.001") and logged_step("sweep/002-lr-0.01"))
    runs = psutil.Process(process.pid).children()
    assert len(runs) == 2 and not any("hunter2" in " ".join(run.cmdline()) for run in runs)
    process.kill()
    process.wait()
    wait_for(lambda: jobs.cli("status sweep").count("SIGTERM") == 2)
    Path("slow").unlink()
    rows = ranking(jobs.cli(line))
    assert [row[2] for row in rows] == ["lr", "0.01", "0.001"] and rows[0][1] == "val/loss (min)"
    jobs.cli("train line.py:Line steps=100 lr=0.01 --out alone")
    jobs.assert_identical("sweep/002-lr-0.01", "alone")
    assert not [path for path in Path().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_seeds_a_failure_a_wider_grid_and_another_score(here):
    line = "sweep line.py:Line --grid slope=1,1e30 --seeds 2 --out sweep"
    rows = ranking(jobs.cli(line))
    scores = [jobs.last_checkpoint(run).meta["best"]["score"] for run in sorted(Path("sweep").glob("001-*"))]
    assert scores[0] != scores[1] and rows[1][1].startswith(f"{sum(scores) / 2:.4g} ± ")
    assert (rows[2][0], rows[2][-1]) == ("-", "2 of 2 failed")

    printed = jobs.cli(line.replace("1,1e30", "9,1") + " --score loss --best max")
    assert [row[2] for row in ranking(printed)[1:3]] == ["9", "1"]
    assert jobs.log("sweep/001-slope-1").count("Training") == 1
    assert Path("sweep/ranking.txt").read_text() == printed and printed in jobs.cli("status sweep")
    jobs.refused(line + " --score lost --best max", "no score 'lost'.*val/loss")


def test_finished_runs_are_not_passed_off_for_changed_code_or_settings(here):
    line = "sweep line.py:Line --grid lr=0.01,0.02 --out sweep"
    jobs.cli(line)
    jobs.refused(f"{line} slope=2", "another experiment")
    jobs.refused("sweep line.py:Line slope=2 --grid lr=0.5 --out sweep --submit", "slope changed")
    jobs.refused("sweep line.py:Line steps=30 --grid lr=0.5 --out sweep", "steps changed")
    jobs.cli(f"{line} steps=30")
    assert logged_step("sweep/002-lr-0.02") == 30
    Path("line.py").write_text(Path("line.py").read_text().replace(".square()", ".abs()"))
    jobs.refused("sweep line.py:Line steps=30 --grid lr=0.5 --out sweep", "(?s)another experiment.*loss")


def test_a_search_that_was_cut_short_chooses_what_an_unbroken_one_does(here):
    line = "sweep line.py:Line steps=6 --search lr=log:1e-4..0.3 --search width=1..3 --search note=a,b"
    jobs.cli(f"{line} --trials 12 --out unbroken")
    jobs.commands([f"{line} --trials 11 --out sweep", f"{line} --trials 12 --out sweep"])
    points = [json.loads(Path(out, "sweep.json").read_text())["points"] for out in ("sweep", "unbroken")]
    assert points[0] == points[1] and len({point["lr"] for point in points[0].values()}) == 12
    jobs.refused(f"{line} --search slope=1..2 --out sweep", "searched otherwise")


def test_a_search_learns_and_keeps_away_from_failures():
    space, tried = Space.parse([], ["lr=log:1e-6..1"], 40), []
    for number in range(40):
        place = math.log10(float((point := space.suggest(number, tried))["lr"]))
        tried.append((point, math.inf if place > -1 else abs(place + 3)))
    assert sorted(loss for _, loss in tried[20:])[10] < 0.7  # a blind search has 1.5


def test_lists_and_spaces_in_a_grid():
    assert Space.parse(["a = [1, 2], [3]", "b=x, y,x,"], [], 1).axes == {"a": ["[1, 2]", "[3]"], "b": ["x", "y"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--grid slop=1,2", "Did you mean slope"),
        ("--grid width=1,wide", "width: should be a valid integer"),
        ("--grid lr", "with its values"),
        ("--grid lr=1..3", "A range goes with --search"),
        ("--grid lr=[1,2]", "without brackets"),
        ("--search lr=log:0..1", "above 0"),
        ("--search width=0.5..2.5", "width: should be a valid integer"),
        ("--grid lr=1 --search slope=1..2", "a grid or a search"),
        ("--grid seed=1,2 --seeds 2", "not both"),
        ("--seeds 100000", "at most 10,000"),
        ("--grid token=a,b", "token is a secret"),
        ("--gpus 1", "Add --submit"),
        ("--score loss", "together"),
    ],
)
def test_mistakes_are_refused_before_anything_is_made(options, message):
    jobs.refused(f"sweep line.py:Line {options} --out sweep", message)
    assert not Path("sweep").exists()
