"""Injecting faults into real runs at random instants, and checking that they end as unbroken runs do."""

import collections
import contextlib
import itertools
import os
import random
import resource
import signal
import time
from pathlib import Path
from typing import NamedTuple

import jobs
import psutil
import ranks
import torch
import torch.nn.functional as F
from torch import nn

from onward import Mean

EXACT = ["kill", "kill in a save", "kill one process", "signal", "damage", "full disk", "workers"]
TO_ROUNDING = ["processes", "micro_batch", "out of memory"]


class Scenario(NamedTuple):
    job: object
    processes: int = 1
    settings: dict = {}  # noqa: RUF012
    faults: list = EXACT


class Outcome(NamedTuple):
    faults: collections.Counter
    runs: int
    difference: float


def audited(**settings):
    """Logs a checksum of every step's samples and their augmentation. It contracts, so rounding does not build up."""

    def loss(model, batch):
        y = model(batch[0])
        terms = {
            "ce": Mean(F.cross_entropy(y, batch[1], reduction="none")),
            "size": Mean(y.square(), batch[0][:, :1] > 0),
        }
        return terms | {"checksum": Mean(batch[0].mul(1000).round().remainder(100))}

    model = jobs.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5, weight_decay=0.01)
    jobs.fit(model, loss, jobs.Augmented(), optimizer, batch_size=12, ema=0.9, log_every=1, save_every=7, **settings)


def from_a_loader(**settings):
    loader = torch.utils.data.DataLoader(jobs.Augmented(), 8, shuffle=True)
    jobs.fit(jobs.network(dropout=0.2), data=loader, log_every=3, save_every=6, **settings)


SCENARIOS = {
    "classifier": Scenario(jobs.classifier),
    "classifier, compiled": Scenario(jobs.classifier, settings={"compile": True}),
    "classifier, fp16 in pieces": Scenario(jobs.classifier, settings={"precision": "fp16", "micro_batch": 4}),
    "DataLoader": Scenario(from_a_loader),
    "GAN": Scenario(jobs.gan),
    "two streams, 2 processes": Scenario(jobs.two_streams, 2),
    "synchronised batch norm, 3 processes": Scenario(jobs.classifier, 3, {"sync_batch_norm": True}),
    "sharded, 2 processes": Scenario(jobs.classifier, 2, {"shard": True}),
    "local SGD, 2 processes": Scenario(jobs.classifier, 2, {"sync_every": 4}),
    "changing layout": Scenario(audited, faults=TO_ROUNDING),
}


def _troubled(job, **settings):
    """Runs in each process. Files named after a fault switch it on, at whatever instant they appear."""
    linear = nn.Linear.forward

    def scarce(layer, x):
        if len(x) > 1 and Path(f"scarce{ranks.rank()}").exists():
            Path(f"scarce{ranks.rank()}").unlink()
            torch.empty(2**60, dtype=torch.uint8)
        return linear(layer, x)

    if job is audited:
        nn.Linear.forward = scarce
    job(**settings)


def survive(scenario, faults, seed, steps=150):
    """Run a scenario as often as it takes to inject so many faults. Raises if any run ends differently."""
    generator, counts, difference = random.Random(seed), collections.Counter(), 0.0
    settings = {"steps": steps, "compile": False} | scenario.settings
    ranks.run(scenario.processes, _troubled, job=scenario.job, out="unbroken", **settings)
    kinds = itertools.cycle(generator.sample(scenario.faults, len(scenario.faults)))
    for runs in itertools.count(1):
        run = _Run(scenario, Path(f"run{runs}"), settings, generator)
        while not run.finished():
            if counts.total() >= faults:
                ranks.run(run.count, _troubled, job=scenario.job, out=run.path, **run.settings)
            elif run.suffer(kind := next(kinds)):
                counts[kind] += 1
        if scenario.faults is EXACT:
            jobs.assert_identical(run.path, "unbroken")
        else:
            jobs.assert_close(run.path, "unbroken")
            checksums = [[row["checksum"] for row in jobs.rows(path)] for path in (run.path, "unbroken")]
            assert checksums[0] == checksums[1]
        ours, theirs = (jobs.final_state(path)["weights"] for path in (run.path, "unbroken"))
        gaps = [(ours[name][key] - value).abs().max().item() for name in theirs for key, value in theirs[name].items()]
        difference = max(difference, *gaps)
        if counts.total() >= faults:
            return Outcome(counts, runs, difference)
    raise AssertionError


class _Run:
    def __init__(self, scenario, path, settings, generator):
        self.scenario, self.path, self.generator = scenario, path, generator
        self.count, self.settings = scenario.processes, dict(settings)

    def saved(self):
        return set(jobs.checkpoints_in(self.path))

    def finished(self):
        return self.settings["steps"] in self.saved()

    def suffer(self, kind):
        """Start the run, let it come to harm, and say whether the fault came in time to matter."""
        choose, before = self.generator.choice, self.saved()
        if kind == "workers":
            self.settings["workers"] = choose([n for n in (0, 1, 2) if n != self.settings.get("workers", 0)])
        elif kind == "processes":
            self.count = choose([n for n in (1, 2, 3) if n != self.count])
        elif kind == "micro_batch":
            self.settings["micro_batch"] = choose([n for n in (2, 3, 5, 12) if n != self.settings.get("micro_batch")])
        processes = ranks.start(self.count, _troubled, job=self.scenario.job, out=self.path, **self.settings)

        # A plain kill may also come during start-up and resuming. The other faults wait for training.
        if kind != "kill" or self.generator.random() < 0.5:
            ranks.wait_until(lambda: self.saved() - before, processes)
        time.sleep(self.generator.uniform(0, 0.1 if kind == "kill" else 0.02))
        victim, happened = choose(processes), True
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if kind == "kill in a save":
                ranks.wait_until((self.path / "checkpoints/.partial").exists, processes)
            elif kind == "full disk":
                happened = self._fill_disk(processes)
            elif kind == "out of memory":
                happened = self._exhaust_memory(processes)
            if kind == "signal":
                os.kill(victim.pid, choose([signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]))
            else:
                for process in [victim] if kind == "kill one process" else processes:
                    process.kill()
        codes = ranks.finish(processes)
        if not self.finished():  # the fault must be what ended it, and a signal must end it in good order
            assert (min(codes) > 128) if kind == "signal" else (-9 in codes or kind == "full disk"), ranks.errors(
                self.count
            )
        if kind == "damage":
            return self._damage()
        return happened and not self.finished()

    def _fill_disk(self, processes):
        """From here on no file can grow past 2 kB, which the kernel enforces, until a save must have been tried."""
        for process in processes:
            psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (2000, resource.RLIM_INFINITY))
        ranks.wait_until(lambda: "Could not save" in ranks.errors(1), processes)
        return "Could not save" in ranks.errors(1)

    def _exhaust_memory(self, processes):
        flag = Path(f"scarce{self.generator.randrange(self.count)}")
        flag.touch()
        before = self.saved()
        ranks.wait_until(lambda: len(self.saved() - before) > 1, processes)
        flag.unlink(missing_ok=True)
        return "Out of memory in step" in ranks.errors(1)

    def _damage(self):
        if len(self.saved()) < 2 or self.finished():
            return False
        file = self.generator.choice(sorted(jobs.last_checkpoint(self.path).path.iterdir()))
        data = bytearray(file.read_bytes())
        place = self.generator.randrange(len(data) - 1)
        data[place] ^= 1 << self.generator.randrange(8)
        how = self.generator.choice(["flip", "truncate", "remove"])
        file.unlink() if how == "remove" else file.write_bytes(data if how == "flip" else data[:place])
        return True
