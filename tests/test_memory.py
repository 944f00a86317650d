"""Running out of memory, and `recompute`."""

import json
import random
from pathlib import Path

import jobs
import numpy as np
import pytest
import ranks
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from onward import Mean, OnwardError, Stream
from onward.engine.step import Stepper


def exhaust(*_):
    torch.empty(2**60, dtype=torch.uint8)  # the real allocator's real error


def hungry(fits=99, where="forward", culprit=0, start=3, **settings):
    """From a given step on, passes with more than `fits` samples fail on one process, after they change the buffers."""
    linear, take, steps = F.linear, Stepper.take, []

    def counted(stepper, pieces, index, meter):
        steps.append(index)
        take(stepper, pieces, index, meter)

    def scarce(x, weight, bias=None):
        y = linear(x, weight, bias)
        if len(weight) == 3 and len(x) > fits and steps[-1] >= start and ranks.rank() == culprit:
            exhaust() if where == "forward" else y.requires_grad and y.register_hook(exhaust)
        return y

    job = settings.pop("job", jobs.two_streams)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "linear", scarce)
        patch.setattr(Stepper, "take", counted)
        return job(log_every=1, **settings)


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("count", [1, 2])
def test_the_same_batch_is_retried_in_smaller_pieces(count, where):  # pitfall 14
    hungry(out="roomy")
    ranks.run(count, hungry, fits=6, where=where, culprit=count - 1, workers=2 - count)
    jobs.assert_close("run", "roomy")
    assert jobs.log().count("Out of memory in step 4") == jobs.log().count("Out of memory") == 1


def test_a_retry_restores_buffers_and_draws_and_the_size_is_remembered():
    jobs.classifier(micro_batch=4, log_every=1, out="asked")
    jobs.crashing(hungry, at=3, fits=4, start=0, job=jobs.classifier)
    assert json.loads(Path("run/memory.json").read_text())["micro_batch"] == {"": 4}
    jobs.classifier(log_every=1, out="run")
    assert "Passes take at most 4 samples" in jobs.log()
    torch.testing.assert_close(jobs.final_state("run"), jobs.final_state("asked"), rtol=0, atol=0)
    Path("run").rename("remembered")
    hungry(fits=4, start=0, job=jobs.classifier)
    torch.testing.assert_close(jobs.final_state("run"), jobs.final_state("asked"), rtol=0, atol=0)


def test_no_sample_of_a_loader_or_of_an_evaluation_is_lost():
    def job(**settings):
        jobs.fit(data=DataLoader(jobs.Augmented(21), 8, shuffle=True), validation=jobs.points(21), **settings)

    hungry(job=job, out="roomy")
    hungry(job=job, fits=2)
    jobs.assert_close("run", "roomy")


def synchronised(**settings):
    model = nn.Sequential(*jobs.network(norm=True), nn.BatchNorm1d(3))
    jobs.fit(model, sync_batch_norm=True, **settings)
    torch.save(model.state_dict(), f"{ranks.rank()}.pt")


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_others_are_not_left_waiting_inside_a_synchronised_batch_norm(where):
    ranks.run(2, hungry, job=synchronised, micro_batch=2, out="asked")
    ranks.run(2, hungry, job=synchronised, fits=2, start=0, where=where, culprit=1)
    jobs.assert_identical("run", "asked")


def test_a_sharded_run_stops_clearly():  # pitfall 14
    assert all("smaller micro_batch" in text for text in ranks.fail(2, hungry, fits=6, culprit=1, shard=True))
    ranks.run(2, hungry, fits=6, culprit=1, shard=True)
    hungry(out="roomy")
    jobs.assert_close("run", "roomy")


@jobs.needs_compiler
def test_the_compiled_step_is_retried_too():
    @torch.library.custom_op("tests::scarce", mutates_args=())
    def scarce(x: torch.Tensor) -> torch.Tensor:
        return exhaust() if len(x) > 4 else x.clone()

    scarce.register_fake(torch.empty_like)
    jobs.fit(out="roomy")
    jobs.fit(loss=lambda model, batch: jobs.cross_entropy(model, (scarce(batch[0]), batch[1])), compile=True)
    jobs.assert_close("run", "roomy")
    assert "compiled passes" in jobs.log()


def test_a_group_that_cannot_fit_is_an_error():
    with pytest.raises(OnwardError, match=r"Out of memory with 4 sample.*recompute=true"):
        hungry(job=jobs.fit, data=Stream(jobs.points(), group=4), fits=3)


def test_a_plain_scalar_is_not_split_unasked():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    with pytest.raises(OnwardError, match="onward.Mean.*micro_batch"):
        hungry(job=jobs.fit, loss=loss, fits=4)
    assert not Path("run/memory.json").exists()
    assert hungry(job=jobs.fit, loss=loss, fits=2, micro_batch=4)[1].step == 10


def test_no_other_error_is_taken_for_a_lack_of_memory():  # pitfall 14
    def loss(model, batch):
        raise RuntimeError("the cache is out of memory")

    with pytest.raises(RuntimeError, match="the cache"):
        jobs.fit(loss=loss)


def deep(flat, dropout=0.2):
    torch.manual_seed(0)
    normed = nn.utils.parametrizations.spectral_norm
    blocks = [
        [normed(nn.Linear(n, 32, bias=False)), nn.BatchNorm1d(32), nn.ReLU(True), nn.Dropout(dropout)]
        for n in (4, *[32] * 8)
    ]
    layers = [layer for block in blocks for layer in block] if flat else [nn.Sequential(*block) for block in blocks]
    if flat:
        layers = [nn.Linear(m.in_features, 32) if isinstance(m, nn.Linear) else m for m in layers]
    return nn.Sequential(*layers, nn.Linear(32, 3))


@pytest.mark.parametrize("flat", [False, True])
def test_recompute_keeps_fewer_activations_and_changes_nothing_else(flat):
    def job(**settings):
        kept = []

        def loss(model, batch):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
                return jobs.cross_entropy(model, batch)

        model, _ = jobs.fit(deep(flat), loss, batch_size=32, **settings)
        assert not any("forward" in vars(layer) for layer in model.modules())
        return sum(kept)

    assert job(recompute=True) < job(out="plain") / 4
    jobs.assert_identical("run", "plain")


@jobs.needs_compiler
def test_recompute_compiles():
    def job(**settings):
        model = nn.Sequential(jobs.network(norm=True), nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
        jobs.fit(model, lambda m, b: Mean(m(b[0]).square()), **settings)

    job(out="plain")
    job(recompute=True, compile=True)
    jobs.assert_close("run", "plain")
    assert "compiled whole" in jobs.log()


class Dense(nn.Linear):
    def __init__(self, inputs):
        super().__init__(inputs, 3)
        self.activation = nn.Tanh()

    def forward(self, features):
        return self.activation(super().forward(torch.cat(features, 1)) * random.random() * np.random.rand())


def test_recompute_replays_pythons_draws_and_a_list_that_grew():
    def loss(blocks, batch):
        features = [batch[0]]
        for block in blocks:
            features.append(block(features=features))
        return Mean(features[-1].square())

    for out, recompute in (("plain", False), ("run", True)):
        torch.manual_seed(0)
        jobs.fit(nn.ModuleList([Dense(4), Dense(7), Dense(10)]), loss, recompute=recompute, out=out)
    jobs.assert_identical("run", "plain")
