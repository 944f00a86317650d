"""`fit` and the general form against the loop that one would write by hand."""

import copy

import jobs
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import TensorDataset

from onward import Mean, keyed
from onward.data.seeding import key_for, mix
from onward.engine.hardware import Hardware
from onward.engine.rules import Rule

X, Y = jobs.points(48).tensors


def batches(steps):
    return [(X[i % 6 * 8 :][:8], Y[i % 6 * 8 :][:8]) for i in range(steps)]


def by_hand(model, optimizer, scheduler=None, clip=None, steps=14, after=lambda step: None):
    losses = []
    for step, (x, y) in enumerate(batches(steps)):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            return loss

        losses.append(optimizer.step(closure).item())
        if scheduler:
            scheduler.step()
        after(step)
    return losses


def groups(model):
    return [{"params": model[0].parameters(), "lr": 0.03, "weight_decay": 0.0}, {"params": model[-1].parameters()}]


FUSABLE = {
    "sgd": lambda m: optim.SGD(m.parameters(), lr=0.1),
    "nesterov": lambda m: optim.SGD(groups(m), lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adam": lambda m: optim.Adam(m.parameters(), lr=0.01, weight_decay=0.1, amsgrad=True),
    "adamw": lambda m: optim.AdamW(groups(m), lr=0.01, betas=(0.0, 0.99), weight_decay=0.1),
    "radam": lambda m: optim.RAdam(m.parameters(), lr=0.01, weight_decay=0.1, decoupled_weight_decay=True),
    "ascent": lambda m: optim.Adam(m.parameters(), lr=0.01, maximize=True, weight_decay=0.1),
}
OTHERS = {
    "dampened": lambda m: optim.SGD(m.parameters(), lr=0.1, momentum=0.9, dampening=0.5),
    "rmsprop": lambda m: optim.RMSprop(m.parameters(), lr=0.01, momentum=0.5),
    "adagrad": lambda m: optim.Adagrad(m.parameters(), lr=0.05),
    "adafactor": lambda m: optim.Adafactor(m.parameters()),
    "nadam": lambda m: optim.NAdam(m.parameters()),
    "lbfgs": lambda m: optim.LBFGS(m.parameters(), lr=0.1, max_iter=3, history_size=4),
}
SCHEDULERS = {
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 14),
    "milestones": lambda o: schedulers.MultiStepLR(o, [3, 9]),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.05, total_steps=14),
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3, 2),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, 0.1, total_iters=4), schedulers.ExponentialLR(o, 0.9)], [4]
    ),
}


def interrupted_fit(make_optimizer, make_scheduler=lambda optimizer: None, **settings):
    def job():
        model = jobs.network().double()
        optimizer = make_optimizer(model)
        data = TensorDataset(X.double(), Y)
        options = {"steps": 14, "shuffle": False, "log_every": 1, "save_every": 5} | settings
        return jobs.fit(model, data=data, optimizer=optimizer, scheduler=make_scheduler(optimizer), **options)

    jobs.crashing(job, at=8)
    return job()


class Doubled(nn.Sequential):
    def forward(self, x):
        return super().forward(x.double())


@pytest.mark.parametrize("name", FUSABLE | OTHERS)
def test_any_optimizer(name):
    make = (FUSABLE | OTHERS)[name]
    expected = Doubled(*jobs.network().double())
    losses = by_hand(expected, make(expected), clip=0.7)
    model, _ = interrupted_fit(make, clip=0.7)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-9, atol=1e-9)
    assert [row["loss"] for row in jobs.rows("run")] == pytest.approx(losses)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_any_scheduler(name):
    expected = Doubled(*jobs.network().double())
    optimizer = optim.AdamW(expected.parameters(), lr=0.01)
    scheduler, rates = SCHEDULERS[name](optimizer), []
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    by_hand(expected, optimizer, scheduler)
    model, _ = interrupted_fit(lambda m: optim.AdamW(m.parameters(), lr=0.01), SCHEDULERS[name])
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-9, atol=1e-9)
    assert [row["lr"] for row in jobs.rows("run")] == rates


