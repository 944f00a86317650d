"""Continuing a run, changing it, and refusing to."""

import json
import math
import shutil
from pathlib import Path

import jobs
import pytest
import torch
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau
from torch.utils.data import Dataset

from onward import OnwardError
from onward.run.checkpoint import checkpoints_in, seal
from onward.run.packing import pack
from onward.run.tensors import Part, write_parts


@pytest.mark.parametrize("at", [1, 15, 17, 26, 40])
def test_any_step_of_any_epoch(at):  # pitfalls 1 and 6; step 25 ends the fourth epoch exactly
    jobs.classifier(out="unbroken")
    jobs.crashing(jobs.classifier, at=at, save_every=5)
    jobs.classifier()
    jobs.assert_identical("run", "unbroken")
    logged = [row["step"] for row in jobs.rows("run") if "loss" in row]
    assert logged == list(range(4, 41, 4))
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Scalars("loss")] == logged


class Huge(Dataset):
    loaded = []  # noqa: RUF012

    def __len__(self):
        return 100_000_000

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.ones(4), 1


def test_resuming_late_loads_nothing_that_was_consumed():  # pitfall 2
    jobs.fit(data=Huge(), steps=2)
    early, checkpoint = set(Huge.loaded), jobs.last_checkpoint("run")
    parts = {}
    for name in ("weights", "training"):
        tensors = {}
        parts[name] = Part(pack(checkpoint.read(name), tensors.__setitem__), tensors)
    (late := Path("run/checkpoints/step-10000000")).mkdir()
    seal(late, json.dumps(checkpoint.meta | {"step": 10**7}), write_parts(late, parts, 0))
    Huge.loaded.clear()
    assert jobs.fit(data=Huge(), steps=10**7 + 3, compile=False)[1].step == 10**7 + 3
    assert len(Huge.loaded) == 3 * 8 and early.isdisjoint(Huge.loaded)


def test_a_new_rate_and_length_are_applied_and_logged():  # pitfall 5
    jobs.fit(lr=0.01, steps=4, log_every=1)
    jobs.fit(lr=0.5, steps=6, log_every=1)
    assert [row["lr"] for row in jobs.rows("run")] == [0.01] * 4 + [0.5] * 2
    assert "lr: 0.01 → 0.5" in jobs.log() and "steps: 4 → 6" in jobs.log()


def test_a_scheduler_follows_the_new_rate_and_length():  # pitfall 5
    def job(lr, steps):
        model = jobs.network()
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        jobs.fit(model, optimizer=optimizer, scheduler=CosineAnnealingLR(optimizer, steps), steps=steps, log_every=1)

    job(0.1, 5)
    job(0.3, 12)
    expected = [0.3 * (1 + math.cos(math.pi * step / 12)) / 2 for step in range(5, 12)]
    assert [row["lr"] for row in jobs.rows("run")][5:] == pytest.approx(expected)


def test_a_plateau_scheduler_keeps_its_reductions_under_a_new_rate():
    def job(lr, steps, **settings):
        model = jobs.network()
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.9)
        options = {"validation": jobs.points(9), "eval_every": 2, "log_every": 2} | settings
        jobs.fit(model, optimizer=optimizer, scheduler=scheduler, steps=steps, **options)

    job(0.08, 4)
    job(0.08, 8)
    job(0.8, 12)
    assert [row["lr"] for row in jobs.rows("run")] == [0.08, 0.08, 0.08, 0.04, 0.4, 0.2]


def other_loss(model, batch):
    return jobs.cross_entropy(model, batch).total


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"seed": 1}, "seed: 0 → 1"),
        ({"batch_size": 4}, "batch_size: 8 → 4"),
        ({"clip": 2.0}, "clip: None → 2.0"),
        ({"precision": "bf16"}, "precision: fp32 → bf16"),
        ({"ema": 0.9}, "ema: changed"),
        ({"loss": other_loss}, "loss: changed"),
        ({"data": jobs.points(seed=1)}, "data.tensors: changed"),
        ({"data": jobs.points(51)}, "data.size: 50 → 51"),
        ({"model": jobs.network(dropout=0.1)}, "model: changed"),
    ],
)
@pytest.mark.parametrize("finished", [False, True])
def test_any_other_change_is_refused_by_key_with_the_way_to_fork(change, key, finished):
    jobs.fit(save_every=5) if finished else jobs.crashing(jobs.fit, at=8, save_every=5)
    files = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.name != "log.txt" and path.is_file()}
    with pytest.raises(OnwardError, match="fork='run/checkpoints/step-") as refusal:
        jobs.fit(**change)
    assert key in str(refusal.value)
    assert files == {path: path.read_bytes() for path in files}


