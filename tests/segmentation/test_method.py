"""The parts of the method, against the paper's equations and values from CSAIL's code."""

import jobs
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given as drawn
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from onward import OnwardError, Step
from onward.engine.terms import as_terms, objective
from onward.recipes.segmentation import encoder, gcu, inputs, network, resampling, scores
from onward.recipes.segmentation.config import BatchNorm, Encoder, Head, Images, Loss
from onward.recipes.segmentation.heads import BINS, Classifier
from onward.recipes.segmentation.recipe import Segmentation


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual, dtype=torch.float64), tensor(expected), rtol=1e-6, atol=1e-6)


def whole(x):
    return torch.tensor(x.shape[2:]).expand(len(x), 2)


def laid_out(maps, parts):
    """The context as channels, which the recipe itself never makes."""
    columns = maps.split([part.shape[1] for part in parts], 3)
    return [torch.einsum("nhwv,nvc->nchw", own, part) for own, part in zip(columns, parts, strict=True)]


@jobs.reference("segmentation", "gcu")
def test_gcu_and_its_gradients(given, expected):
    x, names = (
        tensor(given["x"]).requires_grad_(),
        {"anchors": "anchors", "scale_logits": "scale_logits", "mixing": "W_g"},
    )
    counts = [len(unit["anchors"]) for unit in given["units"]]
    units = gcu.Units(x.shape[1], counts, len(given["units"][0]["W_g"][0]), norm=False).double()
    for unit, values in zip(units.units.children(), given["units"], strict=True):
        unit.load_state_dict({own: tensor(values[theirs]) for own, theirs in names.items()})
    maps, parts = units(x, whole(x))
    outputs = torch.cat(laid_out(maps, parts), 1)
    close(torch.cat([x, outputs], 1), expected["output"])
    (outputs.square().sum() / 2).backward()
    close(x.grad, expected["grad_x"])
    for unit, q, values in zip(units.units.children(), maps.split(counts, 3), expected["units"], strict=True):
        close(q.flatten(1, 2), values["Q"])
        for own, theirs in names.items():
            close(getattr(unit, own).grad, values[f"grad_{theirs}"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hard_assignments_and_empty_vertices_stay_finite_and_no_large_tensor_is_made(dtype):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    units, x = gcu.Units(2048, [2, 32], 8, norm=True), (3 * torch.randn(2, 2048, 8, 8)).relu().requires_grad_()
    units.place(torch.cat([x.detach()[0].flatten(1).T[:3], torch.full((1, 2048), 40.0)]))
    with Largest() as largest:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            maps, parts = units(x.to(dtype), whole(x))
        torch.cat(laid_out(maps, parts), 1).square().sum().backward()
    assert maps.dtype == torch.float32 and (maps.sum((1, 2)) == 0).any() and largest.size <= x.numel()
    assert all(value.grad.isfinite().all() for value in (x, *units.parameters()))


def test_k_means_finds_the_clusters_and_their_spread():
    centres, spread = torch.tensor([[0.0, 0, 0], [0, 9, 0], [0, 18, 0]]), torch.tensor([0.0, 0.4, 1.2])
    units = gcu.Units(3, [3], 4, norm=False)
    units.place((centres + spread * torch.randn(2000, 3, 3)).flatten(0, 1))
    unit = units.get_submodule("units.0")
    torch.testing.assert_close(unit.anchors[unit.anchors[:, 1].argsort()], centres, atol=0.1, rtol=0)
    torch.testing.assert_close(unit.scale_logits.sigmoid(), spread.clamp(0.05, 0.95).expand(3, 3), atol=0.03, rtol=0)


@pytest.mark.parametrize("kind", ["gcu", "ppm"])
def test_a_head_equals_the_convolution_of_the_joined_channels(kind):
    head = Classifier(Head(kind=kind, width=5, vertices=[2, 3], vertex_width=4, dropout=0), 6, None, 3).double()
    x = torch.randn(3, 6, 7, 11, dtype=torch.float64, requires_grad=True)
    if kind == "gcu":
        context = laid_out(*head.gcu(x, whole(x)))
    else:
        pooled = [branch(F.adaptive_avg_pool2d(x, bins)) for branch, bins in zip(head.ppm, BINS, strict=True)]
        context = [F.interpolate(part, x.shape[2:], mode="bilinear") for part in pooled]
    results = head(x, whole(x)), head.conv_last(torch.cat([x, *context], 1))
    torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), [x, *head.parameters()])) for y in results))


