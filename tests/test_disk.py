"""Damaged checkpoints, full disks, and directories that are not ours to take."""

import errno
import json
import os
import random
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import jobs
import pytest
import ranks
import torch

from onward import Mean, OnwardError
from onward.run import saver
from onward.run.saver import Saver


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[random.Random(0).randrange(len(data))] ^= 4
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "flipped": flip_a_bit,
    "gone": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["weights.safetensors", "training.safetensors", "meta.json", "SHA256SUMS"])
def test_a_damaged_checkpoint_is_passed_over(name, damage):  # pitfall 4
    jobs.classifier(out="unbroken", steps=25)
    jobs.crashing(jobs.classifier, at=23, steps=25)
    DAMAGE[damage](Path("run/checkpoints/step-00000021", name))
    jobs.classifier(steps=25)
    jobs.assert_identical("run", "unbroken")
    assert "step-00000021 is damaged" in jobs.log() and "Continuing from step 15" in jobs.log()


def test_damage_to_one_processs_shard_is_seen_by_all():
    ranks.crash(2, jobs.classifier, at=23, shard=True)
    flip_a_bit(Path("run/checkpoints/step-00000021/training-1.safetensors"))
    ranks.run(2, jobs.classifier, shard=True)
    assert "Continuing from step 15" in jobs.log()


def test_if_none_is_sound_the_run_stops_and_nothing_is_touched():
    jobs.crashing(jobs.classifier, at=16)
    for path in Path("run").glob("checkpoints/*/weights.safetensors"):
        flip_a_bit(path)
    before = sorted(Path("run").rglob("*")), jobs.rows("run")
    with pytest.raises(OnwardError, match="No checkpoint in run/checkpoints is sound"):
        jobs.classifier()
    assert before == (sorted(Path("run").rglob("*")), jobs.rows("run"))


@pytest.fixture
def small_disk():
    Path("disk").mkdir()
    if (
        not shutil.which("mount")
        or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", "disk"]).returncode
    ):
        pytest.skip("needs the right to mount a small file system")
    yield Path("disk").resolve()
    subprocess.run(["umount", "--lazy", "disk"], check=True)


def fill(path):
    with pytest.raises(OSError, match="No space"), path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@pytest.mark.parametrize("freed", [False, True])
def test_a_full_disk_harms_no_checkpoint_and_loses_no_row(small_disk, freed, monkeypatch):  # pitfall 4
    save = Saver.save

    def save_to_a_filling_disk(self, step, *arguments):
        self.wait()
        if step == 14:
            fill(small_disk / "ballast")
        if step == 35 and freed:
            (small_disk / "ballast").unlink()
        save(self, step, *arguments)

    jobs.classifier(out="unbroken", log_every=1)
    with monkeypatch.context() as patch:
        patch.setattr(Saver, "save", save_to_a_filling_disk)
        if freed:
            jobs.classifier(out="disk/run", log_every=1)
        else:
            with pytest.raises(OnwardError, match="could not be saved"):
                jobs.classifier(out="disk/run", log_every=1)
            assert os.listdir("disk/run/checkpoints") == ["step-00000007"]  # noqa: PTH208
            (small_disk / "ballast").unlink()
    jobs.classifier(out="disk/run", log_every=1)
    jobs.assert_identical("disk/run", "unbroken")
    assert "Could not save step 14" in jobs.log("disk/run")


def test_saves_are_also_made_by_the_clock():
    jobs.fit(save_minutes=1e-9, keep=20)
    assert list(jobs.checkpoints_in(Path("run"))) == list(range(10, 0, -1))


def test_a_live_run_is_not_joined_and_a_dead_one_is_no_obstacle():
    settings = {"steps": 10**7, "compile": False, "data": jobs.Augmented()}
    (live,) = ranks.start(1, jobs.fit, workers=1, **settings)
    ranks.wait_until(Path("run/metrics.jsonl").exists, [live])
    with pytest.raises(OnwardError, match="Another process is training in run"):
        jobs.fit(**settings)
    live.kill()
    live.join()
    jobs.crashing(jobs.fit, at=(max(jobs.checkpoints_in(Path("run")), default=0) + 2), **settings)
    assert jobs.log().count("Training") == 2


def test_other_peoples_files_are_never_touched():
    for folder, name in (("theirs", "metrics.jsonl"), ("shared", "notes.txt")):
        Path(folder).mkdir()
        Path(folder, name).write_text("mine")
    with pytest.raises(OnwardError, match="not a run directory, but holds metrics.jsonl"):
        jobs.fit(out="theirs")
    jobs.fit(out="shared", steps=2)
    Path("shared/checkpoints/notes").mkdir()
    jobs.fit(out="shared", save_every=1, keep=1)
    assert Path("theirs/metrics.jsonl").read_text() == Path("shared/notes.txt").read_text() == "mine"
    assert sorted(path.name for path in Path("shared/checkpoints").iterdir()) == ["notes", "step-00000010"]


def test_another_experiment_does_not_erase_the_metrics_of_a_run_without_checkpoints():
    jobs.fit()
    rows = Path("run/metrics.jsonl").read_text()
    shutil.rmtree("run/checkpoints")
    jobs.fit(seed=1)
    assert [path.read_text() for path in Path("run").glob("metrics-before-*")] == [rows]


def test_a_long_streak_of_nans_names_the_term_and_the_samples():  # pitfall 17
    def loss(model, batch, step):
        y = model(batch[0])
        return {"good": Mean(y.square()), "bad": Mean(y * torch.where(step.index > 4, torch.nan, 0))}

    with pytest.raises(
        OnwardError, match="in step 55: bad not finite for samples 32, 33, 34, .*39 of the stream 'data'"
    ):
        jobs.fit(loss=loss, steps=100, shuffle=False)
    with pytest.raises(OnwardError, match="10 skipped updates"):
        jobs.fit(loss=lambda model, batch: model(batch[0]).sum() * torch.nan, out="short")


def test_if_the_best_step_cannot_be_saved_the_best_before_it_stays(monkeypatch):
    seal = saver.seal

    def failing(directory, meta, sums):
        if json.loads(meta)["step"] == 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        seal(directory, meta, sums)

    monkeypatch.setattr(saver, "seal", failing)
    options = {"validation": jobs.points(4), "best": "min", "eval_every": 2, "save_every": 2, "keep": 1}
    result = jobs.fit(metrics=lambda model, batch, step: (step.index - 3.0).abs(), **options)[1]
    assert result.best_step == 4 and list(jobs.checkpoints_in(Path("run"))) == [10, 2]
    assert "step 2 " in jobs.cli("export run best.safetensors --at best")


def test_without_memory_for_a_copy_the_state_is_saved_as_it_lies(monkeypatch):
    jobs.convolutional(out="roomy")
    monkeypatch.setattr(saver.psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
    monkeypatch.setattr(saver, "_spare_like", None)
    jobs.crashing(jobs.convolutional, at=8)
    jobs.convolutional()
    assert "training waits while it is saved" in jobs.log()
    jobs.assert_identical("run", "roomy")
