"""Promise 1: real processes, killed at random instants, end bit-identical to an unbroken run."""

import os
import random
import time
from pathlib import Path

import jobs
import psutil
import pytest
import ranks


def start(job, **settings):
    process = jobs.processes.Process(target=job, kwargs=settings | {"out": Path(settings["out"]).resolve()})
    process.start()
    return process


def catch_in_a_save(process, partial):
    """Freeze the process, and let it go again unless it is still writing."""
    watched = psutil.Process(process.pid)
    while process.is_alive():
        ranks.wait_until(partial.exists, [process])
        watched.suspend()
        ranks.wait_until(lambda: watched.status() == psutil.STATUS_STOPPED, [process])
        if partial.exists():
            return
        watched.resume()


def kill_repeatedly(job, kills, restarts, **settings):
    """Kill by turns at a random instant of training and while a checkpoint is being written."""
    generator, run = random.Random(0), Path(settings["out"])
    for kill in range(kills):
        process = start(job, **settings, **restarts[kill % len(restarts)])
        saved = {path.name for path in run.glob("checkpoints/step-*")}
        ranks.wait_until(lambda saved=saved: {path.name for path in run.glob("checkpoints/step-*")} - saved, [process])
        time.sleep(generator.uniform(0, 0.02))
        if kill % 2:
            catch_in_a_save(process, run / "checkpoints" / ".partial")
        process.kill()
        process.join()
        assert process.exitcode == -9, "the job ended before it could be killed"
    process = start(job, **settings)
    process.join()
    assert process.exitcode == 0
    assert jobs.log(run).count("Continuing from step") == kills


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
@pytest.mark.parametrize(
    ("job", "kills", "settings"),
    [
        (jobs.classifier, 8, {"compile": False}),
        (jobs.classifier, 6, {"compile": False, "micro_batch": 4, "precision": "fp16"}),
        pytest.param(jobs.classifier, 4, {"compile": True}, marks=jobs.needs_compiler),
        (jobs.gan, 6, {"compile": False}),
        (jobs.two_streams, 6, {"compile": False, "micro_batch": 3}),
    ],
    ids=["eager", "split fp16", "compiled", "gan", "two streams"],
)
def test_killed_and_restarted_equals_unbroken(job, kills, settings):
    settings = settings | {"steps": 600}
    unbroken = start(job, out="unbroken", **settings)
    unbroken.join()
    kill_repeatedly(job, kills, [{"workers": 0}, {"workers": 2}, {"workers": 2}], out="killed", **settings)
    jobs.assert_identical("killed", "unbroken")
    assert ("compiled whole" in jobs.log("killed")) == settings["compile"]