@pytest.mark.parametrize("kind", ["gcu", "ppm"])
def test_padding_stays_out_of_the_context(kind):
    context = Classifier(Head(kind=kind, width=5, vertex_width=4), 6, None, 3).get_submodule(kind).eval()
    x, extents = torch.randn(2, 6, 9, 12), torch.tensor([[9, 4], [7, 12]])
    padded = torch.cat(laid_out(*context(x, extents)), 1)
    for n, (height, width) in enumerate(extents):
        alone = x[n : n + 1, :, :height, :width]
        torch.testing.assert_close(
            padded[n, :, :height, :width], torch.cat(laid_out(*context(alone, whole(alone))), 1)[0]
        )


@drawn(*[st.integers(1, 30)] * 4)
def test_resizing_is_torchs(height, width, new_height, new_width):
    x = torch.randn(2, 3, height, width, dtype=torch.float64)
    size = new_height, new_width
    torch.testing.assert_close(resampling.resized(x, size), F.interpolate(x, size, mode="bilinear"))


@jobs.reference("segmentation", "metrics")
def test_scores(given, expected):  # pitfall 38
    pairs = zip(given["labels"], given["predictions"], strict=True)
    matrix = sum(scores.confusion(torch.tensor(a), torch.tensor(b), given["classes"]) for a, b in pairs)
    found = scores.summary(matrix, range(given["classes"]))
    assert matrix.diagonal().tolist() == expected["intersection"]
    close(tensor([found[f"iou/{number}"] for number in range(given["classes"])]).nan_to_num(), expected["iou"])
    for name in ("miou", "miou_present", "pixel_accuracy"):
        close(found[name], expected[name])


