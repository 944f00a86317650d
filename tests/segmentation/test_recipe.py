"""The recipe through the commands."""

import json
import resource
import shutil
from pathlib import Path

import jobs
import numpy as np
import psutil
import pytest
import ranks
import scenes
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from scenes import TINY

from onward import winograd
from onward.recipes.segmentation.scores import confusion, summary

WHOLE = "images.crop=none images.label_rate=8"
EXACT = "batch_norm.frozen=true head.dropout=0 optimizer.kind=sgd steps=4 eval.sizes=[] eval.overlays=0"
EXACT += " data.ignore=255"


@pytest.fixture(autouse=True)
def data(scratch):
    scenes.write(content=scenes.files() | {"classes.csv": b"id,name\n0,sky\n1,=box\n2,bar\n"})


def weights(run):
    return jobs.final_state(run)["weights"]["model"]


def test_it_learns_and_a_run_alone_predicts_the_masks_that_were_scored():
    jobs.cli(f"train {TINY} steps=80 eval_every=40 save_every=80 head.width=16 encoder.lr=5e-3 head.lr=0.02 --out run")
    scores = json.loads(jobs.cli("eval run"))
    assert scores["val/miou"] == jobs.rows("run")[-1]["val/miou"] > 0.7
    assert Image.open("run/pictures/overlays-sheet-00000080.png").width > 900

    Path("data/images/val").rename("photos")
    shutil.rmtree("data")
    Path("photos/broken.jpg").write_bytes(b"no image")
    jobs.refused("predict run photos --out photos/out", "(?s)photos/broken.jpg is cut short.*1 of 4 files")
    masks = [Image.open(f"photos/out/{n}.mask.png") for n in (50, 51, 52)]
    pairs = [(scenes.scene(50 + n)[1], np.array(mask)) for n, mask in enumerate(masks)]
    found = summary(sum(confusion(*map(torch.tensor, pair), 3) for pair in pairs), ["sky", "=box", "bar"])
    assert {f"val_multi_scale/{name}": value for name, value in found.items()}.items() <= scores.items()
    assert masks[0].mode == "P" and Image.open("photos/out/50.overlay.jpg").height > masks[0].height
    assert "1,'=box," in Path("photos/out/legend.csv").read_text()

    Image.open("photos/50.png").save("50.jpg")
    assert "2 predictions" in jobs.cli("predict run 50.jpg photos/50.png eval.sizes=[] --out both")
    assert Path("both/50.jpg.mask.png").exists()


def predict_with_little_memory():
    jobs.cli("predict run data/images/val --out out")
    limit = psutil.Process().memory_info().vms + 700 * 2**20  # its probabilities alone would be 2.3 GB
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    jobs.cli("predict run photo.jpg eval.sizes=[] --out out")


def test_a_photo_of_24_megapixels_needs_little_memory():
    Path("data/classes.csv").unlink()
    jobs.cli(f"train {TINY} steps=1 data.classes=24 --out run")
    Image.fromarray(scenes.scene(0)[0]).resize((6000, 4000), Image.Resampling.NEAREST).save("photo.jpg")
    ranks.run(1, predict_with_little_memory)
    assert Image.open("out/photo.mask.png").size == (6000, 4000)


@pytest.mark.parametrize("settings", ["images.rotate=10", f"head.kind=ppm optimizer.kind=sgd {WHOLE}"])
def test_it_resumes_exactly_also_from_a_zip(settings, monkeypatch):
    monkeypatch.setattr(winograd, "_pays", lambda *_: True)  # as at the presets' widths
    jobs.cli(f"train {TINY} {settings} --out unbroken")
    jobs.crashing(lambda: jobs.cli(f"train {TINY} {settings} --out run"), at=5)
    jobs.cli(f"train {TINY} {settings} data.path={shutil.make_archive('data', 'zip', 'data')} workers=2 --out run")
    jobs.assert_identical("run", "unbroken")
    scenes.write(content={"masks/train/00.png": scenes.encoded(scenes.scene(3)[1])})
    jobs.refused(f"train {TINY} {settings} --out run", "data.content: changed")
    jobs.refused("eval run data.path=data", "other images than the run was trained on")


def test_pieces_and_processes_give_the_whole_batchs_gradient_with_frozen_or_synchronised_norms():  # pitfall 39
    def unlabelled(classes):
        return np.where(np.arange(classes.shape[1]) < classes.sum() % 60, 255, classes).astype(np.uint8)

    scenes.write(content=scenes.files(paint=unlabelled))
    frozen = f"train {TINY} {EXACT} {WHOLE}"
    synchronised = f"train {TINY} {EXACT} head.kind=ppm batch_norm.frozen=encoder batch_size=2 sync_batch_norm=true"
    jobs.commands([f"{frozen} --out whole", f"{frozen} micro_batch=1 --out pieces", f"{synchronised} --out one"])
    lines = [f"{frozen} --out two", f"{frozen} shard=true recompute=true --out shards"]
    ranks.run(2, jobs.commands, lines=[*lines, f"{synchronised} --out synchronised"])
    for run, other in (("pieces", "whole"), ("two", "whole"), ("shards", "whole"), ("synchronised", "one")):
        torch.testing.assert_close(weights(run), weights(other), rtol=1e-3, atol=1e-4)
    assert all(not value.any() for key, value in weights("whole").items() if "running_mean" in key)
    assert weights("whole")["encoder.bn1.weight"].ne(1).any() and weights("one")["head.ppm.0.2.running_mean"].any()


