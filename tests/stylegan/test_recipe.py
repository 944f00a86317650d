"""StyleGAN and its encoder through the commands."""

import json
import shutil
from pathlib import Path

import jobs
import numpy as np
import pictures
import pytest
import ranks
import torch
from pictures import ENCODER, EVERYTHING, GROWING, STYLEGAN

from onward.config import Config
from onward.generative import data, pixels
from onward.recipes.stylegan import layouts, sampling
from onward.trained import Trained

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_bytes())
KINDS = {"ada": f"{STYLEGAN} {EVERYTHING}", "growing": f"{STYLEGAN} {GROWING}"}


@pytest.fixture(autouse=True)
def discs():
    pictures.write()


def trained(run):
    with Trained(jobs.last_checkpoint(run), ()).state() as state:
        return state


def test_it_learns_each_class_and_its_average_knows_the_mean_w_and_an_encoder_learns_to_invert_it():
    wider = "network.widest=16 network.conditioning=genforce"
    jobs.cli(f"train {STYLEGAN} {wider} data.classes=auto steps=250 lr=0.01 save_every=1000 --out run")
    ema, seeds = trained("run")["ema"], torch.arange(512)
    colours = sampling.draw(ema, seeds, seeds % 2).float().mean((2, 3))
    assert ((colours[:, 0] > colours[:, 2]) == seeds % 2).float().mean() > 0.9
    mean = ema.mapped(ema.latents(seeds), seeds % 2).mean(0)
    assert (ema.w_avg - mean).norm() < 0.5 * mean.norm()  # it has had one and a quarter time constants

    wider = "encoder.width=8 encoder.widest=8 encoder.pyramid=8 loss.adversarial=0"
    jobs.cli(f"train {ENCODER} generator=run {wider} steps=120 lr=0.01 eval_every=2 save_every=1000 --out encoder")
    errors = [row["val/mse"] for row in jobs.rows("encoder")]
    assert errors[-1] < 0.9 * errors[0]


@pytest.mark.parametrize(("kind", "crashes"), [("ada", [6]), ("growing", [8, 11, 17])])
def test_it_resumes_exactly_between_lazy_steps_and_in_mid_fade(kind, crashes):  # pitfall 27
    line = f"train {KINDS[kind]} eval_every=4"
    jobs.cli(f"{line} --out unbroken")
    for step in crashes:
        jobs.crashing(jobs.cli, at=step, line=f"{line} --out run")
    jobs.cli(f"{line} --out run")
    jobs.assert_identical("run", "unbroken")
    np.testing.assert_equal(*(pictures.read(f"{run}/pictures", "*.png") for run in ("run", "unbroken")))
    state = jobs.final_state("run")
    if kind == "ada":
        assert state["weights"]["path_mean"]["value"] > 0 and state["weights"]["strength"]["value"] != 0.5
    else:  # only the last stage's optimizers are still kept
        assert sum(map(bool, state["optimizers"].values())) == 2 < len(state["optimizers"])


def test_processes_and_pieces_keep_groups_whole_and_give_the_same_gradient():
    # From later weights, as version 1 begins by normalising a constant, which magnifies rounding ten thousand times.
    jobs.commands(f"train {line} steps=3 --out start-{kind}" for kind, line in KINDS.items())
    lines = {kind: f"train {line} batch_size=16 lr=1e-7 --weights start-{kind}" for kind, line in KINDS.items()}
    ranks.run(2, jobs.commands, lines=[f"{line} micro_batch=4 --out two-{kind}" for kind, line in lines.items()])
    for kind, line in lines.items():
        jobs.cli(f"{line} --out {kind}")
        jobs.assert_close(kind, f"two-{kind}", tolerance=1e-4)
        ours, theirs = (jobs.final_state(run)["optimizers"] for run in (kind, f"two-{kind}"))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
    jobs.refused(f"{lines['ada']} micro_batch=6", "split the groups of 4")


def test_every_phase_is_captured_whole_and_without_a_compiler_it_still_trains(monkeypatch):  # pitfall 28
    monkeypatch.setattr("onward.engine.lowering.lower", lambda graph, *_: graph)
    line = f"train {KINDS['ada']} steps=2 compile=true lr=1e-7"
    jobs.cli(f"{line} --out run")
    assert jobs.log().count("compiled whole") == 4 and "eagerly" not in jobs.log()
    monkeypatch.setenv("CXX", "no-such-compiler")
    jobs.cli(f"{line} --out eager")
    assert "was not found" in jobs.log("eager")
    jobs.assert_close("run", "eager", tolerance=1e-4)


