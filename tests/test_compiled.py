"""The compiled tiers against the eager one."""

import random
from functools import partial

import jobs
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from onward import Mean, keyed

pytestmark = jobs.needs_compiler


def test_the_whole_step_with_batch_norm_a_schedule_an_ema_and_a_skipped_step():
    def loss(model, batch, step):
        poison = torch.where(step.index == 5, torch.nan, 0)
        noise = keyed.normal(batch[1] + step.index, 4)
        return {"ce": jobs.cross_entropy(model, (batch[0] + poison + 0.1 * noise, batch[1])), "at": step.fraction}

    def job(**settings):
        model = jobs.network(norm=True)
        optimizer = torch.optim.AdamW(
            [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[1:].parameters()}]
        )
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.01], 20)
        ema = {"half_life": 50, "rampup": 0.5}
        jobs.fit(
            model, loss, optimizer=optimizer, scheduler=scheduler, ema=ema, clip=0.5, steps=20, log_every=3, **settings
        )

    job(compile=True)
    job(compile=False, out="eager")
    assert "The step is compiled whole" in jobs.log() and "eagerly" not in jobs.log()
    assert jobs.rows("run")[1]["skipped"] == 1
    jobs.assert_close("run", "eager")

    command = jobs.command("export", "run", "plain.safetensors", "--state", "model")  # pitfall 7
    jobs.network(norm=True).load_state_dict(load_file("plain.safetensors"))
    assert "step 20" in command.stdout


def penalty_by_autograd(state, batch):
    real = batch["real"].detach().requires_grad_()
    (gradient,) = torch.autograd.grad(state["D"](real).sum(), real, create_graph=True)
    return Mean(gradient.square().sum(1), weight=2.0)


def test_a_gan_with_a_lazy_penalty():
    jobs.gan(compile=False, out="eager")
    jobs.crashing(jobs.gan, at=8, compile=True)
    jobs.gan(compile=True)
    assert "Phase r1 is compiled whole" in jobs.log() and "eagerly" not in jobs.log()
    jobs.assert_close("run", "eager")
    jobs.gan(penalty_by_autograd, compile=True, out="autograd")
    jobs.assert_close("autograd", "eager")


def test_split_batches_have_compiled_passes():
    jobs.two_streams(compile=False, out="eager")
    jobs.two_streams(compile=True, micro_batch=3)
    assert "compiled passes and the optimizer apart: the batch is split" in jobs.log()
    jobs.assert_close("run", "eager")


def test_gradient_hooks_and_unusual_optimizers_keep_the_optimizer_apart():
    model = jobs.network()
    before = model[0].weight.detach().clone()
    model[0].weight.register_hook(torch.zeros_like)
    jobs.fit(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), compile=True)
    assert torch.equal(model[0].weight, before) and "gradient hook" in jobs.log()
    for out, compile in (("compiled", True), ("eager", False)):
        model = jobs.network()
        jobs.fit(model, optimizer=torch.optim.RMSprop(model.parameters()), compile=compile, out=out)
    assert "optimizer apart: RMSprop" in jobs.log("compiled")
    jobs.assert_close("compiled", "eager")


def test_compiled_dropout_has_the_right_rate_a_new_mask_each_step_and_its_own_mask_in_the_gradient():
    def loss(model, batch):
        kept = F.dropout(model.weight.expand(64, 1024), 0.25)
        return {"loss": Mean(kept), "dropped": Mean(kept == 0)}

    model = nn.Embedding(1, 1024, _weight=torch.ones(1, 1024))
    jobs.fit(model, loss, optimizer=torch.optim.SGD(model.parameters(), lr=100), steps=1, compile=True, out="one")
    assert (1 - model.weight).sum().item() / 100 == pytest.approx(jobs.rows("one")[0]["loss"], rel=2e-4)
    jobs.fit(model, loss, optimizer=torch.optim.SGD(model.parameters(), lr=0), log_every=1, compile=True)
    dropped = [row["dropped"] for row in jobs.rows("run")]
    assert dropped == pytest.approx([0.25] * 10, abs=0.01) and len(set(dropped)) > 7


