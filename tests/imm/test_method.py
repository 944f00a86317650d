"""Inductive Moment Matching against values computed with the authors' code, and the promises built on its seeds."""

import json
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError
from torch import nn

from onward import OnwardError
from onward.generative import pixels
from onward.recipes.imm import data, loss, process, quality, sampling
from onward.recipes.imm.config import Method, Network, Sampling
from onward.recipes.imm.mlp import DigitNetwork

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text(encoding="utf-8"))
SHAPE, CLASSES = (1, 28, 28), 10
OUR_NAMES = {
    "noise_schedule": "schedule",
    "f_type": "parametrisation",
    "temb_type": "time_embedding",
    "eps": "t_min",
    "T": "t_max",
    "min_tr_gap": "min_gap",
    "sample_t_mode": "times",
    "P_mean": "log_eta_mean",
    "P_std": "log_eta_std",
    "matrix_size": "group_size",
}


def runs(case):
    return pytest.mark.parametrize("run", REFERENCE[case]["runs"])


def method_of(run):
    settings = {OUR_NAMES.get(name, name): value for name, value in run["config"].items() if value is not None}
    return Method(**{name: value for name, value in settings.items() if name in Method.model_fields})


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_matches(actual, expected):
    torch.testing.assert_close(actual, double(expected), rtol=1e-6, atol=1e-8)


class Toy(nn.Module):
    """The reference's six-parameter network. It records its calls."""

    def __init__(self, theta=(0.3, 0.3, -1.0, 0.1, 0.4, 0.8), classes=3, dtype=torch.float64):
        super().__init__()
        self.theta = nn.Parameter(torch.tensor(theta, dtype=dtype))
        self.classes = classes
        self.calls = []

    def forward(self, x, tau1, tau2, labels, seeds, edits):
        self.calls.append(
            {
                "tau1": tau1,
                "tau2": tau2,
                "labels": labels,
                "grad": torch.is_grad_enabled(),
                "autocast": torch.is_autocast_enabled("cpu"),
            }
        )
        theta, label = self.theta, ((labels + 1) % (self.classes + 1)).to(x.dtype)
        shift = theta[2] * tau1 / 1000 + theta[3] * tau2 / 1000 + theta[4] * label
        return theta[0] * torch.tanh(theta[1] * x + shift.view(-1, 1, 1, 1)) + theta[5] * x.flip(-1)


def small_network(dropout=0.0):
    """Random weights throughout: the layers that start at zero would hide the times, the labels and dropout."""
    torch.manual_seed(0)
    network = DigitNetwork(Network(width=16, hidden=16, depth=2, dropout=dropout), SHAPE, CLASSES)
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.2)
    return network


def batch(size, classes=3):
    generator = torch.Generator().manual_seed(1)
    images = torch.rand(size, *SHAPE, generator=generator) * 2 - 1
    return images, torch.arange(size) % classes, torch.randint(2**62, (size,), generator=generator)


@pytest.fixture(scope="module")
def digits():
    images = data.Data().digits()
    return images.decoded, images.labels


@pytest.mark.parametrize("schedule", ["fm", "vp_cosine"])
def test_schedules(schedule):
    method, t = Method(schedule=schedule), double(REFERENCE["schedules"]["t"])
    expected = REFERENCE["schedules"]["outputs"][schedule]
    assert_matches(torch.stack(process.alpha_sigma(method, t)), [expected["alpha"], expected["sigma"]])
    assert_matches(process.eta_at(method, t), expected["eta"])
    assert_matches(process.time_at(method, double(expected["eta"])), t.tolist())
    assert_matches(process.log_snr(method, t), expected["logsnr"])
    assert_matches(process.log_snr_slope(method, t), expected["dlogsnr_dt"])


@runs("time_triples")
def test_time_triples(run):
    method, case, expected = method_of(run), REFERENCE["time_triples"], run["outputs"]
    t = process.time_quantile(method, double(case["u_t"]), double(method.t_max))
    s = process.time_quantile(method, double(case["u_s"]), t)
    r = process.target_time(method, t, s)
    assert_matches(torch.stack([t, s, r]), [expected["t"], expected["s"], expected["r"]])
    # Near t_max the whole gap is below the tolerance on r.
    torch.testing.assert_close(t - r, double(expected["t"]) - double(expected["r"]), rtol=1e-4, atol=0)


@runs("coefficients")
def test_coefficients(run):
    method, t, s = method_of(run), double(REFERENCE["coefficients"]["t"]), double(REFERENCE["coefficients"]["s"])
    actual = [
        *process.coefficients(method, t, s),
        *process.time_inputs(method, t, s),
        loss.kernel_weight(method, t, s),
        loss.loss_weight(method, t),
    ]
    names = ["c_in", "c_skip", "c_out", "tau1", "tau2", "kernel_weight", "loss_weight"]
    assert_matches(torch.stack(actual), [run["outputs"][name] for name in names])


