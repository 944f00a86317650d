"""Against the real clients: W&B offline, and MLflow on a store in SQLite."""

import json
import os
import struct
from pathlib import Path

import jobs
import psutil
from machines import logged_step, wait_for

LINE = "train line.py:Line steps=600 log_every=10 save_every=1000 eval_every=200 token=hunter2"


def wandb_records(path):
    """The file is a LevelDB log after a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, whole = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if -place % 2**15 < 7:
            place += -place % 2**15
        _, size, kind = struct.unpack_from("<IHB", data, place)
        whole, place = whole + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def in_environment(environment, line):

    os.environ.update(environment)
    jobs.cli(line)


def test_each_tracker_has_one_run_with_every_step_once_through_a_crash_and_a_kill():

    import mlflow

    line = f"{LINE} trackers=wandb,MLflow --out run"
    jobs.crashing(lambda: jobs.cli(line), at=225)  # the trackers are now ahead of the checkpoint
    Path("slow").touch()
    (process := jobs.processes.Process(target=in_environment, args=(dict(os.environ), line))).start()
    wait_for(lambda: jobs.log().count("W&B:") == jobs.log().count("MLflow:") == 2 and logged_step("run") > 220)
    for member in (family := [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]):
        member.kill()
    process.join()
    assert len(family) > 2
    Path("slow").unlink()
    jobs.cli(line)
    jobs.cli(f"{LINE} --out alone")
    jobs.assert_identical("run", "alone")
    losses = [(row["step"], row["loss"]) for row in jobs.rows("run")]

    client = mlflow.MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    (run,) = client.search_runs([client.get_experiment_by_name("onward").experiment_id])
    assert sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, "loss")) == losses
    assert run.info.status == "FINISHED" and run.data.params["slope"] == "3.0"
    assert len(client.list_artifacts(run.info.run_id, "pictures/val-line")) == 3

    records = [record for path in sorted(Path("run/wandb").glob("offline*/*.wandb")) for record in wandb_records(path)]
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    histories = [record.history for record in records if record.HasField("history")]
    rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in history.item} for history in histories]
    assert [(row["_step"], row["loss"]) for row in rows] == losses and sum("val-line" in row for row in rows) == 3
    assert not [path for path in Path().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_tracker_that_fails_costs_a_warning_and_no_secret(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://me:hunter2@127.0.0.1/x")
    jobs.cli(f"{LINE} trackers=mlflow --out run")
    assert "Finished" in jobs.log() and "Warning: mlflow failed" in jobs.log() and "hunter2" not in jobs.log()


def test_a_tracker_that_hangs_is_left_behind(monkeypatch):
    Path("stuck").mkdir()
    Path("stuck/wandb.py").write_text("import time; time.sleep(1000)")
    monkeypatch.setenv("PYTHONPATH", str(Path("stuck").absolute()))
    monkeypatch.setattr("onward.followers.team.SECONDS_FOR_TRACKERS", 1)
    assert jobs.fit(trackers="wandb")[1].step == 10
    assert "wandb has not taken all" in jobs.log()
    assert not [child for child in psutil.Process().children() if "onward.followers.follow" in child.cmdline()]
