"""Batches of one size of sample, under a budget."""

import jobs
import numpy as np
import pytest
import ranks
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import onward
from onward import Buckets, Mean, OnwardError, Stream
from onward.data.order import BudgetOrder

LENGTHS = [2 + number * 7 % 13 for number in range(30)]


class Sentences(torch.utils.data.Dataset):
    def __init__(self, buckets):
        self.padded = buckets.shapes.tolist()

    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        length = LENGTHS[index]
        return F.pad(torch.randn(length, 4), (0, 0, 0, self.padded[index] - length)), length


def loss(model, batch):
    x, lengths = batch
    return Mean((model(x) - x[..., :3]).square().sum(2), torch.arange(x.shape[1]) < lengths[:, None])


def job(budget=30, step=5, **settings):
    buckets, model = Buckets(LENGTHS, step, budget), jobs.network()
    defaults = {"epochs": 2, "log_every": 1, "save_every": 4, "batch_size": None, "ema": {"half_life": 20}}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return jobs.fit(model, loss, Stream(Sentences(buckets), 4, buckets=buckets), optimizer, **defaults | settings)


@jobs.reference("tables", "buckets")
def test_the_buckets_of_split_embed_and_merge(given, expected):
    sizes = np.array(given["samples"])
    buckets = Buckets(
        sizes[:, :2], given["steps"][:2], given["max_pixels"], kinds=(sizes[:, 2] - sizes[:, 2].min()) // 50
    )
    found = [
        {"samples": np.flatnonzero(buckets.numbers == number).tolist(), "batch_size": size}
        for number, size in enumerate(buckets.batch_sizes(given["max_batch"]).tolist())
    ]
    kept = [bucket for bucket in found if not set(bucket["samples"]) <= set(expected["over_budget"])]
    assert sorted(kept, key=str) == sorted(expected["buckets"], key=str)
    assert len(BudgetOrder(0, buckets, len(sizes), 8, True).lengths) == expected["batches"] + len(
        expected["over_budget"]
    )


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=1, max_size=40), st.integers(1, 6), st.data()
)
def test_a_pass_has_each_sample_once_in_batches_of_one_shape_within_the_budget(sizes, most, data):
    buckets = Buckets(sizes, data.draw(st.integers(1, 30)), budget := data.draw(st.integers(1, 2000)))
    order, passes, shapes = BudgetOrder(3, buckets, len(sizes), most, True), data.draw(st.integers(0, 10**7)), set()
    starts = range(passes * len(order.lengths) * most, (passes + 1) * len(order.lengths) * most, most)
    batches = [order.indices(start, start + most) for start in starts]
    assert sorted(np.concatenate(batches)) == list(range(len(sizes))) and (buckets.shapes >= sizes).all()
    for start, batch in zip(starts, batches, strict=True):
        (shape,) = {tuple(shape) for shape in buckets.shapes[batch]}
        assert len(batch) == 1 or len(batch) * np.prod(shape) <= budget
        assert len(batch) == order.samples_before(start + most) - order.samples_before(start) <= most
        shapes.add((len(batch), shape))
    assert len(shapes) == order.shape_count


def test_each_pass_has_other_batches():
    order = BudgetOrder(3, Buckets(LENGTHS, 5, 30), 30, 4, True)
    count = len(order.lengths)
    batches = [frozenset(order.indices(4 * number, 4 * number + 4)) for number in range(2 * count)]
    assert set(batches[:count]) != set(batches[count:])


def test_lengths_count_real_samples_and_a_run_resumes_exactly():
    job(out="unbroken")
    counts = np.diff([0, *(row["samples"] for row in jobs.rows("unbroken"))])
    assert counts.sum() == 60 and len(set(counts)) > 1
    jobs.crashing(job, at=7)
    with pytest.raises(OnwardError, match="buckets: changed"):
        job(budget=31)
    job(workers=2)
    jobs.assert_identical("run", "unbroken")
    assert job(epochs=None, samples=17, out="short")[1].step == counts.cumsum().searchsorted(17) + 1


def test_pieces_and_processes_change_nothing_though_some_get_no_sample():
    job(out="whole")
    job(micro_batch=1, out="pieces")
    ranks.run(3, job, out="three")
    jobs.assert_close("pieces", "whole")
    jobs.assert_close("three", "whole")


@jobs.needs_compiler
def test_each_shape_is_captured_and_a_resumed_run_is_the_same(monkeypatch):
    monkeypatch.setattr("onward.engine.lowering.lower", lambda graph, *_: graph)
    settings = {"step": 7, "budget": 28, "ema": None, "epochs": 1}
    job(**settings, out="eager")
    job(**settings, compile=True, out="unbroken")
    assert "compiled whole" in jobs.log("unbroken") and "eagerly" not in jobs.log("unbroken")
    jobs.assert_close("unbroken", "eager")
    jobs.crashing(job, at=6, compile=True, **settings)
    job(**settings, compile=True)
    jobs.assert_identical("run", "unbroken")


def test_what_cannot_work_is_refused():
    for arguments in ([[1, 2], [3]], 1, 9), ([0, 1], 1, 9), ([1.5], 1, 9), ([], 1, 9), ([1], [1, 2], 9), ([1], 1, 0):
        with pytest.raises(OnwardError, match="Buckets: "):
            Buckets(*arguments)
    buckets, model = Buckets(LENGTHS, 5, 30), jobs.network()
    phases, data = [onward.Phase(loss, torch.optim.SGD(model.parameters()))], Sentences(buckets)
    for streams, message in (
        (Stream(data, buckets=buckets, group=2), "cannot have groups"),
        ({"a": Stream(data, buckets=buckets), "b": Stream(data)}, "only one"),
        (Stream(jobs.points(), buckets=buckets), "30 sizes.*50 samples"),
    ):
        with pytest.raises(OnwardError, match=message):
            onward.train(onward.Stage(state={"model": model}, data=streams, phases=phases), steps=1, batch_size=4)
