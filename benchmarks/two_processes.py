"""Two CPU processes, against plain DistributedDataParallel: python benchmarks/two_processes.py

Both get the same model, data, global batch, fused AdamW and clipping, on one thread for each process, under one
torchrun.
"""

import argparse
import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time

import models
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import onward

WARM_UP = 200
#: The width of the MLP, the global batch, and the steps that are timed.
JOBS = {"small job": (256, 64, 1800), "wide MLP, 4.3M parameters": (2048, 256, 100)}


class Stopwatch:
    def __init__(self, steps):
        self.steps, self.marks = steps, []

    def tick(self, step=None):
        """Also serves as Onward's schedule, which is called once a step."""
        self.marks.append(time.perf_counter())
        return 1.0


def job(width):
    torch.manual_seed(0)
    made = models.small(False, None, width)
    return made.model, made.data, made.optimizer()


def loss(model, batch):
    return onward.Mean(models.classify(model, batch, "none"))


def with_ddp(model, data, optimizer, batch_size, watch, folder):
    sampler = DistributedSampler(data)
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    for epoch in range(watch.steps):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(data, batch_size // dist.get_world_size(), sampler=sampler, drop_last=True):
            optimizer.zero_grad()
            F.cross_entropy(wrapped(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            watch.tick()
            if len(watch.marks) == watch.steps:
                return


def with_onward(compile):
    def run(model, data, optimizer, batch_size, watch, folder):
        settings = {"steps": watch.steps, "batch_size": batch_size, "clip": 1.0, "device": "cpu", "compile": compile}
        with contextlib.redirect_stderr(io.StringIO()):
            onward.fit(model, loss, data, optimizer, scheduler=watch.tick, out=folder, **settings)

    return run


CONTENDERS = {"DDP": with_ddp, "Onward, compile=false": with_onward(False), "Onward, compiled": with_onward(True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if "RANK" not in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
            command = [sys.executable, *torchrun, *sys.argv, "--folder", folder]
            sys.exit(subprocess.call(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))

    dist.init_process_group("gloo")
    lines = ["| Job | " + " | ".join(f"{name}, ms a step" for name in CONTENDERS) + " |", "| --- " * 4 + "|"]
    for title, (width, batch_size, steps) in JOBS.items():
        times = {name: [] for name in CONTENDERS}
        for turn in range(options.rounds):
            for number, (name, contender) in enumerate(CONTENDERS.items()):
                watch = Stopwatch(WARM_UP + steps)
                contender(*job(width), batch_size, watch, f"{options.folder}/{width}-{turn}-{number}")
                times[name].append(1000 * (watch.marks[-1] - watch.marks[-1 - steps]) / steps)
        ddp = statistics.median(times["DDP"])
        cells = [
            f"{statistics.median(t):.2f} ({min(t):.2f}–{max(t):.2f}), {ddp / statistics.median(t):.2f}×"
            for t in times.values()
        ]
        lines.append(f"| {title} | {' | '.join(cells)} |")
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