@pytest.mark.parametrize("name", FUSABLE)
def test_the_compiled_update_rules_are_torchs(name):
    expected = Doubled(*jobs.network().double())
    model = copy.deepcopy(expected)
    reference, optimizer = FUSABLE[name](expected), FUSABLE[name](model)
    by_hand(expected, reference)
    rule = Rule(optimizer, torch.device("cpu"), Hardware(torch.device("cpu"), "fp32", 0).widest)
    rule.refresh()
    for x, y in batches(14):
        gradients = torch.autograd.grad(F.cross_entropy(model(x), y) * 4, rule.parameters)
        with torch.no_grad():
            rule.apply([gradient * torch.nan for gradient in gradients], None, torch.tensor(False))
            rule.apply(gradients, torch.tensor(0.25), torch.tensor(True))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-9, atol=1e-9)
    moments = [{i: s for i, s in o.state_dict()["state"].items() if s} for o in (optimizer, reference)]
    torch.testing.assert_close(*moments, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("ema", "decay"),
    [
        (0.8, lambda step: 0.8),
        ({"half_life": 40}, lambda step: 0.5 ** (8 / 40)),
        ({"half_life": 40, "rampup": 0.5}, lambda step: 0.5 ** (8 / max(min(40, 0.5 * 8 * step), 1e-9))),
        ({"decay": 0.8, "buffers": "average"}, lambda step: 0.8),
    ],
)
def test_ema(ema, decay):
    expected = jobs.network(norm=True)
    average = copy.deepcopy(expected.state_dict())

    def follow(step):
        for key, value in expected.state_dict().items():
            copied = "num_batches" in key or ("running" in key and "average" not in str(ema))
            average[key] = value.clone() if copied else torch.lerp(value, average[key], decay(step))

    by_hand(expected, optim.SGD(expected.parameters(), lr=0.1), after=follow)
    model = jobs.network(norm=True)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    _, result = jobs.fit(model, data=TensorDataset(X, Y), optimizer=optimizer, steps=14, shuffle=False, ema=ema)
    torch.testing.assert_close(result.ema.state_dict(), average)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("make", [optim.SparseAdam, lambda p: optim.SGD(p, lr=0.1, momentum=0.9)])
def test_sparse_gradients(make):
    tokens = torch.randint(20, (48, 3))
    expected = nn.EmbeddingBag(20, 3, sparse=True)
    start, optimizer = copy.deepcopy(expected), make(expected.parameters())
    for step in range(6):
        optimizer.zero_grad()
        F.cross_entropy(expected(tokens[step * 8 :][:8]), Y[step * 8 :][:8]).backward()
        optimizer.step()
    for steps in (3, 6):
        model = copy.deepcopy(start)
        data = TensorDataset(tokens, Y)
        jobs.fit(model, data=data, optimizer=make(model.parameters()), steps=steps, shuffle=False, micro_batch=3)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_a_gan_with_a_lazy_penalty():
    expected = jobs.gan_state()
    G, D, (d_opt, g_opt) = expected["G"], expected["D"], jobs.gan_optimizers(expected)

    def descend(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def latents(stream, step):
        seeds = [mix(key_for(0, "sample", stream), 16 * step + i) for i in range(16)]
        return keyed.normal(torch.tensor(seeds, dtype=torch.uint64).view(torch.int64), 3)

    for step in range(20):
        real = jobs.GAN_DATA[step % 4 * 16 :][:16].clone().requires_grad_()
        descend(d_opt, F.softplus(-D(real)).mean() + F.softplus(D(G(latents("z", step)))).mean())
        if step % 4 == 0:
            (gradient,) = torch.autograd.grad(D(real).sum(), real, create_graph=True)
            descend(d_opt, 2 * gradient.square().sum(1).mean())
        made = G(latents("z2", step))
        descend(g_opt, F.softplus(-D(made)).mean())
        with torch.no_grad():
            expected["centre"].lerp_(made.mean(0), 0.1)
            for average, parameter in zip(expected["G_ema"].parameters(), G.parameters(), strict=True):
                average.lerp_(parameter, 0.1)

    state, _ = jobs.gan()
    for name in ("G", "D", "G_ema"):
        torch.testing.assert_close(state[name].state_dict(), expected[name].state_dict())
    torch.testing.assert_close(state["centre"], expected["centre"])


def test_logged_values_are_means_over_their_steps_and_include_the_gradient_norm():
    def loss(model, batch):
        logits = model(batch[0])
        return {
            "ce": Mean(F.cross_entropy(logits, batch[1], reduction="none")),
            "size": Mean(logits.square(), weight=0.1),
            "seen": Mean(logits, weight=0),
            "correct": Mean(logits.argmax(1) == batch[1]),
        }

    model = jobs.network()
    jobs.fit(model, loss, TensorDataset(X, Y), optim.SGD(model.parameters(), lr=0), steps=6, shuffle=False)
    norms = []
    for x, y in batches(6):
        total = F.cross_entropy(model(x), y) + 0.1 * model(x).square().mean()
        norms.append(nn.utils.get_total_norm(torch.autograd.grad(total, model.parameters())).item())
    logits = model(X).detach()
    ce, size = F.cross_entropy(logits, Y).item(), logits.square().mean().item()
    expected = {"step": 6, "samples": 48, "lr": 0, "loss": ce + 0.1 * size, "ce": ce, "size": size}
    expected |= {"seen": logits.mean().item(), "correct": (logits.argmax(1) == Y).sum().item() / 48}
    assert jobs.rows("run") == [pytest.approx(expected | {"grad_norm": sum(norms) / 6}, rel=1e-5)]
