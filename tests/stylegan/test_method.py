"""StyleGAN against values computed with GenForce's and NVIDIA's code."""

import json
import math
import operator
from pathlib import Path

import jobs
import pictures
import pytest
import torch
import torch.nn.functional as F

from onward import Step
from onward.config import Config
from onward.generative.warp import Warp
from onward.recipes.stylegan import augment, filters, layers, layouts, losses, synthesis
from onward.recipes.stylegan.config import R1, Ada, Growing, Network, Optimizer, PathLength
from onward.recipes.stylegan.discriminator import Discriminator
from onward.recipes.stylegan.encoder import Encoder, Widths
from onward.recipes.stylegan.generator import Generator
from onward.recipes.stylegan.growth import Growth
from onward.recipes.stylegan.optimizer import adam

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_bytes())
TINY = {"base": 64, "widest": 6, "latent": 6, "style": 8, "mapping_layers": 2, "conditioning": "genforce"}


def runs(case):
    return pytest.mark.parametrize("run", REFERENCE[case]["runs"])


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_matches(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.double(), double(expected), rtol=tolerance, atol=tolerance / 10)


def loaded(model, renamed, packed):
    model.double().load_state_dict(renamed(pictures.weights(packed)))
    return model


def assert_gradient_norms(model, renamed, packed, expected, tolerance=1e-5):
    """The expected norms are renamed as the weights were, by letting them pose as the weights."""
    posing = {key: torch.full_like(value, expected.get(key, 0)) for key, value in pictures.weights(packed).items()}
    wanted = {key: value.flatten()[0].item() for key, value in renamed(posing).items()}
    wanted = {key: value for key, value in wanted.items() if value > 0}
    assert len(wanted) == len(expected)
    assert {key: model.get_parameter(key).grad.norm().item() for key in wanted} == pytest.approx(wanted, rel=tolerance)


@pytest.mark.parametrize("name", REFERENCE["modulated_conv"]["outputs"])
def test_modulated_convolution(name):
    case = REFERENCE["modulated_conv"]
    x, style, weight = double(case["x"]), double(case["style"]), double(case["weight"])
    if name.startswith("one_by_one"):
        layer = synthesis.ModulatedOutput(2, 3, 1, 1).double()
        layer.weight.data = double(case["weight_1x1"])
        result = layer(x, style)
    else:
        layer = synthesis.ModulatedLayer(3, 2, up="up2" in name, clamp=None)
        layer.weight.data = weight.flip(2, 3) if "nvidia" in name else weight
        result, factors = layer.convolved(x, style)
        result = result if name == "no_demodulation" else result * factors[:, :, None, None]
    assert_matches(result, case["outputs"][name])


@pytest.mark.parametrize("blur", [filters.by_convolution, filters.by_means])
def test_filters(blur):
    x, expected = double(REFERENCE["filters"]["x"]), REFERENCE["filters"]["outputs"]
    assert_matches(filters.smoothly_doubled(x), expected["up2"])
    assert_matches(blur(x, 4, 1, 2), expected["down2"])
    assert_matches(blur(x, 3, 1, 1), expected["blur"])
    torch.testing.assert_close(blur(x, 4, 2, 1), filters.by_convolution(x, 4, 2, 1))


@runs("minibatch_stddev")
def test_minibatch_deviation(run):
    """The reference takes every so-manieth sample for a group, and we take runs, which can be kept whole."""
    x, group = double(REFERENCE["minibatch_stddev"]["x"]), min(8, run["group_size"])
    order = torch.arange(8).view(group, -1).T.flatten()
    columns = [layers.with_deviation(part, group)[:, -1, 0, 0] for part in x[order].chunk(run["channels"], 1)]
    assert_matches(torch.stack(columns, 1)[order.argsort()], run["output"])


@runs("real_image_fade")
def test_real_images_fade(run):
    faded = losses.faded(double(REFERENCE["real_image_fade"]["x"]), double(run["lod"] % 1))
    assert_matches(F.interpolate(faded, scale_factor=2 ** int(run["lod"])), run["output"])


