"""The recipe on sets of images, with the UNet, the DiT and a VAE, through the commands."""

import json
import shutil
from pathlib import Path

import jobs
import numpy as np
import pictures
import pytest
import ranks
import torch
from pictures import DIT, UNET
from safetensors.torch import load_file

from onward.config import Config
from onward.recipes.imm import latents


@pytest.fixture(autouse=True)
def discs():
    pictures.write()


def test_both_networks_resume_exactly_and_keep_their_gradient_in_pieces_and_processes():  # pitfalls 31, 33
    pictures.save_vae()
    lines = {"unet": f"train {UNET} lr=1e-4 {pictures.FEATURES}", "dit": f"train {DIT} data.mirror=true"}
    ranks.run(
        2, jobs.commands, lines=[f"{line} batch_size=16 micro_batch=4 --out two-{n}" for n, line in lines.items()]
    )
    for name, line in lines.items():
        jobs.cli(f"{line} batch_size=16 --out unbroken-{name}")
        jobs.crashing(jobs.cli, at=5, line=f"{line} batch_size=16 --out {name}")
        jobs.cli(f"{line} batch_size=16 --out {name}")
        jobs.assert_identical(name, f"unbroken-{name}")
        torch.testing.assert_close(*(jobs.rows(run) for run in (name, f"two-{name}")), rtol=1e-3, atol=1e-5)
        ours, theirs = (jobs.final_state(run)["optimizers"][""] for run in (name, f"two-{name}"))
        first, second = (
            torch.cat([slot.get("exp_avg", slot.get("momentum")).flatten() for slot in each.values()])
            for each in (ours, theirs)
        )
        assert (first - second).norm() < 1e-3 * first.norm()
        grids = [pictures.read(f"{run}/pictures", "*.png") for run in (name, f"two-{name}")]
        assert all(np.abs(grid - grids[1][file]).max() <= 1 for file, grid in grids[0].items())


@pytest.mark.parametrize("line", [f"{UNET} optimizer.kind=radam", DIT], ids=["unet", "dit"])
def test_the_step_is_captured_whole_and_keeps_its_masks(line, monkeypatch):  # pitfall 32
    monkeypatch.setattr("onward.engine.lowering.lower", lambda graph, *_: graph)
    pictures.save_vae()
    line += f" {pictures.random_weights(line)}"
    jobs.commands(f"train {line} steps=2 compile={value} --out {value}" for value in ("true", "false"))
    assert "compiled whole" in jobs.log("true")
    torch.testing.assert_close(jobs.rows("true"), jobs.rows("false"), rtol=1e-3, atol=1e-5)


def test_sampling_takes_seeds_and_class_names_and_needs_no_data():
    jobs.cli(f"train {UNET} --out run")
    assert "2 classes (blue, red)" in jobs.log()
    Path("discs/red").rename("discs/green")
    jobs.refused("eval run", "has the class green, which the model lacks.*eval.path")
    shutil.rmtree("discs")
    jobs.cli("sample run --out all sample.count=12")
    jobs.cli("sample run --out some sample.seeds=3,10-11 sample.classes=Red,0")
    every, some = pictures.read("all"), pictures.read("some")
    assert list(some) == [f"seed{seed:06d}-class{label}.png" for seed in (3, 10, 11) for label in (0, 1)]
    assert all(np.abs(some[name] - every[name]).max() <= 1 for name in some.keys() & every.keys())
    jobs.refused("sample run --out other sample.classes=blu", "Did you mean blue")
    jobs.refused("sample run --out other sample.seeds=5-2", "rising range")


def test_a_set_is_encoded_once_in_parts_and_given_latents_train_the_same(monkeypatch):
    pictures.save_vae()
    monkeypatch.setattr(latents, "IMAGES_IN_A_PART", 10)
    jobs.cli(f"train {DIT} --out run")
    recipe, _ = Config().read("run/config.yaml").recipe()
    monkeypatch.setattr(latents.Vae, "encode", None)
    stored = latents.Latents(recipe.images, recipe.vae, torch.device("cpu"))
    moved = recipe.data.model_copy(update={"path": shutil.make_archive("copy", "zip", "discs")}).open()
    assert latents.Latents(moved, recipe.vae, torch.device("cpu")).files == stored.files
    expected = recipe.vae.network.encode(recipe.images.decoded / 127.5 - 1).latent_dist
    torch.testing.assert_close(torch.stack([x for x, _ in stored]), torch.cat([expected.mean, expected.std], 1))
    x = latents.drawn(stored[0][0][None], 0, *latents.scales(recipe.data, "cpu"))
    decoded = recipe.vae.network.decode(expected.mean[:1]).sample.clamp(-1, 1)
    torch.testing.assert_close(recipe.vae.decode(x) / 127.5 - 1, decoded, rtol=0, atol=0.005)

    for name, (x, _) in zip(recipe.images.source.names, stored, strict=True):
        Path("given", name).parent.mkdir(parents=True, exist_ok=True)
        np.save(Path("given", name).with_suffix(".npy"), x.numpy())
    monkeypatch.setattr(latents, "MOST_JOINED_BYTES", 0)
    jobs.cli(f"train {DIT} data.path=given --out other")
    jobs.assert_identical("run", "other")
    jobs.refused(f"train {DIT} data.path=given data.side=16", r"000.npy should be .* \[8, 8, 8\]")
    jobs.refused(f"train {DIT} data.path=given {pictures.FEATURES}", "Set eval.path")
    jobs.refused(f"train {pictures.IMM} data.path=given", "set data.vae")
    jobs.refused(f"train {DIT} data.vae=./discs", "data.vae: cannot load ./discs")


def test_fine_tuning_on_other_classes_is_explicit_and_reported():  # pitfall 29
    jobs.cli(f"train {UNET} --out run")
    jobs.cli("export run own.safetensors")
    own = load_file("own.safetensors")
    torch.save({"ema": {f"model.{key}": value for key, value in own.items()}}, "released.pt")
    line = f"train {UNET} data.classes=5 steps=1 lr=1e-9 --weights released.pt --out tuned"
    jobs.refused(line, r"(?s)partial_weights=true.*map_label.weight has shape \(8, 2\), but \(8, 5\)")
    jobs.cli(f"{line} partial_weights=true")
    assert "map_label.weight has shape (8, 2)" in jobs.log("tuned")
    for name in ("model", "ema"):
        tuned = jobs.final_state("tuned")["weights"][name]
        assert [
            key for key in own if not torch.allclose(tuned[key].flatten()[:4], own[key].flatten()[:4], atol=1e-6)
        ] == ["map_label.weight"]


def test_the_published_presets_take_steps(monkeypatch):
    """At a fraction of their width and depth: benchmarks/imm.py steps them whole."""
    pictures.save_vae()
    small = "data.path=discs device=cpu steps=2 batch_size=4 network.depth=1 eval.features=null sample.steps=2"
    jobs.cli(f"train imm/cifar10 {small} network.width=8 --out cifar")
    jobs.cli(f"train imm/imagenet256 {small} network.size=S data.vae=vae data.side=8 data.classes=2 --out imagenet")
    monkeypatch.setattr(latents, "Latents", None)  # scoring encodes nothing
    for run in ("cifar", "imagenet"):
        assert 0 < jobs.rows(run)[-1]["loss"] < 10
        assert json.loads(jobs.cli(f"eval {run} sample.steps=1"))["step"] == 2