@pytest.mark.parametrize("schedule", ["fm", "vp_cosine"])
def test_ddim(schedule):
    case = REFERENCE["ddim"]
    of_noisy, of_clean = process.ddim_coefficients(Method(schedule=schedule), double(case["t"]), double(case["s"]))
    x_s = of_noisy * double(case["x_t"]) + of_clean * double(case["x"])
    assert_matches(x_s, case["outputs"][schedule])


def test_kernel_and_mmd():
    case = REFERENCE["kernel_and_mmd"]
    leaf = double(case["y"]).requires_grad_()
    y, target, scale = leaf.flatten(2), double(case["y_target"]).flatten(2), double(case["kernel_weight"])
    assert_matches(loss.kernel_minus_one(y, target, scale) + 1, case["outputs"]["K_xy"])
    assert_matches(loss.kernel_minus_one(y, y, scale) + 1, case["outputs"]["K_xx"])
    losses = double(case["loss_weight"]) * loss.squared_mmd(y, target, scale)
    assert_matches(losses, case["outputs"]["group_loss"])
    assert_matches(torch.autograd.grad(losses.mean(), leaf)[0], case["outputs"]["grad_y"])


@runs("whole_loss")
def test_whole_loss(run):
    method, network = method_of(run), Toy(run["theta"], run["config"]["num_classes"])
    losses = loss.losses_at(
        network,
        method,
        double(run["x"]),
        torch.tensor(run["labels"] or [0] * 12),
        torch.arange(12),
        t=double(run["t"]),
        s=double(run["s"]),
        noise=method.sigma_data * double(run["unit_noise"]),
        dropped=torch.tensor(run["label_dropped"] or [False] * 12),
    )
    assert_matches(losses, run["outputs"]["group_loss"])
    assert_matches(torch.autograd.grad(losses.mean(), network.theta)[0], run["outputs"]["grad_theta"])


@runs("samplers")
def test_samplers(run):
    case, config, method = REFERENCE["samplers"], run["config"], method_of(run)
    etas = config.get("mid_nt", [])
    settings = Sampling(
        sampler=config["sampler"],
        steps=config.get("num_steps", len(etas) + 1),
        grid=config.get("discretization", "explicit"),
        etas=etas,
        guidance=config.get("cfg_scale", 1),
    )
    noises = [double(case["x_T"]), *(method.sigma_data * double(case["restart_unit_noise"]))]
    labels = torch.tensor(case["labels"])
    x = sampling.generate_from(Toy(case["theta"]), method, settings, torch.arange(2), labels, noises)
    assert_matches(double(sampling.time_grid(method, settings)[:-1]), [t for t, _ in run["outputs"]["jumps"]])
    torch.testing.assert_close(x, double(run["outputs"]["x"]), rtol=1e-6, atol=1e-6 if etas else 1e-8)


def test_pixel_encoding():
    case, every_byte = REFERENCE["encoders"], torch.arange(256).to(torch.uint8)
    assert_matches(pixels.encode(torch.tensor(case["pixels"], dtype=torch.uint8)).double(), case["outputs"]["encoded"])
    assert pixels.decode(torch.tensor(case["values"])).tolist() == case["outputs"]["decoded"]
    assert torch.equal(pixels.decode(pixels.encode(every_byte)), every_byte)


def test_members_of_a_group_share_their_times():
    network = Toy()
    loss.group_losses(network, Method(), *batch(32))
    for call in network.calls:
        for times in (call["tau1"].view(8, 4), call["tau2"].view(8, 4)):
            assert torch.equal(times, times[:, :1].expand(8, 4))
            assert len(times.unique()) == 8


def test_any_split_into_whole_groups_gives_the_same_losses():
    network, method, whole = small_network(dropout=0.3).double(), Method(label_dropout=0.3), batch(24)
    parts = zip(*(tensor.split([4, 12, 8]) for tensor in whole), strict=True)
    split = torch.cat([loss.group_losses(network, method, *part) for part in parts])
    torch.testing.assert_close(split, loss.group_losses(network, method, *whole), rtol=1e-6, atol=0)


def test_a_broken_group_is_refused():
    with pytest.raises(ValueError, match=r"6 samples .* group_size=4"):
        loss.group_losses(Toy(), Method(), *batch(6))


