"""The recipe through the commands, on the real digits."""

import json
from pathlib import Path

import jobs
import numpy as np
import PIL.Image
import pytest

from onward import OnwardError

TINY = "imm/digits device=cpu steps=12 batch_size=16 save_every=5 log_every=3 eval.count=20"
TINY += " network.width=32 network.depth=1"


def pictures(folder):
    return {path.name: np.array(PIL.Image.open(path), int) for path in Path(folder).glob("seed*.png")}


def test_it_learns_the_digits():
    jobs.cli("train imm/digits device=cpu steps=300 batch_size=128 lr_warmup=100 eval.count=300 --out run")
    scores = json.loads(jobs.cli("eval run"))
    assert scores["quality/accuracy"] > 0.8 and scores["quality/spread"] > 0.6
    assert scores["quality/accuracy"] == jobs.rows("run")[-1]["quality/accuracy"]
    assert "Picture: run/pictures/samples-grid-00000300.png" in jobs.log()


def test_it_resumes_exactly_and_its_gradient_survives_a_split_despite_dropout():  # pitfall 31
    jobs.cli(f"train {TINY} --out unbroken")
    jobs.crashing(lambda: jobs.cli(f"train {TINY} --out run"), at=8)
    jobs.cli(f"train {TINY} --out run")
    jobs.assert_identical("run", "unbroken")
    jobs.cli(f"train {TINY} micro_batch=4 --out split")
    jobs.assert_close("split", "unbroken", tolerance=1e-4)


@jobs.needs_compiler
def test_the_compiled_step_shares_dropout_masks_as_the_eager_one_does():  # pitfall 32
    jobs.cli(f"train {TINY} compile=true --out run")
    jobs.cli(f"train {TINY} compile=false --out eager")
    assert "compiled whole" in jobs.log()
    jobs.assert_close("run", "eager", tolerance=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_trains(precision):  # pitfall 32
    jobs.cli(f"train {TINY} precision={precision} method.min_gap=1e-4 --out run")
    assert all(0 < row["loss"] < 1 and "skipped" not in row for row in jobs.rows("run"))


def test_a_seed_gives_one_picture_in_any_batch_with_the_runs_own_network():  # pitfall 33
    jobs.cli(f"train {TINY} lr_warmup=0 --out run")
    for steps in (1, 2, 8):
        jobs.cli(f"sample run --out all{steps} sample.count=20 sample.steps={steps}")
        jobs.cli(f"sample run --out some{steps} sample.count=5 sample.seed=13 sample.steps={steps} micro_batch=2")
        every, some = pictures(f"all{steps}"), pictures(f"some{steps}")
        assert (len(every), len(some)) == (20, 5)
        assert all(np.abs(picture - every[name]).max() <= 1 for name, picture in some.items())
    assert not np.array_equal(every["seed000003-class3.png"], every["seed000013-class3.png"])
    with pytest.raises(OnwardError, match="use sample.steps"):
        jobs.cli("sample run --out other steps=4")


def test_a_users_own_images():
    images = np.random.default_rng(0).integers(256, size=(30, 20, 20, 3), dtype="uint8")
    np.savez("own.npz", images=images, labels=np.arange(30) % 3)
    jobs.cli(f"train {TINY} data.path=own.npz data.side=20 data.channels=3 data.classes=3 --out run")
    Path("own.npz").unlink()
    jobs.cli("sample run --out pictures sample.count=1")
    assert pictures("pictures")["seed000000-class0.png"].shape == (20, 20, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("batch_size=18", "multiple of 4"),
        ("micro_batch=6", "multiple of 4"),
        ("data.path=gone.npz", "cannot read gone.npz"),
        ("data.classes=5", "labels from 0 to 9"),
        ("sample.classes=[10]", "0 to 9"),
        ("method.parametrisation=euler_fm", "needs identity"),
        ("method.label_dropout=0", "null class"),
        ("optimizer.betas=[0.9,1]", "optimizer.betas"),
        ("eval.count=3", "eval.count"),
        ("data.classes=0", "pixels needs classes"),
        ("data.augment=0.1", "for a UNet"),
        ("network.heads=2", "heads is a setting of kind=dit"),
        ("network.size=B", "size needs kind=dit"),
    ],
)
def test_what_cannot_work_is_refused_up_front(settings, message):
    with pytest.raises(OnwardError, match=message):
        jobs.cli(f"train {TINY} {settings} --out run")
    assert not Path("run").exists()