def test_an_optimizers_other_settings_are_refused_too():
    jobs.fit()
    model = jobs.network()
    with pytest.raises(OnwardError, match="optimizer.weight_decay: 0.01 → 0.2"):
        jobs.fit(model, optimizer=torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.2), steps=20)


def test_a_change_can_be_accepted_by_name():
    jobs.fit(steps=4)
    jobs.fit(steps=6, clip=0.5, accept="clip")
    assert "clip: None → 0.5" in jobs.log()
    assert jobs.fit(steps=8, clip=0.5)[1].step == 8


def test_a_run_that_never_saved_starts_again_whatever_changed():
    jobs.crashing(jobs.fit, at=5, log_every=1, seed=3)
    jobs.fit()
    jobs.fit(out="fresh")
    jobs.assert_identical("run", "fresh")


def test_a_finished_run_says_so_and_hands_back_its_weights():
    first, result = jobs.classifier()
    again, repeated = jobs.classifier()
    assert "already finished" in jobs.log()
    torch.testing.assert_close(again.state_dict(), first.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(repeated.ema.state_dict(), result.ema.state_dict(), rtol=0, atol=0)
    assert (repeated.metrics, repeated.best_step) == (result.metrics, result.best_step)


@pytest.mark.parametrize("change", [{"lr": 0.5}, {"steps": 5}])
def test_a_change_that_no_step_would_see_is_refused(change):
    jobs.fit()
    with pytest.raises(OnwardError, match="already at step 10"):
        jobs.fit(**change)


def test_a_notebook_cell_can_be_run_again_with_the_same_objects():
    def objects():
        model = jobs.network()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20),
        }

    same = objects()
    for steps in (10, 10, 20):
        jobs.fit(**same, steps=steps, log_every=5)
    jobs.fit(**objects(), steps=20, log_every=5, out="unbroken")
    jobs.assert_identical("run", "unbroken")


def test_without_out_the_same_experiment_finds_its_run():
    first = jobs.fit(out=None)[1].path
    assert first == Path("runs/001-sequential")
    assert jobs.fit(out=None, lr=0.2)[1].path == Path("runs/002-sequential")
    assert jobs.fit(out=None, steps=11)[1].path == Path("runs/003-sequential")
    assert jobs.fit(out=None, workers=1, micro_batch=2, log_every=1, keep=1, save_every=2)[1].path == first


def test_a_moved_run_continues():
    jobs.classifier(out="unbroken")
    jobs.crashing(jobs.classifier, at=20, out="here")
    shutil.move("here", "there")
    jobs.classifier(out="there")
    jobs.assert_identical("there", "unbroken")


def test_the_thread_count_is_that_of_the_first_start():
    jobs.fit(steps=2, threads=2)
    jobs.fit(steps=4)
    assert jobs.log().count("threads=2") == 2 and torch.get_num_threads() == 1


@pytest.mark.parametrize("source", ["donor", "donor/checkpoints/step-00000010", "w.safetensors", "w.pt"])
def test_weights_start_a_new_run_and_yield_to_its_own_checkpoint(source):  # pitfall 20
    donor, _ = jobs.fit(out="donor", seed=5)
    save_file(donor.state_dict(), "w.safetensors")
    torch.save(donor.state_dict(), "w.pt")
    jobs.fit(donor, out="expected", ema=0.9)
    jobs.crashing(jobs.fit, at=8, weights=source, save_every=5, ema=0.9)
    shutil.rmtree("donor")
    jobs.fit(weights=source, ema=0.9)
    jobs.assert_identical("run", "expected")
    assert "Continuing from step 5" in jobs.log()


