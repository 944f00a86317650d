"""What the loss is fed, from every kind of data set."""

import random

import jobs
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from onward import Mean, OnwardError


def fed(data, **settings):
    batches = []

    def loss(model, batch):
        batches.append(batch)
        return Mean(model[0].weight.square())

    jobs.fit(loss=loss, data=data, **settings)
    return batches


class Draws(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()], dtype=torch.float64)


def test_draws_differ_between_samples_epochs_and_generators_but_not_with_workers():  # pitfall 8
    draws = torch.cat(fed(Draws(), steps=5, out="a"))
    assert draws[:, 1:].round(decimals=6).unique().numel() == 40 * 3
    assert torch.equal(draws, torch.cat(fed(Draws(), steps=5, workers=2, out="b")))
    assert torch.equal(draws, torch.cat(fed(Draws(), steps=8, batch_size=5, micro_batch=2, out="c")))
    assert not torch.equal(draws, torch.cat(fed(Draws(), steps=5, seed=1, out="d")))
    passes = draws[:, 0].view(4, 10).long().tolist()
    assert all(sorted(indices) == list(range(10)) for indices in passes) and len(set(map(tuple, passes))) == 4


class Reducing(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.randn(300_000).sum()


def test_a_large_sum_in_a_transform_rounds_the_same_with_and_without_workers():
    alone, helped = (fed(Reducing(), steps=1, threads=2, workers=n, out=str(n))[0] for n in (0, 2))
    assert torch.equal(alone, helped)


def test_tensors_are_indexed_in_the_order_of_any_other_data_set():
    values, chosen = torch.arange(30), list(range(29, 5, -2))
    expected = torch.cat(fed([values[i] for i in chosen], out="list"))
    assert torch.equal(expected, torch.cat(fed(Subset(values, chosen), out="tensor")))
    nested = Subset(Subset(TensorDataset(values), range(29, -1, -1)), range(0, 24, 2))
    assert torch.equal(expected, torch.cat([batch[0] for batch in fed(nested, out="subset")]))


def test_sample_weights():
    seen = torch.cat(fed(torch.arange(3), sample_weights=[0, 1, 4], batch_size=500))
    assert (seen.bincount() / 5000).tolist() == pytest.approx([0, 0.2, 0.8], abs=0.02)


@pytest.mark.parametrize(("length", "steps"), [({"epochs": 4}, 25), ({"epochs": 0.5}, 4), ({"samples": 17}, 3)])
def test_lengths(length, steps):
    assert [len(batch) for batch in fed(torch.arange(50), **length)] == [8] * steps


class Counting(IterableDataset):
    def __iter__(self):
        return ((x + 0.1 * torch.randn(4) + random.random(), y) for x, y in jobs.points(21))


class Stateful(IterableDataset):
    def __init__(self):
        self.position = 0
        self.read = []

    def __iter__(self):
        while self.position < 21:
            self.position += 1
            self.read.append(self.position)
            x, y = jobs.points(21)[self.position - 1]
            yield x + 0.1 * torch.randn(4), y
        self.position = 0

    def state_dict(self):
        return {"position": self.position, "extra": np.arange(3, dtype="uint32")}

    def load_state_dict(self, state):
        self.position = state["position"]


SEQUENTIAL = {
    "iterable": Counting,
    "stateful": Stateful,
    "loader": lambda: DataLoader(jobs.Augmented(21), 8, shuffle=True),
    "loader with workers": lambda: DataLoader(jobs.Augmented(21), 8, shuffle=True, num_workers=2),
    "loader with generator": lambda: DataLoader(jobs.points(21), 8, True, generator=torch.Generator().manual_seed(3)),
    "loader of an iterable": lambda: DataLoader(Counting(), 8),
}


@pytest.mark.parametrize("save_every", [3, 7])
@pytest.mark.parametrize("kind", SEQUENTIAL)
def test_iterables_and_loaders_resume_exactly(kind, save_every):
    def job(**settings):
        jobs.fit(data=SEQUENTIAL[kind](), steps=14, save_every=save_every, micro_batch=4, **settings)

    job(out="unbroken")
    jobs.crashing(job, at=8)
    job()
    jobs.assert_identical("run", "unbroken")
    assert jobs.log("unbroken").count("state_dict" if kind == "stateful" else "reading its current pass again") == 1


def test_a_state_dict_spares_the_replay():
    jobs.fit(data=Stateful(), steps=2)
    jobs.fit(data=(data := Stateful()), steps=3)
    assert data.read == [17, 18, 19, 20, 21, 1, 2, 3]


def test_a_loaders_epochs_and_batches_are_its_own():
    assert [len(batch) for batch in fed(DataLoader(torch.arange(10), 4), batch_size=None, epochs=2)] == [4, 4, 2] * 2


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (lambda: [], {}, "is empty"),
        (lambda: "data/train", {}, "got a str"),
        (lambda: iter(jobs.points(10)), {}, "nothing on pass 2"),
        (Counting, {"epochs": 2}, "has no length"),
        (Counting, {"sample_weights": [1]}, "map-style"),
        (lambda: DataLoader(jobs.points(), 4), {}, "DataLoader's is 4"),
        (jobs.points, {"batch_size": None}, "Set batch_size"),
        (jobs.points, {"steps": None}, "Set steps, samples or epochs"),
    ],
)
def test_unusable_data_is_explained(data, settings, message):
    with pytest.raises(OnwardError, match=message):
        jobs.fit(data=data(), **settings)


class Broken(jobs.Augmented):
    def __getitem__(self, index):
        return [][0] if index == 7 else super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_sets_error_is_not_swallowed_and_names_the_sample(workers):
    with pytest.raises(IndexError, match="sample 7 of the stream"):
        jobs.fit(data=Broken(), workers=workers)
