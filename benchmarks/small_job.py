"""The small job, where the trainer's own overhead shows most: python benchmarks/small_job.py

An MLP 64-256-256-10 with GELU and one dropout, batches of 64 from a shuffled TensorDataset, fused AdamW and clipping,
on one thread. Every contender logs its loss each 50 steps. They take turns, so that all meet the same machine.

Each is timed over the same stretch of steps, between two readings that its own loop makes, so start-up and
compilation are left out and reported apart. For Onward the stretch includes seeding, logging and checkpoints.
"""

import argparse
import contextlib
import io
import logging
import os
import statistics
import tempfile
import time
import warnings

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import onward

WARM_UP = 200


class Stopwatch:
    """Told of every step. Reads the clock after the warm-up and after the last."""

    def __init__(self, steps):
        self.steps, self.done, self.marks = steps, 0, {0: time.perf_counter()}

    def tick(self):
        self.done += 1
        if self.done in (WARM_UP, self.steps):
            self.marks[self.done] = time.perf_counter()

    def constant_rate(self, step):
        """Onward's way to tick: a schedule is the one piece of user code that runs outside the compiled step."""
        self.tick()
        return 1.0

    @property
    def steps_per_second(self):
        return (self.steps - WARM_UP) / (self.marks[self.steps] - self.marks[WARM_UP])


def job(device, width=256):
    torch.manual_seed(0)
    x = torch.randn(50_000, 64)
    data = TensorDataset(x, (x @ torch.randn(64, 10)).argmax(1))
    layers = nn.Linear(64, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 10)
    model = nn.Sequential(*layers).to(device)
    return model, data, torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)


def plain_loop(model, data, optimizer, watch, device, folder):
    loader, losses = DataLoader(data, 64, shuffle=True, drop_last=True), []
    while True:
        for x, y in loader:
            loss = F.cross_entropy(model(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if watch.done % 50 == 0:
                losses.append(loss.item())
            watch.tick()
            if watch.done == watch.steps:
                return


def with_lightning(model, data, optimizer, watch, device, folder):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *_):
            watch.tick()

        def configure_optimizers(self):
            return optimizer

    trainer = lightning.Trainer(
        max_steps=watch.steps,
        gradient_clip_val=1.0,
        accelerator=device,
        devices=1,
        default_root_dir=folder,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), DataLoader(data, 64, shuffle=True, drop_last=True))


def loss(model, batch):
    return onward.Mean(F.cross_entropy(model(batch[0]), batch[1], reduction="none"))


def with_onward(compile):
    def run(model, data, optimizer, watch, device, folder):
        settings = {"steps": watch.steps, "batch_size": 64, "clip": 1.0, "device": device, "compile": compile}
        with contextlib.redirect_stderr(io.StringIO()):
            onward.fit(model, loss, data, optimizer, scheduler=watch.constant_rate, out=folder, **settings)

    return run


CONTENDERS = {
    "Lightning": with_lightning,
    "plain loop": plain_loop,
    "Onward, compile=false": with_onward(False),
    "Onward": with_onward("auto"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)

    rates = {name: [] for name in CONTENDERS}
    seconds = {name: [] for name in CONTENDERS}
    final = {}
    with tempfile.TemporaryDirectory() as root:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{root}/cache"  # the first round compiles from nothing
        for turn in range(options.rounds):
            for number, (name, contender) in enumerate(CONTENDERS.items()):
                model, data, optimizer = job(options.device)
                watch = Stopwatch(options.steps)
                contender(model, data, optimizer, watch, options.device, f"{root}/{turn}-{number}")
                rates[name].append(watch.steps_per_second)
                seconds[name].append(max(0, watch.marks[WARM_UP] - watch.marks[0] - WARM_UP / watch.steps_per_second))
                with torch.no_grad():
                    final[name] = F.cross_entropy(model.cpu().eval()(data.tensors[0]), data.tensors[1]).item()

    median = {name: statistics.median(values) for name, values in rates.items()}
    print(
        f"torch {torch.__version__}, lightning {lightning.__version__}, {options.device}, median of {options.rounds}\n"
    )
    print("| | ms a step | steps/s (range) | × Lightning | × plain loop | start-up s, first / later | final loss |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name, rate in median.items():
        print(
            f"| {name} | {1000 / rate:.2f} | {rate:.0f} ({min(rates[name]):.0f}–{max(rates[name]):.0f}) "
            f"| {rate / median['Lightning']:.2f} | {rate / median['plain loop']:.2f} "
            f"| {seconds[name][0]:.1f} / {seconds[name][-1]:.1f} | {final[name]:.3f} |"
        )


if __name__ == "__main__":
    main()