def test_embedding_gradients_on_two_threads_repeat_to_the_bit():
    def job(out):
        torch.manual_seed(0)
        model, tokens = nn.Embedding(5, 64), torch.randint(5, (64, 512))
        jobs.fit(
            model, lambda m, b: Mean(m(b).cumsum(2).sin()), tokens, batch_size=32, compile=True, threads=2, out=out
        )

    job("first")
    job("second")
    jobs.assert_identical("first", "second")


def branching(model, batch):
    loss = F.cross_entropy(model(batch[0]), batch[1])
    return loss * 2 if loss > 1 else loss


def counting():
    calls = 0

    def loss(model, batch):
        nonlocal calls
        calls += 1
        return F.cross_entropy(model(batch[0]), batch[1]) * min(1, calls / 5)

    return loss


def by_step(model, batch, step):
    return Mean(model(batch[0]).square()) if step.index < 4 else jobs.cross_entropy(model, batch)


def drawing(model, batch):
    return F.cross_entropy(model(batch[0] * np.random.beta(2, 2)), batch[1]) * random.random()


@pytest.mark.parametrize("make", [lambda: branching, counting, lambda: by_step, lambda: drawing])
def test_a_loss_that_cannot_be_captured_trains_eagerly_and_says_why_once(make):
    jobs.fit(loss=make(), compile=True, log_every=1)
    jobs.fit(loss=make(), compile=False, log_every=1, out="eager")
    jobs.assert_identical("run", "eager")
    assert jobs.log().count("could not be captured") == 1


def test_a_python_value_that_changes_later_is_not_baked_in():
    def job(**settings):
        factor = [1.0]

        def rate(step):
            factor[0] = 1.0 if step.index < 3 else -1.0
            return 1.0

        def loss(model, batch):
            return Mean(model(batch[0]).square(), weight=factor[0])

        jobs.fit(loss=loss, scheduler=rate, log_every=1, save_every=2, **settings)

    job(compile=False, out="eager")
    job(compile=True, out="unbroken")
    assert "Python value that changed" in jobs.log("unbroken")
    jobs.assert_close("unbroken", "eager")
    jobs.crashing(job, at=8, compile=True)
    job(compile=True)
    jobs.assert_identical("run", "unbroken")


def test_a_short_last_batch_runs_eagerly_even_when_a_restart_meets_it_first():
    def job(**settings):
        jobs.fit(data=torch.utils.data.DataLoader(jobs.points(21), 8), compile=True, save_every=2, **settings)

    job(out="unbroken")
    jobs.crashing(job, at=3)
    job()
    jobs.assert_identical("run", "unbroken")
    assert jobs.log("unbroken").count("differs in shape") == 1


def texts(**settings):
    """Each batch is padded to its longest. One has a single token, which the program is not made for."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(1, 9, (n,), generator=generator) for n in (3, 5, 2, 7, 4, 2, 1, 1, 9, 3, 6, 6, 2, 8, 3, 2)]
    pad = partial(nn.utils.rnn.pad_sequence, batch_first=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8), nn.Tanh(), nn.Linear(8, 2))
    given = {"data": rows, "collate": pad, "shuffle": False}
    if settings.pop("loader", False):
        given = {"data": torch.utils.data.DataLoader(rows, 2, collate_fn=pad)}
    loss = settings.pop("loss", lambda model, batch: Mean(model(batch).square().sum(2), mask=batch > 0))
    jobs.fit(model, loss, batch_size=2, steps=14, log_every=1, save_every=2, **given | settings)


@pytest.fixture
def programs(monkeypatch):
    """The inputs' shapes of each graph that is captured. Nothing is lowered, which is what takes time."""
    captured = []

    def lower(graph, inputs, _):
        captured.append([tuple(value.shape) for value in inputs if isinstance(value, torch.Tensor)])
        return graph

    monkeypatch.setattr("onward.engine.lowering.lower", lower)
    return captured


def test_padded_batches_share_one_program_which_a_restart_finds_the_same():
    texts(compile=False, out="eager")
    texts(compile=True, out="unbroken")
    assert "for sizes that vary" in jobs.log("unbroken") and "compiled whole" in jobs.log("unbroken")
    jobs.assert_close("unbroken", "eager")
    jobs.crashing(texts, at=8, compile=True)
    texts(compile=True)
    jobs.assert_identical("run", "unbroken")


