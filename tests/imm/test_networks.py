"""The UNet, the DiT, the augmentation and the latents, against values computed with the authors' code."""

import json
from pathlib import Path

import pictures
import pytest
import torch

from onward.config import Config
from onward.generative.warp import Warp
from onward.muon import Muon
from onward.recipes.imm import augment, latents, loss, process
from onward.recipes.imm.config import Method, Network
from onward.recipes.imm.data import Data
from onward.recipes.imm.dit import DiT
from onward.recipes.imm.recipe import IMM
from onward.recipes.imm.unet import UNet

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text(encoding="utf-8"))
FLOW = {"parametrisation": "euler_fm", "time_embedding": "stride", "t_min": 0}


def tiny(kind, dropout=0):
    """With the reference's weights, by way of a file in the released layout."""
    if kind == "unet":
        config = Network(kind=kind, width=8, multipliers=(1, 1), depth=1, attention=4, dropout=dropout)
        network, method = UNet(config, (3, 8, 8), 3, augmented=True), Method()
    else:
        config = Network(kind=kind, width=16, depth=2, heads=2, patch=2, dropout=0)
        network, method = DiT(config, (4, 4, 4), 3), Method(**FLOW)
        first_table = torch.tensor(REFERENCE["tiny_dit"]["outputs"]["initial_pos_embed"])
        torch.testing.assert_close(network.pos_embed[0], first_table)
    torch.save(pictures.weights(REFERENCE[f"tiny_{kind}"]["weights"]), "released.pt")
    network.load_state_dict(IMM.model_construct().weights_from({}, Path("released.pt")))
    return network, method


@pytest.mark.parametrize("kind", ["unet", "dit"])
def test_whole_networks(kind):
    case, (network, method) = REFERENCE[f"tiny_{kind}"], tiny(kind)
    x, t, s = (torch.tensor(case[name], dtype=torch.float64) for name in ("x", "t", "s"))
    edits = torch.tensor(case["augment_labels"], dtype=torch.float64) if kind == "unet" else None
    f = process.jump(network.double().eval(), method, x, t, s, torch.tensor([1, 3]), torch.arange(2), edits)
    torch.testing.assert_close(f, torch.tensor(case["outputs"]["f"], dtype=torch.float64), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("run", REFERENCE["parameter_counts"]["runs"])
def test_parameter_counts_of_the_presets(run):
    if (kind := run["config"]["model_type"]) == "SongUNet":
        preset, overrides = "imm/cifar10", ["data.augment=0"] * (not run["config"]["augment_dim"])
    else:
        preset, overrides = "imm/imagenet256", [f"network.size={kind.split('_')[1]}"]
    recipe, _ = Config().read(preset).override(overrides).recipe()
    vars(recipe)["found_facts"] = {"latent": [4, 32, 32]}
    with torch.device("meta"):
        assert sum(p.numel() for p in recipe.state()["model"].parameters()) == run["parameters"]


def test_augmentation():
    case = REFERENCE["augmentation"]
    names = "xflip", "yflip", "scale", "rotation", "aniso", "aniso_angle", "shift_xy"
    draws = augment.Draws(*(torch.tensor(case[name]).float() for name in names))
    images, edits = augment.augmented(Warp(8), torch.tensor(case["images"]), draws)
    torch.testing.assert_close(edits, torch.tensor(case["outputs"]["labels"]), rtol=0, atol=1e-4)
    torch.testing.assert_close(images, torch.tensor(case["outputs"]["images"]), rtol=0, atol=1e-4)


def test_each_transform_fires_as_often_as_it_should():
    draws = augment.draw(torch.arange(40_000), 0.12)
    shares = [float((values != 0).float().mean()) for values in draws]
    assert shares == pytest.approx([0.5, 0.06, 0.12, 0.12, 0.12, 0.5, 0.12], abs=0.008)


def test_latents_are_drawn_and_scaled():
    case = REFERENCE["encoders"]
    x = latents.drawn(torch.tensor(case["stored"]), torch.tensor(case["unit_noise"]), *latents.scales(Data(), "cpu"))
    torch.testing.assert_close(x, torch.tensor(case["outputs"]["latent"]))


def test_the_unets_two_passes_share_their_masks_and_a_sample_keeps_its_own_in_any_batch():  # pitfall 32
    network, _ = tiny("unet", dropout=0.5)
    x, labels, seeds, t = torch.randn(4, 3, 8, 8), torch.zeros(4).long(), torch.arange(4), torch.full((4,), 500.0)
    first = network(x, t, t, labels, seeds)
    assert torch.equal(first, network(x, t, t, labels, seeds))
    assert not torch.allclose(first, network(x, t, t, labels, seeds + 4), atol=1e-2)
    torch.testing.assert_close(first[2:], network(x[2:], t[2:], t[2:], labels[2:], seeds[2:]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["unet", "dit"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_leaves_the_times_in_float32(kind, dtype):  # pitfall 32
    network, method = tiny(kind)
    layer = network.dec["4x4_in0"].affine if kind == "unet" else network.blocks[0].adaLN_modulation.get_submodule("1")
    seen = []
    layer.register_forward_hook(lambda _, __, output: seen.append(output))
    method = method.model_copy(update={"half_target": True, "min_gap": 1e-4, "label_dropout": 0})
    x = torch.randn(4, *((3, 8, 8) if kind == "unet" else (4, 4, 4)))
    given = {"t": torch.tensor([0.9]).double(), "s": torch.tensor([0.1]).double(), "dropped": torch.zeros(4).bool()}
    with torch.autocast("cpu", dtype):
        value = loss.losses_at(network, method, x, torch.zeros(4).long(), torch.arange(4), noise=x.flip(0), **given)
    value.backward()
    assert all(p.grad is not None for name, p in network.named_parameters() if "augment" not in name)
    student, target = seen
    assert student.dtype == target.dtype == torch.float32 and not torch.equal(student, target)
    assert value.isfinite().all() and student.requires_grad and not target.requires_grad


def test_muon_moves_a_kernel_as_torchs_moves_a_matrix_and_the_rest_as_adamw_does():
    kernel, bias = torch.randn(16, 24, 3, 3, requires_grad=True), torch.randn(16, requires_grad=True)
    matrix, other, start = (x.detach().clone().requires_grad_() for x in (kernel.flatten(1), bias, kernel.flatten(1)))
    optimizers = [
        Muon([kernel, bias], 0.1, (0.9, 0.99), 0.1),
        torch.optim.Muon([matrix], 0.1, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([other], 0.1, (0.9, 0.99), weight_decay=0.1),
    ]
    for _ in range(3):
        kernel.grad, bias.grad = torch.randn_like(kernel), torch.randn(16)
        matrix.grad, other.grad = kernel.grad.flatten(1).clone(), bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (kernel.flatten(1) - matrix).norm() < 0.03 * (matrix - start).norm()  # torch's works in bfloat16
    torch.testing.assert_close(bias, other)