@jobs.reference("segmentation", "train_sizes")
def test_training_geometry(given, expected):
    class Blank:
        digest, checked = "", [type("Checked", (), {"size": tuple(size)}) for size in given["sizes"]]

        def read(self, index):
            return Image.new("RGB", given["sizes"][index][::-1], "white"), np.zeros(given["sizes"][index], np.int32)

    options = {"max_size": given["max_size"], "padding": given["padding_constant"], "label_rate": given["label_rate"]}
    pixels, extents, targets = inputs.Training(Blank(), Images(sizes=given["short_side"], **options)).batch([0, 1])
    assert extents.tolist() == expected["resized"] and list(pixels.shape[1:3]) == expected["batch"]
    assert list(targets.shape[1:]) == expected["label_batch"]
    real, rate = gcu.inside(extents, *expected["batch"]), given["label_rate"]
    assert torch.equal(pixels[..., 0] > 0, real)
    assert torch.equal(targets, real[:, rate // 2 :: rate, rate // 2 :: rate].int() - 1)  # pitfall 38


@jobs.reference("segmentation", "test_sizes")
def test_testing_geometry(given, expected):
    settings = Images(max_size=given["max_size"], padding=given["padding_constant"])
    scales = inputs.for_testing(Image.new("RGB", given["size"][::-1]), given["short_sides"], settings)
    assert [list(pixels.shape[:2]) for pixels in scales] == expected["sizes"]


@jobs.reference("segmentation", "label_downsampling")
def test_label_rate(given, expected):
    targets, rate = np.array(given["stored"]) - 1, given["label_rate"]
    assert inputs.at_label_rate(targets, inputs.rounded_up(targets.shape, rate), rate).tolist() == expected["target"]


@jobs.reference("segmentation", "loss")
def test_loss(given, expected):  # pitfall 38
    logits, targets = [tensor(given[name]).requires_grad_() for name in ("logits", "auxiliary_logits")], given["labels"]
    weights, device = torch.ones(logits[0].shape[1]), torch.device("cpu")
    means = network.terms(logits, torch.tensor(targets), weights, given["auxiliary_weight"])
    close(objective(as_terms(means, device)), expected["loss"])
    close(means["accuracy"].total / means["accuracy"].count, expected["pixel_accuracy"])
    nothing = objective(as_terms(network.terms(logits, torch.tensor(targets) * 0 - 1, weights, 0.4), device))
    assert nothing == 0 and not torch.autograd.grad(nothing, logits)[0].any()


@jobs.reference("segmentation", "multi_scale")
@pytest.mark.parametrize("values_at_once", [1, 60, 10**6])
def test_several_scales_in_bands_of_any_height(given, expected, values_at_once, monkeypatch):
    monkeypatch.setattr(scores, "_VALUES_AT_ONCE", values_at_once)
    logits = [tensor(each) for each in given["logits"]]
    close(torch.cat(list(scores.bands(logits, given["size"]))).permute(2, 0, 1), expected["probabilities"])
    assert scores.classes_of(logits, given["size"]).tolist() == expected["prediction"]


@jobs.reference("segmentation", "poly_lr")
def test_rate(given, expected):
    recipe = Segmentation(lr_power=given["power"])
    close([given["base_lr"] * recipe.rate(Step(t, 0, t / given["total"], 1)) for t in given["t"]], expected["lr"])


@jobs.reference("segmentation", "encoder_layout")
def test_csails_encoders_and_weight_files(given, expected):
    model = network.Network(Encoder(name=given["arch"]), Head(kind="ppm"), Loss(), BatchNorm(), [1] * 150)
    groups = Segmentation().optimizer_for(model).param_groups
    assert [sum(p.numel() for p in group["params"]) for group in groups[:2]] == [
        expected["decayed"],
        expected["not_decayed"],
    ]
    assert [group["weight_decay"] for group in groups] == [1e-4, 0] * 2
    assert sum(p.numel() for p in model.head.parameters()) == expected["ppm_deepsup_parameters"]
    shapes = [list(stage.shape[1:]) for stage in model.encoder(torch.zeros(1, 3, *given["input_size"]))]
    assert shapes == expected["stage_shapes"][2:]
    layers = {key.rpartition(".")[0] for key in model.head.state_dict()}
    assert layers == {
        *(f"ppm.{i}.{j}" for i in range(4) for j in (1, 2)),
        *("conv_last.0", "conv_last.1", "conv_last.4", "cbr_deepsup.0", "cbr_deepsup.1", "conv_last_deepsup"),
    }

    file, layouts = {"fc.weight": torch.zeros(3)}, list(expected["convolutions"].values())
    for number, (name, (out, before, kernel, _, _)) in enumerate(expected["convolutions"].items()):
        file[f"{name}.weight"] = torch.tensor(float(number)).expand(out, before, kernel, kernel)
    for number, (name, width) in enumerate(expected["batch_norms"].items()):
        keys = set(expected["batch_norm_keys"]) - {"num_batches_tracked"}
        file |= {f"{name}.{key}": torch.full((width,), float(number)) for key in keys}
    torch.save(file, "encoder_epoch_20.pth", _use_new_zipfile_serialization=False)
    model.encoder.load_state_dict(encoder.first_weights(model.encoder, Encoder(weights="encoder_epoch_20.pth")))
    convolutions = [layer for layer in model.encoder.modules() if isinstance(layer, nn.Conv2d)]
    assert [[*c.weight.shape[:3], c.stride[0], c.dilation[0]] for c in convolutions] == layouts
    for layers in (convolutions, [layer for layer in model.encoder.modules() if isinstance(layer, nn.BatchNorm2d)]):
        assert [layer.weight.flatten()[0] for layer in layers] == list(range(len(layers)))
    with pytest.raises(OnwardError, match="They are CSAIL's, so set encoder.name"):
        encoder.first_weights(encoder.build(Encoder(name="resnet18")), Encoder(weights="encoder_epoch_20.pth"))


@pytest.mark.parametrize(
    ("normalisation", "expected"),
    [("own", [(1 - 0.485) / 0.229, -0.456 / 0.224, -0.406 / 0.225]), ("bgr", [-102.9801, -115.9465, 255 - 122.7717])],
)
def test_red_is_normalised_for_its_weights_and_padding_is_zero(normalisation, expected):
    model = network.Network(Encoder(name="resnet18", normalisation=normalisation), Head(), Loss(), BatchNorm(), [1, 1])
    seen = []
    model.encoder.register_forward_pre_hook(lambda _, given: seen.extend(given))
    extents = model.features(
        torch.tensor([255, 0, 0], dtype=torch.uint8).expand(1, 32, 32, 3), torch.tensor([[32, 17]])
    )[2]
    torch.testing.assert_close(seen[0][0, :, 0, 16], torch.tensor(expected))
    assert not seen[0][..., 17:].any() and extents.tolist() == [[4, 3]]
