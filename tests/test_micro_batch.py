"""Promise 2: `micro_batch` and `workers` change speed only."""

import itertools
import random

import jobs
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import onward
from onward import Mean, OnwardError, Stream

runs = (f"run{i}" for i in itertools.count())


def gradient_of(loss, data, **settings):
    """With SGD at rate 1, the change of the weights in one step is the gradient."""
    model = jobs.network()
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    jobs.fit(model, loss, data, optimizer, steps=1, batch_size=len(data), out=next(runs), **settings)
    return before - nn.utils.parameters_to_vector(model.parameters()).detach()


def true_gradient(loss):
    model = jobs.network()
    return nn.utils.parameters_to_vector(torch.autograd.grad(loss(model), model.parameters()))


def assert_same_gradient(actual, expected):
    assert (actual - expected).norm() <= 1e-5 * expected.norm() + 1e-7


masks = st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=7, max_size=7).map(torch.tensor)


@given(masks, masks, st.integers(1, 7), st.sampled_from([1, 2, 3]))
def test_uneven_masks_give_the_whole_batchs_gradient(first, second, micro_batch, count):  # pitfall 15
    x = jobs.points(7).tensors[0]

    def loss(model, batch):
        x, first, second = batch
        y = model(x)
        terms = [Mean(y.square(), mask=first), Mean(y.sin(), mask=second & (y > 0), weight=0.3), Mean(y.cos())]
        return dict(zip("abc"[:count], terms, strict=False))

    def whole(model):
        y = model(x)
        terms = [y.square()[first], 0.3 * y.sin()[second & (y > 0)], y.cos().flatten()]
        return sum(term.sum() / max(1, len(term)) for term in terms[:count])

    actual = gradient_of(loss, TensorDataset(x, first, second), micro_batch=micro_batch)
    assert_same_gradient(actual, true_gradient(whole))


@pytest.mark.parametrize("micro_batch", [None, 2, 5])
def test_weights_selections_and_counts_of_ones_own(micro_batch):
    data = jobs.points(12)
    x, y = data.tensors
    weight = torch.tensor([0.2, 1.0, 3.0])

    def loss(model, batch):
        logits = model(batch[0])
        return {
            "weighted": Mean(F.cross_entropy(logits, batch[1], reduction="none"), mask=weight[batch[1]]),
            "selected": Mean(logits[batch[1] == 1].square()),
            "counted": Mean(logits.abs(), count=(batch[1] == 2).sum()),
            "penalty": Mean(model[0].weight.square().sum(), weight=0.01),
        }

    def whole(model):
        logits = model(x)
        own = logits.abs().sum() / (y == 2).sum() + 0.01 * model[0].weight.square().sum()
        return F.cross_entropy(logits, y, weight) + logits[y == 1].square().mean() + own

    assert_same_gradient(gradient_of(loss, data, micro_batch=micro_batch), true_gradient(whole))


@pytest.mark.parametrize(
    ("terms", "micro_batch", "passes"),
    [(["masked", "plain"], None, 1), (["masked"], 4, 3), (["plain", "wide"], 5, 3), (["masked", "plain"], 4, 6)],
)
def test_a_counting_pass_is_made_only_when_needed(terms, micro_batch, passes):
    calls = []

    def loss(model, batch):
        calls.append(1)
        y = model(batch[0])
        every = {"masked": Mean(y, mask=y > 0), "plain": Mean(y.sum(1)), "wide": Mean(y.square())}
        return {name: every[name] for name in terms}

    gradient_of(loss, jobs.points(12), micro_batch=micro_batch)
    assert len(calls) == passes


def test_a_counting_pass_leaves_no_trace_in_buffers_and_repeats_the_dropout():
    outputs = []

    def loss(model, batch):
        outputs.append(y := model(batch[0]))
        return {"a": Mean(y, mask=y > 0), "b": Mean(y.square())}

    model, _ = jobs.fit(jobs.network(dropout=0.5, norm=True), loss, steps=1, micro_batch=4)
    assert model[1].num_batches_tracked == 2
    assert torch.equal(torch.cat(outputs[:2]), torch.cat(outputs[2:]))