def test_a_run_stopped_in_mid_fade_is_sampled_as_far_as_it_has_grown(monkeypatch):
    monkeypatch.setattr(data, "MOST_DECODED_BYTES", 24 * 3 * 8 * 8)  # so that the sides come from two copies
    jobs.cli(f"train {KINDS['growing']} steps=4 --out small")
    jobs.cli(f"train {KINDS['growing']} steps=10 growing.rate_factors=1,3 --out fading")
    assert [float(trained(run)["ema"].lod) for run in ("small", "fading")] == pytest.approx([1, 1 / 3])
    assert jobs.rows("fading")[-1]["d/side"] == pytest.approx(16 / 2 ** (1 / 3))
    assert jobs.rows("fading")[-1]["g/lr"] == pytest.approx(3 * jobs.rows("small")[-1]["g/lr"])
    jobs.cli("sample small --out out sample.count=1")
    image = pictures.read("out")["seed000000.png"]
    assert image.shape == (16, 16, 3) and np.array_equal(image[::2], image[1::2])
    jobs.refused(f"train {ENCODER} generator=fading", "has not grown")


@pytest.mark.parametrize("more", ["precision=bf16", "precision=fp16 network.clamp=256", "data.channels=1"])
def test_half_precision_grey_images_and_several_discriminator_steps(more):
    jobs.cli(f"train {KINDS['ada']} {more} discriminator_steps=2 steps=4 log_every=1 --out run")
    assert [any(key.startswith("g/") for key in row) for row in jobs.rows("run")] == [True, False] * 2
    assert all(value.isfinite().all() for value in jobs.final_state("run")["weights"]["ema"].values())
    assert "not finite" not in jobs.log()


def test_sampling_truncates_mixes_and_interpolates():
    jobs.cli(f"train {KINDS['ada']} --out run")
    shutil.rmtree("discs")
    jobs.cli("sample run --out plain sample.seeds=2,7")
    jobs.cli("sample run --out mean sample.seeds=2,7 sample.truncation=0")
    jobs.cli("sample run --out out sample.seeds=2,7 sample.kind=mixing sample.cut=2")
    jobs.cli("sample run --out out sample.seeds=2,7 sample.kind=interpolation sample.frames=3")
    first, second = pictures.read("plain").values()
    assert np.abs(np.subtract(*pictures.read("mean").values())).max() <= 1 < np.abs(first - second).max()

    ema = trained("run")["ema"]
    ws = ema.truncated(ema.mapped(ema.latents(torch.tensor([2, 7])), torch.tensor([0, 1])))
    crossed = pixels.decode(ema(torch.cat([ws[:1, :2], ws[1:, 2:]], 1)))[0].permute(1, 2, 0).numpy()
    made = pictures.read("out", "*.png")
    grid = made["mixing.png"].reshape(3, 8, 3, 8, 3).swapaxes(1, 2)
    pairs = [(grid[1, 0], first), (grid[0, 2], second), (grid[2, 2], second), (grid[1, 2], crossed)]
    pairs += [(made["frame000000-of-6.png"], first), (made["frame000003-of-6.png"], second)]
    assert all(np.abs(a - b).max() <= 1 for a, b in pairs) and len(made) == 8
    jobs.refused("sample run --out out sample.kind=mixing", "has 4 styles")


def save_released(layout):
    if layout == "nvidia":
        case = REFERENCE["ada_networks_and_path_length"]
        generator, discriminator = (
            pictures.weights(case[f"{name}_weights"]) for name in ("generator", "discriminator")
        )
        torch.save({"G_ema": generator, "D": discriminator}, "released.pth")
        return "network.base=32"
    generator, discriminator = (
        {f"module.{key}": value for key, value in pictures.weights(REFERENCE[f"stylegan2_{name}"]["weights"]).items()}
        for name in ("generator", "discriminator")
    )
    models = {"generator": generator, "generator_smooth": generator, "discriminator": discriminator}
    torch.save({"models": models, "running_metadata": {"iter": 5}}, "released.pth")
    return "network.base=64 network.conditioning=genforce data.side=16"


