"""Promise 2: the number of processes changes speed only."""

import os
import random
from pathlib import Path

import jobs
import pytest
import ranks
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from onward import Mean, OnwardError, Sum


@pytest.mark.parametrize(
    ("job", "count", "settings"),
    [
        (jobs.two_streams, 2, {}),
        (jobs.two_streams, 4, {"micro_batch": 1}),
        (jobs.gan, 3, {}),
        (jobs.gan, 2, {"micro_batch": 4}),
        (jobs.gan, 5, {}),  # four groups, so one process has no samples
        (jobs.fit, 3, {"micro_batch": 2}),
    ],
)
def test_several_processes_train_as_one_does(job, count, settings):  # pitfalls 15 and 16
    job(out="one")
    ranks.run(count, job, **settings)
    jobs.assert_close("run", "one")


def test_a_run_continues_on_any_number_of_processes():  # pitfall 3
    jobs.two_streams(out="one")
    ranks.crash(2, jobs.two_streams, at=7, workers=1)
    jobs.crashing(jobs.two_streams, at=12)
    ranks.run(3, jobs.two_streams)
    jobs.assert_close("run", "one")
    assert [jobs.log().count(f"processes={count}") for count in (1, 2, 3)] == [1, 1, 1]


@pytest.mark.parametrize("settings", [{}, pytest.param({"compile": True}, marks=jobs.needs_compiler)])
def test_resuming_on_the_same_number_is_exact(settings):
    count = 2 if settings else 3
    ranks.run(count, jobs.classifier, out="unbroken", **settings)
    ranks.crash(count, jobs.classifier, at=19, **settings)
    ranks.run(count, jobs.classifier, **settings)
    jobs.assert_identical("run", "unbroken")
    assert ("compiled passes" in jobs.log()) == bool(settings)


def scored(size, loader):
    data = jobs.points(size, seed=3)

    def metrics(model, batch):
        return {"ce": jobs.cross_entropy(model, batch), "seen": Sum(torch.tensor(len(batch[0]))), "x": batch[0]}

    def reduce(gathered):
        return gathered | {"x": torch.equal(gathered["x"], data.tensors[0])}

    validation = DataLoader(data, 4) if loader else data
    _, result = jobs.fit(
        validation=validation, metrics=metrics, reduce=reduce, out=f"run{os.environ.get('WORLD_SIZE', 1)}"
    )
    assert (result.metrics["val/seen"], result.metrics["val/x"]) == (size, 1)


@pytest.mark.parametrize(("size", "loader"), [(21, False), (21, True), (3, False)])
def test_evaluation_counts_each_sample_once(size, loader):  # pitfall 9
    scored(size, loader)
    ranks.run(4, scored, size=size, loader=loader)
    jobs.assert_close("run4", "run1")


def unseeded():
    model = nn.Sequential(nn.Linear(4, 3))
    nn.init.normal_(model[0].weight, ranks.rank())
    _, result = jobs.fit(model, out=None, seed=ranks.rank())
    torch.save([model.state_dict(), str(result.path)], f"{ranks.rank()}.pt")
    jobs.fit(model, out="second")


def test_all_share_the_leaders_weights_seed_and_directory():  # pitfall 13
    ranks.run(2, unseeded)
    first, second = torch.load("0.pt"), torch.load("1.pt")
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)
    assert first[1] == second[1] and len(list(Path("runs").glob("0*"))) == 1
    assert Path("stderr1.txt").read_text() == "" and "Finished" in jobs.log("second")


def own_data():
    jobs.fit(data=jobs.points(seed=ranks.rank()))


def test_processes_with_different_data_are_refused():
    assert all("differs from the first in data.tensors" in text for text in ranks.fail(2, own_data))


def test_a_distributed_sampler_is_refused():
    sampler = torch.utils.data.DistributedSampler(jobs.points(), 2, 0)
    with pytest.raises(OnwardError, match="Drop the DistributedSampler"):
        jobs.fit(data=DataLoader(jobs.points(), 8, sampler=sampler))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(9, 4, sparse=True)
        self.convolution = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.rare, self.never = nn.Linear(2, 1), nn.Linear(2, 1)

    def forward(self, tokens):
        return self.convolution(self.words(tokens).view(-1, 2, 2, 2)).flatten(1)


def routed(**settings):
    """Sparse and channels-last gradients, a parameter and a term that only some processes use, and one that none do."""

    def loss(model, tokens):
        y, special = model(tokens), tokens[:, 0] == 0
        return {"size": Mean(y.square())} | ({"rare": Mean(model.rare(y[special]).square())} if special.any() else {})

    model = Experts()
    dense = [p for name, p in model.named_parameters() if "words" not in name]
    optimizer = torch.optim.SGD(
        [{"params": model.words.parameters(), "weight_decay": 0}, {"params": dense}], 0.1, weight_decay=0.1
    )
    jobs.fit(model, loss, torch.arange(80).view(40, 2) % 9, optimizer, **settings)


def test_gradients_and_terms_that_differ_between_processes():
    routed(out="one")
    ranks.run(3, routed)
    jobs.assert_close("run", "one")