def test_only_the_student_loses_labels():
    network, (images, labels, seeds) = Toy(), batch(400)
    loss.group_losses(network, Method(label_dropout=0.25), images, labels, seeds)
    student, target = network.calls
    assert torch.equal(target["labels"], labels)
    assert 70 < (student["labels"] == network.classes).sum() < 130


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_times_apart_and_leaves_the_target_alone(dtype):
    network, (images, labels, seeds) = Toy(dtype=torch.float32), batch(4)
    draws = {"t": double([0.994]), "s": double([0.5]), "noise": images.flip(0).double(), "dropped": labels < 0}
    with torch.autocast("cpu", dtype):
        loss.losses_at(network, Method(), images, labels, seeds, **draws)
    student, target = network.calls
    assert (target["tau1"] < student["tau1"]).all()
    assert (target["grad"], target["autocast"]) == (False, False)
    assert (student["grad"], student["autocast"]) == (True, True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("parametrisation", ["identity", "simple_edm", "euler_fm"])
def test_loss_and_gradient_are_finite_at_extreme_times(dtype, parametrisation):
    network, method = small_network(dropout=0.1), Method(parametrisation=parametrisation, t_min=0)
    t, s = double([0.5, 0.5, 0.994, 0.994, 1e-7]), double([0.5, 0.5 - 1e-12, 0.994, 0, 0])
    images, labels, seeds = batch(20)
    with torch.autocast("cpu", dtype):
        losses = loss.losses_at(
            network, method, images, labels, seeds, t=t, s=s, noise=images.flip(0).double(), dropped=labels < 0
        )
    assert losses.isfinite().all()
    assert losses[0] == 0
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(losses.mean(), list(network.parameters())))


def test_student_and_target_share_dropout_masks():
    network, outputs = small_network(dropout=0.5), []
    network.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    method, (images, labels, seeds) = Method(k=30, label_dropout=0), batch(8)
    loss.group_losses(network, method, images, labels, seeds)
    loss.group_losses(network.eval(), method, images, labels, seeds)
    target, student, _, without_dropout = outputs
    assert (student - target).abs().max() < 1e-3 < 0.1 < (student - without_dropout).abs().max()


@pytest.mark.parametrize("sampler", ["pushforward", "restart"])
@pytest.mark.parametrize("steps", [1, 2, 8])
def test_a_seed_gives_the_same_image_in_any_batch(sampler, steps):
    network, method = small_network().eval(), Method(parametrisation="identity")
    settings, seeds, labels = (
        Sampling(sampler=sampler, steps=steps, guidance=1.5),
        torch.arange(5),
        torch.ones(5).long(),
    )
    whole = sampling.generate(network, method, settings, seeds, labels, SHAPE)
    alone = sampling.generate(network, method, settings, seeds[3:4], labels[3:4], SHAPE)
    torch.testing.assert_close(alone[0], whole[3], rtol=0, atol=1e-3)
    assert (whole[3] - whole[2]).abs().max() > 0.1


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (Method, {"schedule": "vp_cosine", "parametrisation": "euler_fm"}, "needs schedule=fm"),
        (Method, {"t_min": 0.6, "t_max": 0.5}, "must be below t_max"),
        (Method, {"t_max": 1}, "less than 1"),
        (Method, {"matrix_size": 4}, "Extra inputs"),
        (Network, {"dropout": 1}, "less than 1"),
        (Sampling, {"etas": [1.4]}, "set grid=explicit"),
        (Sampling, {"grid": "explicit", "steps": 4, "etas": [1.4]}, "needs 3 etas"),
        (Sampling, {"grid": "explicit", "steps": 3, "etas": [1, 2]}, "must fall"),
    ],
)
def test_bad_settings_are_refused(model, settings, message):
    with pytest.raises(ValidationError, match=message):
        model(**settings)


def test_an_eta_outside_the_trained_range_is_refused():
    with pytest.raises(OnwardError, match=r"between 0\.006036 and 165\.7"):
        sampling.time_grid(Method(), Sampling(grid="explicit", etas=[200]))


def test_digits(digits):
    images, labels = digits
    assert (images.shape, images.dtype, images.max()) == ((5000, *SHAPE), torch.uint8, 255)
    assert labels.bincount().tolist() == [500] * CLASSES


def test_scores_tell_new_digits_from_copies_and_collapse(digits):
    images, labels = digits
    real, unseen, requested = (images[::10], labels[::10]), images[5::10], labels[5::10]
    fresh = quality.scores(unseen, requested, *real)
    assert fresh == pytest.approx({"accuracy": 0.9, "spread": 1, "novelty": 1}, abs=0.06)
    assert quality.scores(*real, *real)["novelty"] < 1e-6
    assert quality.scores(images[500 * requested + 1], requested, *real)["spread"] == 0


def test_accuracy_is_that_of_the_default_svc(digits):
    from sklearn.svm import SVC

    images, labels = digits
    svc = SVC().fit(images[::10].flatten(1).numpy(), labels[::10].numpy())
    read = torch.from_numpy(svc.predict(images[5::10].flatten(1).numpy()))
    assert quality.scores(images[5::10], read, images[::10], labels[::10])["accuracy"] == 1
