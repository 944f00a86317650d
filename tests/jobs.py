"""Small training jobs, and ways to run and compare them."""

import copy
import json
import multiprocessing
import random
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset
from typer.testing import CliRunner

import onward
from onward import Eval, Mean, Phase, Seeds, Stage, Stream, Update, keyed
from onward.cli import app
from onward.engine.hardware import Hardware
from onward.engine.step import Stepper
from onward.run.checkpoint import checkpoints_in
from onward.sweep import local, trial

# Real processes, forked from one that has already imported torch, so that starting one takes no time.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["onward.short", "pytest", "torch._dynamo", "onward.cluster.shards", "torch._inductor.compile_fx"]
)


needs_compiler = pytest.mark.skipif(
    Hardware(torch.device("cpu"), "fp32", 0).why_not_compile(True) is not None, reason="needs a C++ compiler"
)


def points(count=50, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=generator)
    return TensorDataset(x, (x[:, 0] > 0).long() + (x[:, 1] > 0).long())


def network(dropout=0.0, norm=False, seed=0):
    torch.manual_seed(seed)
    middle = [nn.BatchNorm1d(16)] * norm + [nn.Tanh()] + [nn.Dropout(dropout)] * bool(dropout)
    return nn.Sequential(nn.Linear(4, 16, bias=not norm), *middle, nn.Linear(16, 3))


def cross_entropy(model, batch):
    x, y = batch
    return Mean(F.cross_entropy(model(x), y, reduction="none"))


class Augmented(Dataset):
    """Draws from all three global generators."""

    def __init__(self, count=50):
        self.x, self.y = points(count).tensors

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(4) + torch.from_numpy(np.random.randn(4)).float() + random.gauss(0, 1)
        return self.x[index] + 0.1 * noise, self.y[index]


def fit(model=None, loss=cross_entropy, data=None, optimizer=None, lr=0.01, **settings):
    """`onward.fit` with small defaults. Returns the model and the result."""
    model = network() if model is None else model
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=lr)
    length = {} if {"epochs", "samples"} & settings.keys() else {"steps": 10}
    settings = length | {"batch_size": 8, "out": "run", "device": "cpu"} | settings
    return model, onward.fit(model, loss, points() if data is None else data, optimizer, **settings)


def classifier(**settings):
    """Everything that has state at once: dropout, batch norm, augmentation, a scheduler, an EMA and a best score."""
    model = network(dropout=0.2, norm=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
    defaults = {
        "steps": 40,
        "log_every": 4,
        "eval_every": 15,
        "save_every": 7,
        "clip": 1.0,
        "validation": Augmented(21),
    }
    ema = {"half_life": 200, "rampup": 0.3}
    return fit(model, data=Augmented(), optimizer=optimizer, scheduler=scheduler, ema=ema, **defaults | settings)


def convolutional(make=torch.optim.AdamW, **settings):
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(16, 3),
    )
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    data = TensorDataset(torch.randn(30, 3, 4, 4), torch.arange(30) % 3)
    return fit(model, data=data, optimizer=make(model.parameters()), save_every=5, **settings)


def fake(state, seeds):
    return state["G"](keyed.normal(seeds, 3))


def d_loss(state, batch):
    real, made = state["D"](batch["real"]), state["D"](fake(state, batch["z"]).detach())
    return {"real": Mean(F.softplus(-real)), "fake": Mean(F.softplus(made)), "sign": Mean(real.sign(), weight=0)}


def r1(state, batch):
    gradient = torch.func.grad(lambda x: state["D"](x).sum())(batch["real"])
    return Mean(gradient.square().sum(1), weight=2.0)


def g_loss(state, batch):
    made = fake(state, batch["z2"])
    return {"adversarial": Mean(F.softplus(-state["D"](made))), "centre": Mean(made, keep=1)}


def follow_centre(state, means, step):
    state["centre"].lerp_(means["g_loss/centre"], 0.1)


def gan_state():
    torch.manual_seed(0)
    G = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2))
    D = nn.Sequential(nn.Linear(2, 16), nn.Softplus(), nn.Linear(16, 1))
    return {"G": G, "D": D, "G_ema": copy.deepcopy(G), "centre": torch.zeros(2)}


def gan_optimizers(state):
    return [torch.optim.Adam(state[name].parameters(), lr=0.01, betas=(0.0, 0.99)) for name in "DG"]


GAN_DATA = torch.randn(64, 2, generator=torch.Generator().manual_seed(1)) * 0.3 + torch.tensor([2.0, -1.0])


