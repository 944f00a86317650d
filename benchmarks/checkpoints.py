"""How long a save stalls training, and how long resuming takes: python benchmarks/checkpoints.py"""

import contextlib
import io
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.utils.data import Dataset

import onward
from onward.engine.loop import Trainer
from onward.run.checkpoint import SUMS, checkpoints_in, seal
from onward.run.files import sync


def quietly(*arguments, **settings):
    with contextlib.redirect_stderr(io.StringIO()):
        return onward.fit(*arguments, device="cpu", compile=False, **settings)


def square(model, batch):
    return onward.Mean(model(batch).square())


def saving(folder):
    """1 GB of weights and AdamW moments, saved every 25 steps of real training."""
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(20)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    stalls, marks, save = [], [], Trainer.save

    def timed_save(*arguments):
        began = time.perf_counter()
        save(*arguments)
        stalls.append(time.perf_counter() - began)

    def mark(step):
        marks.append(time.perf_counter())
        return 1.0

    Trainer.save = timed_save
    quietly(
        model,
        square,
        torch.randn(64, 2048),
        optimizer,
        scheduler=mark,
        steps=125,
        batch_size=8,
        save_every=25,
        keep=1,
        out=folder / "big",
    )
    Trainer.save = save
    steps = [after - before for before, after in itertools.pairwise(marks)]
    in_all = (sum(steps[24:]) - len(steps[24:]) * statistics.median(steps[3:24])) / 4

    state, plain = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, []
    for turn in range(5):
        began = time.perf_counter()
        torch.save(state, folder / f"{turn}.pt")
        plain.append(time.perf_counter() - began)
    size, baseline = (folder / "0.pt").stat().st_size / 1e9, statistics.median(plain)
    print(f"| Saving {size:.2f} GB | Seconds | Of `torch.save` |\n| --- | --- | --- |")
    for name, seconds in [
        ("`torch.save`, which does not sync", baseline),
        ("Onward's stall, first save", stalls[0]),
        ("Onward's stall, later saves", statistics.median(stalls[1:])),
        ("The stall, and the slowing of steps while the writer shares their cores", in_all),
    ]:
        print(f"| {name} | {seconds:.3f} | {seconds / baseline:.2f} |")


class Huge(Dataset):
    def __len__(self):
        return 100_000_000

    def __getitem__(self, index):
        return torch.full((8,), index / 1e8)


def resuming(folder):
    """A run's checkpoint is relabelled as a much later one's, with a log of the length that it would have by then."""

    def run(out, steps):
        model = nn.Linear(8, 8)
        return quietly(
            model, square, Huge(), torch.optim.AdamW(model.parameters()), steps=steps, batch_size=64, out=out
        )

    print("\n| Resuming with 100 million samples | Seconds, with a step and a save | MB added |\n| --- | --- | --- |")
    for step in (10, 10_000_000):
        seconds, memory = [], psutil.Process().memory_info().rss
        for turn in range(7):
            out = run(folder / f"{step}-{turn}", 10).path
            checkpoint, log = checkpoints_in(out)[10], out / "metrics.jsonl"
            log.write_bytes(log.read_bytes() * max(1, step // 50))
            sums = dict(line.split()[::-1] for line in (checkpoint.path / SUMS).read_text().splitlines()[1:])
            seal(
                checkpoint.path, json.dumps(checkpoint.meta | {"step": step, "metrics_bytes": log.stat().st_size}), sums
            )
            checkpoint.path.rename(checkpoint.path.with_name(f"step-{step:08d}"))
            sync(log)
            began = time.perf_counter()
            assert run(out, step + 1).step == step + 1
            seconds.append(time.perf_counter() - began)
        added = (psutil.Process().memory_info().rss - memory) / 1e6
        print(f"| At step {step:,} | {statistics.median(seconds):.3f} | {max(added, 0):.0f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        saving(Path(root))
        resuming(Path(root))
