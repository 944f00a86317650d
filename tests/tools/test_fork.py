import shutil
from pathlib import Path

import jobs
import pytest
import torch

from onward import OnwardError


def test_a_fork_without_a_change_ends_as_its_parent_did():
    jobs.classifier(keep=9, out="parent")
    jobs.crashing(jobs.classifier, at=24, fork="parent/checkpoints/step-00000021")
    shutil.rmtree("parent/checkpoints/step-00000021")  # which a restart no longer needs
    jobs.classifier(fork="parent/checkpoints/step-00000021")
    jobs.assert_identical("run", "parent")


def test_the_command_takes_any_setting_and_can_be_repeated():
    jobs.cli("train line.py:Line keep=9 token=hunter2 --out parent")
    before = jobs.rows("parent")
    line = "fork parent slope=-1 momentum=0.1 batch_size=4 steps=60 --at 10 --out child"
    jobs.crashing(lambda: jobs.cli(line), at=18)
    assert jobs.rows("parent") == before
    shutil.rmtree("parent")
    jobs.cli(line)
    assert jobs.rows("child")[:5] == before[:5] and [row["step"] for row in jobs.rows("child")] == [*range(2, 61, 2)]
    checkpoint = jobs.last_checkpoint("child")
    assert checkpoint.read("weights")["model"]["weight"].item() == pytest.approx(-1, abs=0.05)
    assert checkpoint.read("training")["drivers"][""]["groups"][0]["momentum"] == 0.1  # pitfall 5
    assert checkpoint.meta["config"]["token"] is None
    assert "slope: 3.0 → -1.0" in jobs.log("child") and Path("child/pictures/val-line-00000010.png").exists()
    jobs.refused(line.replace("-1", "-2"), "another experiment")


def test_another_optimizer_starts_afresh_and_an_added_average_starts_at_the_weights():
    parent, _ = jobs.fit(out="parent")
    model = jobs.network(seed=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    _, result = jobs.fit(model, optimizer=optimizer, scheduler=scheduler, ema=0.999, steps=12, fork="parent")
    torch.testing.assert_close(result.ema.state_dict(), parent.state_dict())
    assert result.metrics["lr"] == 1e-9 / 4


def test_what_cannot_be_forked_is_refused():
    jobs.commands(["train line.py:Line --out parent", "train line.py:Line --out other"])
    jobs.refused("fork parent --out child", "no step to take")
    assert " failed " in jobs.cli("status child")
    jobs.refused("fork parent steps=30 width=2 --out child", r"(?s)weight.*Build the model")
    jobs.cli("fork parent steps=30 --out child")
    jobs.refused("fork parent steps=30 --at 15 --out child", "not this fork")
    jobs.refused("fork parent steps=30 --out other", "not this fork")
    jobs.cli("train line.py:Line slope=1 --out elsewhere/parent")
    jobs.refused("fork elsewhere/parent steps=30 --out child", "not this fork")
    jobs.refused("fork typo steps=30 --out child", "not this fork")
    jobs.refused("fork parent --at 3 --out new", "no checkpoint 3")
    jobs.fit(out="script")
    jobs.refused("fork script --out new", "fork='script'")
    with pytest.raises(OnwardError, match="fork needs out="):
        jobs.fit(fork="script", out=None)