def test_a_plain_scalar_is_split_only_on_request_and_then_weighted_by_samples():
    data, sizes = jobs.points(10), []

    def loss(model, batch):
        sizes.append(len(batch[0]))
        return F.cross_entropy(model(batch[0]), batch[1])

    assert_same_gradient(gradient_of(loss, data, micro_batch=4), gradient_of(loss, data))
    assert sizes == [3, 3, 4, 10]


def test_a_mean_of_nothing_is_zero_and_ignores_what_is_masked():
    def loss(model, batch):
        y = model(batch[0])
        return Mean(y + torch.nan, mask=torch.zeros_like(y, dtype=torch.bool))

    assert not gradient_of(loss, jobs.points(6), micro_batch=2).any()


@pytest.mark.parametrize(
    ("job", "micro_batch"), [(jobs.gan, 4), (jobs.gan, 12), (jobs.two_streams, 2), (jobs.two_streams, 4)]
)
def test_whole_runs_agree(job, micro_batch):  # pitfall 16: schedules and the EMA advance once a step
    job(out="whole")
    job(out="split", micro_batch=micro_batch)
    jobs.assert_close("split", "whole")


def test_micro_batch_and_workers_may_change_between_restarts():
    jobs.two_streams(out="whole")
    jobs.crashing(jobs.two_streams, at=13, micro_batch=2, workers=2)
    jobs.two_streams(micro_batch=3)
    jobs.assert_close("run", "whole")


def test_a_collate_function_pads_and_draws_for_the_whole_batch():
    data = [torch.randn(length, 4) for length in (1, 5, 2, 7, 3, 3)]

    def collate(samples):
        return {"x": pad_sequence(samples, batch_first=True) * random.random(), "names": ["a"] * len(samples)}

    def loss(model, batch):
        assert len(batch["names"]) == len(batch["x"])
        return Mean(model(batch["x"]).square())

    assert_same_gradient(
        gradient_of(loss, data, collate=collate, micro_batch=2), gradient_of(loss, data, collate=collate)
    )


def test_a_batch_that_cannot_be_sliced_is_collated_in_pieces():
    data = [torch.randn(length, 4) for length in (1, 5, 2, 7, 3, 3)]

    def loss(model, batch):
        return Mean(model(batch).square())

    expected = true_gradient(lambda model: model(torch.cat(data)).square().mean())
    assert_same_gradient(gradient_of(loss, data, collate=torch.cat, micro_batch=2), expected)
    with pytest.raises(OnwardError, match="cannot be sliced"):
        jobs.fit(loss=loss, data=DataLoader(data, 6, collate_fn=torch.cat), batch_size=6, micro_batch=2)


def test_groups_are_never_split():  # pitfall 31
    sizes = []

    def loss(model, batch):
        sizes.append(len(batch[0]))
        return jobs.cross_entropy(model, batch)

    jobs.fit(loss=loss, data=Stream(jobs.points(), group=4), batch_size=20, micro_batch=8, steps=1)
    assert sizes == [4, 8, 8]
    with pytest.raises(OnwardError, match="batch_size is 18.*multiple of 4"):
        jobs.fit(data=Stream(jobs.points(), group=4), batch_size=18)
    with pytest.raises(OnwardError, match="micro_batch is 6.*multiple of 4"):
        jobs.fit(data=Stream(jobs.points(), group=4), batch_size=20, micro_batch=6)


def test_a_mask_of_the_wrong_shape_is_refused():
    with pytest.raises(OnwardError, match=r"\(4,\) for values of shape \(4, 4\)"):
        onward.Mean(torch.ones(4, 4), mask=torch.ones(4, dtype=torch.bool))


def test_time_first_batches_are_not_sliced_along_time_when_they_happen_to_be_square():
    data = [torch.randn(length, 4) for length in (4, 4, 2, 3)]

    def loss(model, batch):
        return Mean(model(batch.sum(0)).square())

    expected = gradient_of(loss, data, collate=pad_sequence)
    assert_same_gradient(gradient_of(loss, data, collate=pad_sequence, micro_batch=2), expected)


def test_a_loss_may_change_its_batch():
    def loss(model, batch):
        y = model(batch.pop("x").mul_(3))
        return {"a": Mean(y, mask=y > 0), "b": Mean(y.square(), mask=y < 0)}

    data = [{"x": x} for x, _ in jobs.points(6)]
    assert_same_gradient(gradient_of(loss, data, micro_batch=2), gradient_of(loss, data))