@pytest.mark.parametrize("layout", ["genforce", "nvidia"])
def test_released_weights_start_a_run_and_an_encoder(layout):  # pitfall 29
    line = f"train {STYLEGAN} {save_released(layout)} data.classes=3 steps=1 lr=1e-9 --weights released.pth"
    jobs.cli(f"{line} --out run")
    given, state = layouts.models_in(Path("released.pth")), jobs.final_state("run")["weights"]
    for name, source in (("generator", "ema"), ("ema", "ema"), ("discriminator", "discriminator")):
        same = {key: value.float() for key, value in given[source].items() if key != "w_avg"}
        torch.testing.assert_close({key: state[name][key] for key in same}, same)

    larger = f"{line} data.side=32 data.classes=2 --out larger"
    jobs.refused(larger, r"(?s)partial_weights=true.*has shape \(\d+,\), but \(2704,\) in the model")
    jobs.cli(f"{larger} partial_weights=true")
    assert "discriminator: blocks.32.first.weight is missing" in jobs.log("larger")
    block = jobs.final_state("larger")["weights"]["discriminator"]["blocks.8.first.weight"]
    torch.testing.assert_close(block, given["discriminator"]["blocks.8.first.weight"].float())

    jobs.cli(f"train {ENCODER} generator=released.pth steps=1 --out encoder")
    assert torch.equal(jobs.final_state("encoder")["weights"]["generator"]["noise"], given["ema"]["noise"].float())


@pytest.mark.parametrize(("space", "version", "shape"), [("y", 1, (4, 12)), ("wp", 2, (4, 8)), ("y", 2, (5, 6))])
def test_the_encoder_resumes_leaves_the_generator_alone_and_writes_codes_that_give_its_pictures(space, version, shape):
    jobs.cli(f"train {STYLEGAN} network.version={version} path_length.weight=0 steps=2 --out gan")
    line = f"train {ENCODER} generator=gan space={space}"
    jobs.cli(f"{line} --out unbroken")
    jobs.crashing(jobs.cli, at=4, line=f"{line} --out run")
    jobs.cli(f"{line} --out run")
    jobs.assert_identical("run", "unbroken")
    generator = trained("gan")["ema"]
    torch.testing.assert_close(jobs.final_state("run")["weights"]["generator"], generator.state_dict(), rtol=0, atol=0)

    shutil.rmtree("gan")
    assert "25 predictions" in jobs.cli("predict run discs discs/red/001.png --out out")
    codes = torch.from_numpy(np.load("out/red/003-codes.npy"))[None]
    styles = list(codes.unbind(1)) if space == "y" else generator.styles(codes)
    drawn = pixels.decode(generator.rendered(styles))[0].permute(1, 2, 0).numpy()
    assert codes.shape[1:] == shape
    assert np.abs(drawn - pictures.read("out/red", "003*.png")["003-reconstruction.png"]).max() <= 1


def test_new_runs_take_a_generators_clamp_and_class_names_but_not_its_statistics():
    jobs.cli(f"train {KINDS['ada']} network.clamp=0.5 steps=1 --out gan")
    jobs.cli(f"train {KINDS['ada']} network.clamp=0.5 ada.strength=0.125 steps=1 --weights gan --out tuned")
    assert jobs.rows("tuned")[0]["d/strength"] == 0.125
    Path("list.txt").write_text("".join(f"{path} Red\n" for path in Path("discs/red").iterdir()))
    recipe, _ = (
        Config()
        .read("stylegan/encoder")
        .override([*ENCODER.split()[1:], "generator=gan", "data.path=list.txt"])
        .recipe()
    )
    state = recipe.state()
    assert state["generator"].synthesis.layers[0].clamp == 0.5
    assert {int(label) for _, label in recipe.stages(state).data["images"].dataset} == {1}
    Path("discs/blue").rename("discs/green")
    jobs.refused(f"train {ENCODER} generator=gan", "has the class green, which the model lacks")


def test_the_encoder_trains_with_all_three_losses():
    jobs.cli(f"train {STYLEGAN} steps=2 --out gan")
    jobs.cli(f"train {ENCODER} generator=gan loss.perceptual=0.17 steps=1 --out run")
    (row,) = jobs.rows("run")
    assert row["e/loss"] == pytest.approx(row["e/mse"] + 0.17 * row["e/perceptual"] + 0.08 * row["e/adversarial"])
    assert min(row["d/r1"], row["val/perceptual"]) > 0 and "4 of them are held out" in jobs.log()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{STYLEGAN} data.side=24", "power of two"),
        (f"{STYLEGAN} data.path=null", "add data.path="),
        (f"{STYLEGAN} batch_size=6", "change network.group"),
        (f"{STYLEGAN} growing.start=8", "needs network.version=1"),
        (f"{STYLEGAN} shard=true", "neither shard nor recompute"),
        (f"{STYLEGAN} data.classes=1", "Set data.classes=2"),
        (f"{STYLEGAN} sample.classes=1", "has no classes"),
        (ENCODER, "say which one to invert"),
        (f"{ENCODER} generator=discs/red/001.png", "is damaged"),
    ],
)
def test_what_cannot_work_is_refused_up_front(line, message):
    jobs.refused(f"train {line} --out run", message)
    assert not Path("run").exists()
