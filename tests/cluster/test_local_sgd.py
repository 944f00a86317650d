"""`sync_every`."""

import json
from pathlib import Path

import jobs
import pytest
import ranks
import torch
from torch import nn

from onward import Mean

REFERENCE = json.loads(Path(__file__).with_name("block_momentum.json").read_text())


def scripted(**settings):
    """Each process moves by its given change in two steps of SGD."""
    model = nn.ParameterDict({"x": torch.tensor(REFERENCE["inputs"]["initial"], dtype=torch.float64)})
    changes = torch.tensor(REFERENCE["inputs"]["local_changes"], dtype=torch.float64).repeat_interleave(2, 0) / 2
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    options = {"batch_size": 2, "shuffle": False, "steps": 8, "sync_every": 2, "save_every": 2, "keep": 4}
    jobs.fit(model, lambda m, change: Mean(-(change @ m["x"])), changes.flatten(0, 1), optimizer, **options | settings)


@pytest.mark.parametrize(("name", "settings"), [("block_momentum", {}), ("plain_average", {"block_momentum": 0})])
def test_the_published_rule(name, settings):
    ranks.run(2, scripted, **settings)
    shared = [c.read("weights")["model"]["x"].tolist() for c in jobs.checkpoints_in(Path("run")).values()]
    assert shared[::-1] == [pytest.approx(values, abs=1e-9) for values in REFERENCE["expected"][name]]


def job(**settings):
    model, result = jobs.classifier(sync_every=6, **settings)
    torch.save([model.state_dict(), result.ema.state_dict()], f"{ranks.rank()}.pt")


def test_it_resumes_exactly_between_meetings_and_ends_with_one_model():
    ranks.run(2, job, out="unbroken")
    ranks.crash(2, job, at=17)
    ranks.run(2, job)
    jobs.assert_identical("run", "unbroken")
    torch.testing.assert_close(torch.load("0.pt"), torch.load("1.pt"), rtol=0, atol=0)
    midway = jobs.checkpoints_in(Path("run"))[35]
    assert not torch.equal(*(midway.read("weights", rank)["model"]["0.weight"] for rank in (0, 1)))
    assert jobs.rows("run")[-1]["val/loss"] < 0.8 * jobs.rows("run")[0]["loss"]


def test_it_continues_on_another_number_of_processes():
    ranks.crash(2, job, at=17)
    ranks.crash(3, job, at=30)
    job()
    assert [row["step"] for row in jobs.rows("run") if "loss" in row] == list(range(4, 41, 4))


def test_each_process_needs_samples():
    assert "Raise batch_size" in ranks.fail(3, job, batch_size=2)[0]


def constant(model, batch):
    return 1.0


def test_an_early_stop_between_meetings_leaves_one_model():
    ranks.run(2, job, metrics=constant, best="min", patience=1, eval_every=2)
    assert "Stopped early at step 4" in jobs.log()
    torch.testing.assert_close(torch.load("0.pt"), torch.load("1.pt"), rtol=0, atol=0)