def test_a_finished_run_is_not_passed_off_as_one_from_other_weights():
    for seed in (1, 2):
        save_file(jobs.network(seed=seed).state_dict(), f"{seed}.safetensors")
    jobs.fit(weights="1.safetensors")
    with pytest.raises(OnwardError, match="weights: "):
        jobs.fit(weights="2.safetensors")


def test_weights_that_do_not_fit_are_listed():
    state = jobs.network().state_dict() | {"0.weight": torch.ones(16, 9), "extra": torch.ones(1)}
    del state["2.bias"]
    save_file(state, "w.safetensors")
    with pytest.raises(OnwardError) as refusal:
        jobs.fit(weights="w.safetensors")
    for line in ("0.weight has shape (16, 9), but (16, 4)", "extra is not in the model", "2.bias is missing"):
        assert line in str(refusal.value)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_loading_weights_runs_no_code():
    torch.save({"0.weight": Payload()}, "w.pt")
    with pytest.raises(OnwardError, match="running code"):
        jobs.fit(weights="w.pt")
    assert not Path("ran").exists()


def test_the_last_step_is_evaluated_and_saved():  # pitfall 21
    jobs.classifier(steps=23, keep=10)
    last = jobs.rows("run")[-1]
    assert last["step"] == 23 and last["samples"] == 23 * 8 and "val/loss" in last
    assert list(checkpoints_in(Path("run"))) == [23, 21, 15, 14, 7]
    assert all(slots["step"] == 23 for slots in jobs.final_state("run")["optimizers"][""].values())


def test_parameters_outside_the_model_are_saved_too():
    def job(**settings):
        model, scale = jobs.network(), torch.nn.Parameter(torch.ones(()))
        optimizer = torch.optim.Adam([*model.parameters(), scale], lr=0.01)
        jobs.fit(model, lambda m, b: jobs.cross_entropy(lambda x: m(x) * scale, b), optimizer=optimizer, **settings)
        return scale.item()

    jobs.crashing(job, at=8, save_every=5)
    assert job() == job(out="unbroken") != 1


@pytest.mark.parametrize("make", [torch.optim.AdamW, lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9)])
def test_a_channels_last_model_resumes_exactly(make):
    jobs.convolutional(make, out="unbroken")
    jobs.crashing(jobs.convolutional, at=8, make=make)
    jobs.convolutional(make)
    jobs.assert_identical("run", "unbroken")


def test_a_scheduler_added_later_stands_where_the_run_does():
    jobs.fit(steps=5)
    model = jobs.network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    result = jobs.fit(model, optimizer=optimizer, scheduler=CosineAnnealingLR(optimizer, 10), steps=6)[1]
    assert result.metrics["lr"] == pytest.approx(0.005)


def test_validation_can_be_added_to_a_run():
    jobs.fit(steps=5)
    assert jobs.fit(validation=jobs.points(9))[1].best_step == 10


def test_other_first_weights_open_a_new_run_or_are_pointed_out():
    paths = [jobs.fit(jobs.network(seed=seed), out=None)[1].path.name for seed in (1, 2, 1, 2)]
    assert paths == ["001-sequential", "002-sequential"] * 2
    model, _ = jobs.fit(jobs.network(seed=1))
    jobs.fit(model)
    assert "other first weights" not in jobs.log()
    jobs.fit(jobs.network(seed=2))
    assert "other first weights" in jobs.log()


def test_an_unseeded_script_finds_its_run():
    for _ in range(2):
        torch.seed()
        assert jobs.fit(torch.nn.Linear(4, 3), out=None)[1].path.name == "001-linear"


def test_first_weights_from_a_lightning_checkpoint():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.layers = jobs.network(seed=seed)

        def training_step(self, batch):
            return self.layers(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.fit(theirs := Module(0), torch.utils.data.DataLoader(jobs.points()))
    trainer.save_checkpoint("last.ckpt")
    ours, _ = jobs.fit(
        Module(1), lambda model, batch: jobs.cross_entropy(model.layers, batch), lr=0, weights="last.ckpt"
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