def test_one_image_at_a_pooled_batch_norm_is_refused():  # pitfall 39
    jobs.refused(f"train {TINY} head.kind=ppm batch_size=1", "batch_norm.frozen=true")
    jobs.refused(
        f"train {TINY} head.kind=ppm batch_size=3 micro_batch=2", "one value for each channel.*sync_batch_norm"
    )


@pytest.mark.parametrize("kind", ["gcu", "ppm"])
def test_crops_are_captured_whole(kind, monkeypatch):
    monkeypatch.setattr("onward.engine.lowering.lower", lambda graph, *_: graph)
    jobs.cli(f"train {TINY} {EXACT} head.kind={kind} compile=true --out run")
    jobs.cli(f"train {TINY} {EXACT} head.kind={kind} --out eager")
    assert "compiled whole" in jobs.log()
    jobs.assert_close("run", "eager", tolerance=1e-4)


def test_each_part_starts_from_its_own_weights_and_has_its_own_rate():
    still = "optimizer.kind=sgd optimizer.weight_decay=0 batch_norm.frozen=true steps=2 log_every=1 eval.sizes=[]"
    line = f"train {TINY} {still} encoder.name=resnet18.a1_in1k encoder.drop_stages=1 encoder.lr=1e-30"
    jobs.cli(f"{line} encoder.pretrained=true head.lr=0.1 --out first")
    assert [row["lr/2"] for row in jobs.rows("first")] == pytest.approx([0.1, 0.1 * 0.5**0.9])
    pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    assert torch.equal(weights("first")["encoder.layer3.1.conv2.weight"], pretrained["layer3.1.conv2.weight"])
    assert weights("first")["head.gcu.units.1.anchors"].mean() > 0.01  # k-means on features after a ReLU

    jobs.cli("export first first.safetensors")
    torch.save(pretrained, "resnet18.pth")
    jobs.cli(f"{line} head.lr=1e-30 encoder.weights=resnet18.pth head.weights=first.safetensors --out second")
    torch.testing.assert_close(weights("second"), load_file("first.safetensors"), rtol=0, atol=1e-20)
    jobs.refused(f"{line} head.kind=ppm head.weights=first.safetensors", "(?s)Set head.kind.*ppm.0.1.weight is missing")


def test_a_run_for_other_classes_gives_all_but_its_last_layers():
    line = f"train {TINY} {EXACT} steps=1 encoder.lr=1e-30 head.lr=1e-30 optimizer.weight_decay=0"
    jobs.cli(f"{line} --out first")
    scenes.write(content={"classes.csv": b"id,name\n0,a\n1,b\n2,c\n"})
    jobs.cli(f"{line} seed=1 --weights first --out run")
    first, forked = weights("first"), weights("run")
    changed = [key for key in first if not torch.allclose(first[key], forked[key], atol=1e-20)]
    assert len(changed) == 4 and all(key in jobs.log().partition("but new")[2] for key in changed)


@pytest.mark.parametrize("preset", ["ade20k-gcu", "ade20k-ppm"])
def test_the_published_presets_take_steps_in_half_precision_too(preset):
    scenes.write("ade.zip", scenes.files(paint=lambda c: c * 75, counts=(4, 1), lists=True))
    small = "images.sizes=40 encoder.name=test_resnet encoder.pretrained=false head.width=8 batch_size=2 steps=2"
    crop = "images.crop=33" * (preset == "ade20k-gcu")
    jobs.cli(f"train segmentation/{preset} device=cpu data.path=ade.zip {small} {crop} precision=bf16 --out run")
    (row,) = jobs.rows("run")
    assert row["loss"] > 5 and "skipped" not in row and row["val/miou"] <= row["val/miou_present"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("data.path=none", "Give data.path"),
        ("encoder.name=resnet-18", "Did you mean resnet18"),
        ("encoder.name=test_vit", "cannot build test_vit with encoder.stride=8"),
        ("encoder.name=resnet18dilated encoder.pretrained=true", "CSAIL's files as encoder.weights"),
        ("encoder.weights=gone.pth", "gone.pth is not a file"),
        ("images.label_rate=3", "multiple of label_rate"),
        ("encoder.stride=12", "8, 16 or 32"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    jobs.refused(f"train {TINY} {settings}", message)
