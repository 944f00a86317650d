import json
from pathlib import Path

import jobs
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from onward import Mean, OnwardError, Picture, Sum
from onward.run.checkpoint import checkpoints_in

HELD_OUT = jobs.points(21, seed=3)
X, Y = HELD_OUT.tensors


@pytest.mark.parametrize("data", [HELD_OUT, list(HELD_OUT), DataLoader(HELD_OUT, 6)], ids=["tensors", "list", "loader"])
def test_each_sample_counts_once(data):
    def metrics(model, batch):
        x, y = batch
        guess = model(x).argmax(1)
        return {
            "scalar": F.cross_entropy(model(x), y),
            "recall": Mean(guess == y, mask=y == 2),
            "confusion": Sum((3 * y + guess).bincount(minlength=9)),
            "labels": y,
        }

    def reduce(gathered):
        return gathered | {"labels": torch.equal(gathered["labels"], Y)}

    model, result = jobs.fit(validation=data, metrics=metrics, reduce=reduce)
    guess = model(X).argmax(1)
    assert result.metrics["val/scalar"] == pytest.approx(F.cross_entropy(model(X), Y).item())
    assert result.metrics["val/recall"] == pytest.approx((guess[Y == 2] == 2).float().mean().item())
    assert result.metrics["val/confusion"] == (3 * Y + guess).bincount(minlength=9).tolist()
    assert result.metrics["val/labels"] == 1


def test_evaluation_uses_the_average_without_dropout_and_leaves_training_alone():  # pitfall 18
    def job(**settings):
        model = jobs.network(dropout=0.5, norm=True)
        model[1].eval()
        return jobs.fit(model, data=jobs.Augmented(), ema=0.9, steps=12, **settings)

    job(out="quiet")
    model, result = job(validation=HELD_OUT, eval_every=2)
    torch.testing.assert_close(jobs.final_state("run"), jobs.final_state("quiet"), rtol=0, atol=0)
    assert [layer.training for layer in model] == [True, False, True, True, True]
    assert result.metrics["val/loss"] == pytest.approx(F.cross_entropy(result.ema.eval()(X), Y).item())
    assert result.metrics["val/loss"] != pytest.approx(F.cross_entropy(model.eval()(X), Y).item())


def scripted(model, batch, step):
    return {"score": torch.tensor([1.0, 5, 3, 5, 4, 2, 9, 1, 1, 1, 1, 1, 1])[step.index // 2], "other": 0.0}


def stopping(**settings):
    options = {"metrics": scripted, "best": "max", "monitor": "score", "patience": 3, "steps": 24} | settings
    return jobs.fit(validation=HELD_OUT, eval_every=2, save_every=2, keep=1, **options)[1]


def test_early_stopping_and_the_best_checkpoint_survive_a_crash():  # pitfall 6
    jobs.crashing(stopping, at=8)
    result = stopping()
    assert (result.step, result.best_step, result.best_score) == (10, 4, 5)
    assert list(checkpoints_in(Path("run"))) == [10, 4]
    assert stopping().step == stopping(steps=26).step == 10
    assert stopping(patience=5).best_step == 14


def test_runs_counted_in_epochs_evaluate_and_schedule_by_epoch():
    model = jobs.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    jobs.fit(
        model, optimizer=optimizer, scheduler=halving, schedule_unit="epoch", epochs=3, validation=HELD_OUT, log_every=1
    )
    assert [(row["step"], row["lr"]) for row in jobs.rows("run") if "val/loss" in row] == [
        (7, 1),
        (13, 0.5),
        (19, 0.25),
    ]


def test_pictures_are_written_and_scores_are_strict_json():
    def reduce(gathered):
        return {"../grid": Picture(torch.rand(5, 3, 4, 6), columns=3), "undefined": float("nan")}

    jobs.fit(validation=HELD_OUT, metrics=jobs.cross_entropy, reduce=reduce)
    (picture,) = Path("run/pictures").iterdir()
    assert PIL.Image.open(picture).size == (18, 8) and str(picture) in jobs.log()
    assert json.loads(Path("run/metrics.jsonl").read_text(), parse_constant=pytest.fail)["val/undefined"] is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"validation": HELD_OUT, "metrics": scripted, "best": "max"}, r"monitor to one of \['score', 'other'\]"),
        ({"validation": HELD_OUT, "metrics": lambda model, batch: {"y": batch[1]}}, "Wrap it in onward.Mean"),
        ({"validation": HELD_OUT, "metrics": scripted, "patience": 2}, "need best="),
        ({"validation": HELD_OUT, "best": "accuracy"}, "monitor="),
        ({"patience": 2}, "Give validation="),
    ],
)
def test_mistakes_are_explained(settings, message):
    with pytest.raises(OnwardError, match=message):
        jobs.fit(**settings)


@pytest.mark.parametrize(("first", "total"), [("ce", "loss"), ("loss", "total")])
def test_a_loss_with_several_terms_is_validated_by_its_weighted_total(first, total):
    def loss(model, batch):
        y = model(batch[0])
        return {first: jobs.cross_entropy(model, batch), "size": Mean(y.square(), weight=0.5), "hit": Mean(y > 0)}

    result = jobs.fit(loss=loss, validation=HELD_OUT, ema=0.5)[1]
    expected = result.metrics[f"val/{first}"] + 0.5 * result.metrics["val/size"]
    assert result.best_score == result.metrics[f"val/{total}"] == pytest.approx(expected)


def test_a_mistake_in_the_metrics_does_not_cost_the_training_before_it(monkeypatch):
    monkeypatch.setattr("onward.engine.loop._SECONDS_WORTH_SAVING", 0)
    with pytest.raises(ZeroDivisionError):
        jobs.fit(validation=HELD_OUT, metrics=lambda model, batch: 1 / 0, best="min")
    jobs.fit(validation=HELD_OUT, metrics=jobs.cross_entropy, best="min")
    assert "Continuing from step 9" in jobs.log()