def collated(draws, **settings):
    class Lengths(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            loaded.append(index)
            return torch.full((index % 5 + 1, 4), index / 40)

    def collate(samples):
        padded = pad_sequence(samples, batch_first=True, padding_value=-1)
        return padded[..., 0] >= 0, padded * (torch.rand(len(samples), 1, 1) + random.random() if draws else 1)

    loaded = []
    jobs.fit(
        loss=lambda m, b: Mean(m(b[1]).square(), mask=b[0][..., None]), data=Lengths(), collate=collate, **settings
    )
    Path(f"loaded{ranks.rank()}").write_text(str(len(loaded)))


@pytest.mark.parametrize("draws", [False, True])
def test_a_process_loads_only_its_share_unless_the_collate_function_draws(draws):
    collated(draws, out="one")
    ranks.run(2, collated, draws=draws)
    jobs.assert_close("run", "one")
    assert Path("loaded1").read_text() == ("80" if draws else "40")


def from_a_loader(**settings):
    jobs.fit(data=DataLoader(jobs.Augmented(17), 8, shuffle=True), **settings)


def test_a_loaders_batches_are_divided_even_a_last_one_of_one_sample():
    from_a_loader(out="one")
    ranks.run(2, from_a_loader)
    jobs.assert_close("run", "one")


def normalised(**settings):
    model = jobs.network(norm=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)

    def loss(model, batch):
        y = model(batch[0])
        return {"ce": Mean(F.cross_entropy(y, batch[1], reduction="none")), "size": Mean(y, mask=y > 0)}

    jobs.fit(model, loss, optimizer=optimizer, validation=jobs.points(9), sync_batch_norm=True, **settings)


@pytest.mark.parametrize(
    ("count", "settings"), [(3, {}), (4, {"batch_size": 3}), (3, {"recompute": True, "shard": True})]
)
def test_synchronised_batch_norm_equals_that_of_the_whole_batch(count, settings):
    normalised(out="one", **settings)
    ranks.run(count, normalised, **settings)
    jobs.assert_close("run", "one", tolerance=1e-4)


IMAGES = [torch.randn(2, n + 1, 3, generator=torch.Generator().manual_seed(n)) + 30 for n in range(4)]


def pictures(**settings):
    """One picture for each process, each of its own size. One process gets them joined, with the same statistics."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), nn.SyncBatchNorm(3, momentum=None))
    if "RANK" not in os.environ:
        model[1] = nn.BatchNorm2d(3, momentum=None)

    def loss(model, batch):
        return Mean(model(torch.cat([IMAGES[i] for i in batch], 1)[None]).sub(1).pow(3).abs())

    jobs.fit(model, loss, torch.arange(4), torch.optim.SGD(model.parameters(), 1e-3), batch_size=2, **settings)


def test_synchronised_batch_norm_with_unequal_shapes():
    pictures(out="one")
    ranks.run(2, pictures)
    jobs.assert_close("run", "one", tolerance=1e-4)


def poisoned(at, **settings):
    def loss(model, batch, step):
        bad = (step.index in at) and ranks.rank() == 1
        return jobs.cross_entropy(model, (batch[0] * (torch.nan if bad else 1), batch[1]))

    model, result = jobs.fit(jobs.network(norm=True), loss, ema=0.9, **settings)
    assert all(tensor.isfinite().all() for tensor in (*model.state_dict().values(), *result.ema.state_dict().values()))
    torch.save(model.state_dict(), f"{ranks.rank()}.pt")


def test_a_nan_on_one_process_is_skipped_by_all():  # pitfall 17
    ranks.run(2, poisoned, at=[3, 7])
    torch.testing.assert_close(torch.load("0.pt"), torch.load("1.pt"), rtol=0, atol=0)
    assert jobs.rows("run")[0]["skipped"] == 2 and "Skipped the update of step 4" in jobs.log()
    messages = ranks.fail(2, poisoned, at=range(5, 100), steps=100, out="streak")
    assert all("50 skipped updates in a row" in text for text in messages)


def test_the_command_starts_its_own_processes():
    Path("line.py").write_text(ranks.LINE)
    jobs.cli("train line.py:Line --out one")
    done = jobs.command("train", "line.py:Line", "--nproc", 2, "--out", "run")
    jobs.assert_close("run", "one")
    assert done.stderr.count("Finished") == 1 and "processes=2" in done.stderr


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            parameter.sub_(parameter.grad + torch.randn_like(parameter), alpha=0.01)


def noisy(**settings):
    """An optimizer and a validation collate function that draw, and a layer that is thawed on the way."""
    model = jobs.network()

    def thaw(step):
        model[0].requires_grad_(step.index > 3)
        return 1.0

    def collate(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x + torch.randn_like(x), y

    options = {"scheduler": thaw, "collate": collate, "validation": jobs.points(19)}
    jobs.fit(model, optimizer=Noisy(model.parameters()), **options | settings)


def test_draws_outside_the_forward_pass_do_not_depend_on_the_layout():
    noisy(out="one")
    ranks.run(2, noisy, micro_batch=3)
    jobs.assert_close("run", "one")