def test_a_restart_compiles_for_the_same_example_and_no_size_compiles_again(programs):
    jobs.crashing(texts, at=6, compile=True)
    texts(compile=True)
    assert len(programs) == 2 and programs[0] == programs[1] and (2, 7) in programs[0]


def test_a_data_loader_whose_sizes_vary_is_compiled_twice_at_most(programs):
    texts(compile=True, loader=True)
    texts(compile=False, loader=True, out="eager")
    assert len(programs) == 2 and "for sizes that vary" in jobs.log()
    jobs.assert_close("run", "eager")


def test_a_loss_that_branches_on_a_varying_size_goes_on_eagerly(programs):
    def loss(model, batch):
        return Mean(model(batch).square() if batch.shape[1] < 8 else model(batch).abs())

    texts(compile=True, loss=loss)
    texts(compile=False, loss=loss, out="eager")
    assert len(programs) == 1 and "branches on a size" in jobs.log()
    jobs.assert_close("run", "eager")


def test_ragged_batches_are_not_compiled():
    data = [torch.randn(n, 4) for n in range(1, 40)]
    jobs.fit(loss=lambda model, batch: Mean(model(torch.cat(batch)).square()), data=data, batch_size=20, compile=True)
    assert "ragged lists" in jobs.log()


def test_a_transformers_model_is_captured(programs):
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8))
    jobs.fit(model, lambda m, ids: Mean(m(ids).pooler_output), torch.randint(9, (8, 5)), steps=2, compile=True)
    assert "compiled whole" in jobs.log() and len(programs) == 1


def test_pooling_has_torchs_gradient_with_overlaps_ties_and_odd_sizes():
    def job(**settings):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(1, 3, 1), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 2)
        )
        data = torch.randint(3, (16, 1, 9, 7)).float()
        jobs.fit(model, lambda m, x: Mean(m(x).square()), data, torch.optim.SGD(model.parameters(), 0.1), **settings)

    job(compile=True)
    job(compile=False, out="eager")
    assert "compiled whole" in jobs.log()
    jobs.assert_close("run", "eager")


def test_without_a_compiler_training_is_eager(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert jobs.fit(compile=True)[1].step == 10
    assert "no-such-compiler was not found" in jobs.log()


@pytest.mark.parametrize(
    ("steps", "width", "compiles"), [(100, 4096, False), (20_000, 1, False), (20_000, 4096, True), (60_000, 1, True)]
)
def test_auto_compiles_what_repays_it(programs, steps, width, compiles):
    def loss(model, batch):
        return Mean(model(batch[0])[..., None].repeat(1, 1, 64 * width).sin())

    jobs.crashing(jobs.fit, at=3, loss=loss, steps=steps)
    assert len(programs) == compiles and ("too short" in jobs.log()) != compiles


def test_a_restart_does_not_survey_again(programs, monkeypatch):
    monkeypatch.setattr("onward.engine.tiers.repays", lambda extents, *_: any(e.operations for e in extents))
    jobs.crashing(jobs.fit, at=4, steps=1000, save_every=2)
    jobs.crashing(jobs.fit, at=4, steps=1000, save_every=2)  # which takes one step
    assert len(programs) == 2


def test_a_model_that_the_user_compiled_is_saved_with_plain_keys():  # pitfall 7
    model = jobs.network()
    jobs.fit(torch.compile(model, backend="eager"), ema=0.9, steps=5)
    assert jobs.final_state("run")["weights"]["ema"].keys() == model.state_dict().keys()
    assert jobs.fit(ema=0.9)[1].step == 10


def test_the_survey_counts_through_a_users_own_functions_and_sparse_gradients():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: 2 * x)

    def loss(model, tokens):
        return Mean(torch.utils.checkpoint.checkpoint(torch.sin, Twice.apply(model(tokens)), use_reentrant=True))

    model = nn.Embedding(9, 4, sparse=True)
    jobs.fit(model, loss, torch.arange(9), torch.optim.SGD(model.parameters()), steps=200)
    ((operations, elements, _),) = jobs.last_checkpoint("run").read("training")["tiers"][0]["extents"][""].values()
    assert operations == 5 and elements == 3 * 8 * 4 + 1