@runs("progressive_schedule")
def test_growth(run):
    config, processes = run["config"], run["config"]["processes"]
    factors = [config["batch_size_schedule"].get(f"res{side}", 4) // 4 for side in (8, 16, 32, 64)]
    lengths = {"stable": config["lod_training_img"], "fade": config["lod_transition_img"]}
    growth = Growth(Growing(start=8, batch_factors=factors, **lengths), config["resolution"], 4 * processes)
    rows, index, images = [], 0, 0
    for span in growth.spans():
        steps = span.steps or math.ceil((config["total_img"] - images) / span.batch_size)
        for at in (row[0] - 1 for row in run["rows"] if index < row[0] <= index + steps):
            seen = images + (at - index) * span.batch_size
            lod = growth.lod(Step(at, seen, 0, span.batch_size))
            assert span.fades == (lod % 1 > 0)
            rows.append([at + 1, seen, lod, span.side, span.batch_size // processes, span.rate_factor, at == index])
        index, images = index + steps, images + steps * span.batch_size
    assert rows == [[*row[:2], pytest.approx(row[2]), *row[3:]] for row in run["rows"]]
    assert (index, images) == (run["total_iters"], run["final_images"])


@pytest.mark.parametrize(("version", "number"), [(1, 0), (1, 1), (1, 2), (1, 3), (2, 0), (2, 1)])
def test_generators(version, number, monkeypatch):
    case = REFERENCE[f"stylegan{version}_generator"]
    run, classes = case["runs"][number], case["config"].get("label_size", 0)
    if run.get("fused_scale"):
        monkeypatch.setattr(layouts, "_FUSED_FROM", 2)
    generator = loaded(Generator(Network(version=version, **TINY), 16, 3, classes), layouts.generator, case["weights"])
    generator.lod.fill_(run.get("lod", 0))
    w = generator.mapped(double(case["z"]), torch.tensor([1]))
    assert_matches(w, case["w"])
    assert_matches(generator(generator.truncated(w, run.get("trunc_psi", 1), run.get("trunc_layers", 0))), run["image"])


@pytest.mark.parametrize(("version", "number"), [(1, 0), (1, 1), (1, 2), (1, 3), (2, None)])
def test_discriminators_through_the_recipes_own_loss(version, number):
    """The reference enlarges images to the full side, and we work at the present one."""
    case = REFERENCE[f"stylegan{version}_discriminator"]
    run, classes = case if number is None else case["runs"][number], case["config"].get("label_size", 0)
    lod, expected, config = run.get("lod", 0), run["outputs"], Network(version=version, **TINY)
    discriminator = loaded(Discriminator(config, 16, 3, classes), layouts.discriminator, case["weights"])
    images = double(REFERENCE["discriminator_images"]["ints"]).view(8, 3, 16, 16) / 16
    real, fake = F.avg_pool2d(images, 2 ** int(lod)).chunk(2)

    stage = losses.Losses(real.shape[2], lod % 1 > 0, False, False, R1(every=1), PathLength(), Ada(), None)
    stage._real, stage._fake = lambda *_: real, lambda *_: (fake, torch.zeros(4, 8))
    state = {"generator": Generator(config, 16, 3, classes), "discriminator": discriminator}
    batch = {"images": (None, torch.tensor(case.get("labels", [0] * 4))), "seeds": torch.arange(4)}
    step = Step(0, 0, 0, 4, {"lod": double(lod), "cut/d": None, "cut/g": None})
    terms = stage.discriminator(state, batch, step)
    means = {name: term.total / term.count for name, term in terms.items()}
    total = means["real"] + means["fake"] + terms["r1"].weight * means["r1"]
    total.backward()

    fade = double(lod % 1) if lod % 1 else None
    assert_matches(discriminator(real, batch["images"][1], fade), expected["real_scores"])
    assert_matches(discriminator(fake, batch["images"][1], fade), expected["fake_scores"])
    assert_matches(means["r1"], expected["r1"])
    assert_matches(total, expected["d_loss"])
    assert_matches(stage.generator(state, batch, step)["fake"].total / 4, expected["g_loss"])
    assert_gradient_norms(discriminator, layouts.discriminator, case["weights"], expected["grad_norms"])


def test_nvidias_networks_and_path_length():
    case = REFERENCE["ada_networks_and_path_length"]
    expected, labels = case["outputs"], torch.tensor(case["label"]).argmax(1)
    given = layouts.generator(pictures.weights(case["generator_weights"]))
    found = layouts.described(given, layouts.discriminator(pictures.weights(case["discriminator_weights"])))
    sizes = Network(**found["network"], group=2), found["side"], found["channels"], found["classes"]
    generator = loaded(Generator(*sizes), layouts.generator, case["generator_weights"])
    discriminator = loaded(Discriminator(*sizes), layouts.discriminator, case["discriminator_weights"])
    ws = generator.truncated(generator.mapped(double(case["z"]), labels))
    assert_matches(generator(ws), expected["image"], 1e-4)
    assert_matches(discriminator(generator(ws), labels), expected["scores"], 1e-4)

    lengths = losses.path_lengths(lambda ws: generator.rendered(generator.styles(ws)), ws, double(case["unit_noise"]))
    mean = double(case["pl_mean_before"]).lerp(lengths.mean(), losses._PATH_RATE)  # in training it lags one update
    (2 * (lengths - mean).square()).mean().backward()
    assert_matches(mean, expected["pl_mean_after"], 1e-4)
    assert_matches((lengths - mean).square(), expected["pl_penalty"], 1e-4)
    assert_gradient_norms(generator, layouts.generator, case["generator_weights"], expected["grad_norms"], 1e-4)


@runs("ada_augmentation")
def test_augmentation(run):
    names = {"xflip": "flip", "rotate90": "quarter_turns", "xint": "whole_shift", "scale": "zoom", "rotate": "turn"}
    names |= {"aniso": "stretch", "xfrac": "shift", "lumaflip": "luma_flip"}
    draws, x = augment.draw(torch.arange(1), torch.tensor(0.0), 8), torch.tensor(REFERENCE["ada_augmentation"]["x"])
    for name, value in run["values"].items():
        getattr(draws, names.get(name, name)).fill_(value)
    result = augment.recoloured(x, draws) if run["name"] == "colour" else augment.moved(Warp(8), x, draws)
    torch.testing.assert_close(result, torch.tensor(run["output"]), rtol=0, atol=1e-4)


def test_each_transform_fires_with_the_strength():
    draws, still = (augment.draw(torch.arange(40_000), torch.tensor(p), 32) for p in (0.4, 0.0))
    fired = augment.Draws(*(a != b for a, b in zip(draws, still, strict=True)))
    turn = 1 - math.sqrt(0.6)
    expected = [0.2, 0.3, 0.35, 0.4, turn, 0.4, turn, 0.4, 0.4, 0.4, 0.2, 0.4, 0.4]
    assert [float(each.float().mean()) for each in fired] == pytest.approx(expected, abs=0.01)
    assert float((fired.turn | fired.second_turn).float().mean()) == pytest.approx(0.4, abs=0.01)


def test_the_strength_follows_the_sign_of_real_scores_every_fourth_step_and_stays_a_chance():
    stage = losses.Losses(8, False, False, False, R1(), PathLength(), Ada(target=0.6, images=80), None)
    state = {"generator": Generator(Network(**TINY), 8, 3, 0), "strength": torch.zeros(()), "excess": torch.zeros(())}
    strengths = []
    for index, sign in enumerate([1, 1, 1, 0] * 3 + [0, 0, 1, 1] * 3):
        step = Step(torch.tensor(index), 0, 0, 8, {"lod": torch.zeros(())})
        stage.follow(state, {"d/sign": torch.tensor(float(sign))}, step)
        strengths.append(state["strength"].item())
    assert strengths[2::4] == pytest.approx([0, 0.4, 0.8, 1, 0.6, 0.2]) and strengths[-1] == 0


def test_encoder():
    case = REFERENCE["encoder"]
    encoder = Encoder(Widths(width=2, widest=5, pyramid=3, head=2), 64, 1, [[6, 6], [4], [4, 2]])
    codes = loaded(encoder, dict, case["weights"]).eval()(double(case["x_ints"]).view(1, 1, 64, 64) / 4)
    assert_matches(torch.stack([F.pad(code, (0, 6 - code.shape[1])) for code in codes], 1), case["output"])


def test_genforces_adam():
    case, model = REFERENCE["genforce_adam"], torch.nn.ParameterList([double(REFERENCE["genforce_adam"]["start"])])
    optimizer, schedule = adam(model, case["lr"], Optimizer(betas=case["betas"], early_epsilon=True))
    for gradient, expected in zip(case["gradients"], case["after_each_step"], strict=True):
        model[0].grad = double(gradient)
        optimizer.step()
        schedule.step()
        assert_matches(model[0].detach(), expected, 1e-9)


def test_the_exponential_rate_and_the_lazy_correction():
    run = REFERENCE["lr_schedules"]["runs"][2]  # after its warm-up. No preset has one, or another schedule
    optimizer, schedule = adam(torch.nn.Linear(1, 1), 1, Optimizer(), lazy_every=4, decay=0.8 ** (1 / 4))
    rates = []
    for _ in run["multiplier"]:
        rates.append(optimizer.param_groups[0]["lr"] * 5 / 4)
        optimizer.step()
        schedule.step()
    assert rates[3:] == pytest.approx(run["multiplier"][3:])
    assert optimizer.param_groups[0]["betas"] == (0, 0.99**0.8)


@runs("parameter_counts")
def test_parameter_counts_of_the_presets(run):
    presets = {"stylegan": "ffhq256", "stylegan2": "ffhq256-v2", "encoder": "encoder"}
    preset = presets.get(run["family"], "ada" if run["resolution"] == 256 else "cifar10")
    overrides = [] if preset == "encoder" else [f"data.side={run['resolution']}", "data.classes=0"]
    recipe, _ = Config().read(f"stylegan/{preset}").override(overrides).recipe()
    vars(recipe)["found_facts"] = {"side": 256, "channels": 3, "classes": 0, "network": {"version": 1, "base": 16384}}
    with torch.device("meta"):
        state = recipe.state()
    expected = {"encoder": run["parameters"]} if preset == "encoder" else run
    for name in expected.keys() & state.keys():
        assert sum(parameter.numel() for parameter in state[name].parameters()) == expected[name]


@jobs.needs_compiler
def test_compiled_penalties_have_the_gradients_of_plain_double_backward():  # pitfall 28
    config, labels, seeds = Network(**TINY | {"widest": 4}), torch.zeros(4).long(), torch.arange(4)
    generator, discriminator, warp = Generator(config, 8, 3, 0), Discriminator(config, 8, 3, 0), Warp(8)
    draws, images, ws = augment.draw(seeds, torch.tensor(0.5), 8), torch.randn(4, 3, 8, 8), torch.randn(4, 4, 8)
    parameters = [*generator.synthesis.parameters(), *generator.affines.parameters(), *discriminator.parameters()]

    def judge(x):
        return discriminator(augment.recoloured(augment.moved(warp, x, draws), draws), labels)

    def render(ws):
        return generator.rendered(generator.styles(ws))

    def penalties():
        return losses.scores_and_r1(judge, images)[1].sum() + losses.path_lengths(render, ws, images).sum()

    x, w = images.clone().requires_grad_(), ws.clone().requires_grad_()
    of_x, of_w = torch.autograd.grad(judge(x).sum() + (render(w) * images).sum() / 8, [x, w], create_graph=True)
    plain = of_x.square().sum() + of_w.square().sum(2).mean(1).sqrt().sum()
    compiled, eager = (
        torch.autograd.grad(total, parameters, materialize_grads=True)
        for total in (torch.compile(penalties, fullgraph=True)(), plain)
    )
    torch.testing.assert_close(compiled, eager, rtol=1e-3, atol=1e-5)


def test_lazy_penalties_count_for_their_whole_interval_and_a_gpus_filters_give_the_same(monkeypatch):
    config, seeds = Network(**TINY), torch.arange(4) * 100
    generator, discriminator = Generator(config, 8, 3, 0), Discriminator(config, 8, 3, 0)
    state = {"generator": generator, "discriminator": discriminator, "path_mean": torch.tensor(0.3)}
    batch = {"images": (torch.randint(256, (4, 3, 8, 8), dtype=torch.uint8), torch.zeros(4).long()), "seeds": seeds}
    stage = losses.Losses(8, False, False, True, R1(weight=3, every=16), PathLength(weight=2, every=4), Ada(), None)
    step = Step(0, 0, 0, 4, {"cut/path": torch.tensor(2)})

    def gradients():
        r1, path = stage.lazy_r1(state, batch, step)["penalty"], stage.path_length(state, batch, step)["penalty"]
        assert (r1.weight, r1.count, path.weight, path.count) == (3 / 2 * 16, 4, 2 * 4, 2)
        parameters = [*generator.parameters(), *discriminator.parameters()]
        return torch.autograd.grad(r1.total + path.total, parameters, materialize_grads=True)

    expected = gradients()
    monkeypatch.setattr(filters, "by_convolution", filters.by_means)
    torch.testing.assert_close(gradients(), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("preset", "row"),
    [
        ("ada", (64, 8, 16384, 0.0025, 1, 20_000, None, 8, 0.9, 2)),
        ("cifar10", (64, 32, 32768, 0.0025, 0.01, 500_000, 0.05, 2, 0, 0)),
        ("ffhq1024", (32, 4, 16384, 0.001, 10, 10_000, None, 8, 0.9, 0)),
        ("ffhq256-v2", (32, 4, 32768, 0.001, 10, 10_000, None, 8, 0.9, 0)),
    ],
)
def test_the_presets_resolve_to_the_published_settings(preset, row):
    keys = "batch_size network.group network.base lr r1.weight ema.half_life ema.rampup network.mapping_layers mixing"
    recipe, _ = Config().read(f"stylegan/{preset}").recipe()
    assert operator.attrgetter(*keys.split(), "path_length.weight")(recipe) == row