def gan(penalty=r1, **settings):
    """Two optimizers, a lazy gradient penalty, an EMA and a running statistic."""
    state = gan_state()
    d_opt, g_opt = gan_optimizers(state)
    stage = Stage(
        state=state,
        data={"real": Stream(GAN_DATA, group=4, shuffle=False), "z": Stream(Seeds()), "z2": Stream(Seeds())},
        phases=[Phase(d_loss, d_opt), Phase(penalty, d_opt, every=4, name="r1"), Phase(g_loss, g_opt)],
        updates=[onward.ema(state["G"], state["G_ema"], decay=0.9), Update(follow_centre)],
    )
    defaults = {"steps": 20, "batch_size": 16, "log_every": 3, "save_every": 5, "out": "run", "device": "cpu"}
    return state, onward.train(stage, **defaults | settings)


def consistency(state, batch, step):
    """Both denominators depend on the forward pass, and they differ."""
    (x, y), (u, _) = batch["labelled"], batch["unlabelled"]
    losses = F.cross_entropy(state["model"](x), y, reduction="none")
    target = state["model"](u).detach().softmax(1)
    agreement = F.cross_entropy(state["model"](u * 1.1), target, reduction="none")
    return {
        "labelled": Mean(losses, mask=(-losses).exp() <= step["threshold"]),
        "unlabelled": Mean(agreement, mask=target.amax(1) > 0.42, weight=0.5),
    }


def accuracy(state, batch):
    return {"accuracy": Mean(state["model"](batch[0]).argmax(1) == batch[1])}


def two_streams(**settings):
    model = network()
    stage = Stage(
        state={"model": model},
        data={"labelled": Stream(points(20), 6), "unlabelled": Stream(Augmented(200), 18)},
        phases=[Phase(consistency, torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9))],
        schedules={"threshold": lambda step: 0.35 + step.index / 100},
        evals=[Eval(accuracy, Stream(points(30, seed=2)), every=10, best="max")],
    )
    defaults = {"steps": 20, "log_every": 3, "save_every": 5, "out": "run", "device": "cpu"}
    return model, onward.train(stage, **defaults | settings)


def rows(run):
    """The logged values, timings aside."""
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if not key.startswith("time/")} for line in lines]


def log(run="run"):
    return Path(run, "log.txt").read_text()


def last_checkpoint(run):
    return next(iter(checkpoints_in(Path(run)).values()))


def final_state(run):
    checkpoint = last_checkpoint(run)
    slots = {name: driver["slots"] for name, driver in checkpoint.read("training")["drivers"].items()}
    return {"weights": checkpoint.read("weights"), "optimizers": slots}


def assert_identical(run, other):
    torch.testing.assert_close(final_state(run), final_state(other), rtol=0, atol=0)
    assert rows(run) == rows(other)
    assert last_checkpoint(run).meta["best"] == last_checkpoint(other).meta["best"]


def assert_close(run, other, tolerance=1e-5):
    torch.testing.assert_close(
        final_state(run)["weights"], final_state(other)["weights"], rtol=tolerance, atol=tolerance
    )
    torch.testing.assert_close(rows(run), rows(other), rtol=10 * tolerance, atol=tolerance)


class Crash(Exception):
    pass


def crashing(job, /, at, **settings):
    """Run a job that fails as it is about to take step number `at`, without its code being any different."""
    take = Stepper.take

    def take_or_crash(self, pieces, index, *rest):
        if index + 1 == at:
            raise Crash
        take(self, pieces, index, *rest)

    with mock.patch.object(Stepper, "take", take_or_crash):
        try:
            job(**settings)
        except Crash:
            return
    raise AssertionError(f"the job never reached step {at}")


def cli(line):
    """Run `onward` in this process, and return what it prints."""
    done = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def command(*arguments, fails=False):
    """Run `onward` in a process of its own."""
    done = subprocess.run([sys.executable, "-m", "onward", *map(str, arguments)], capture_output=True, text=True)
    assert (done.returncode != 0) == fails, done.stderr
    assert "Traceback" not in done.stderr
    return done


def reference(recipe, kind):
    """Runs a test on each of a recipe's reference cases of this kind, as `given` and `expected`."""
    cases = json.loads((Path(__file__).parent / recipe / "reference.json").read_text())["cases"]
    chosen = [pytest.param(case["inputs"], case["expected"], id=case["id"]) for case in cases if case["kind"] == kind]
    assert chosen
    return pytest.mark.parametrize(("given", "expected"), chosen)


def refused(line, message):
    with pytest.raises(onward.OnwardError, match=message):
        cli(line)


def commands(lines):
    for line in lines:
        cli(line)


class TrialHere:
    """A run of a sweep, in this process, where it starts in no time."""

    def __init__(self, sweep, chosen, *_):
        self.stdin, self.returncode = None, 0
        try:
            trial.run(sweep, *chosen)
        except Exception as error:
            self.returncode = 1
            local._output(sweep, chosen).write_text(f"Error: {error}")

    def poll(self):
        return self.returncode

    wait = poll

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass
