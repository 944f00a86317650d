"""Timing a recipe beside the same method in Lightning.

Each contender gets a fresh process, and they take turns. All follow the preset's own schedules, and are stopped after
the timed steps. The first steps, which hold start-up and any compiling, are reported apart.
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import resource
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import lightning
import torch

from onward.cli.train import train
from onward.config import Config
from onward.engine.step import Stepper


class Done(Exception):
    pass


class Stopwatch:
    def __init__(self, warm_up, steps):
        self.warm_up, self.steps, self.losses, self.marks = warm_up, steps, [], [time.perf_counter()]

    def tick(self, loss):
        self.losses.append(loss.detach())
        if len(self.losses) in (self.warm_up, self.warm_up + self.steps):
            float(loss)  # waits for a GPU
            self.marks.append(time.perf_counter())
        if len(self.marks) == 3:
            raise Done


def with_onward(config, watch, folder):
    """The command's own path: loading, seeding and logging included."""
    take = Stepper.take

    def timed(self, pieces, index, meter):
        first = len(meter.unread)
        take(self, pieces, index, meter)
        _, _, names, row, _ = meter.unread[first]  # of the first phase
        watch.tick(row[0] / row[len(names)])

    with mock.patch.object(Stepper, "take", timed):
        train(config, "benchmark", Path(folder, "run"), None)


def fit_with_lightning(module, loaders, recipe, watch, folder):
    class Tick(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            watch.tick(outputs["loss"])

    if recipe.compile is True:
        module.loss = torch.compile(module.loss)
    lightning.Trainer(
        max_epochs=-1,
        gradient_clip_val=recipe.clip,
        accelerator=recipe.device,
        devices=1,
        precision="bf16-mixed" if recipe.precision == "bf16" else "32-true",
        default_root_dir=folder,
        callbacks=[Tick()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, loaders)


def loader(dataset, batch_size, recipe, **options):
    """On a CPU the cores are busy with arithmetic, so Onward uses no workers there either."""
    workers = {"num_workers": 8, "pin_memory": True, "persistent_workers": True} if recipe.device == "cuda" else {}
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**6)
    return torch.utils.data.DataLoader(dataset, batch_size, sampler=sampler, **workers, **options)


def _once(contender, preset, overrides, warm_up, steps):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    config, watch = Config().read(preset).override(overrides), Stopwatch(warm_up, steps)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(Done):
        contender(config, watch, folder)
    start, warm, end = watch.marks
    peak = torch.cuda.max_memory_allocated() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (end - warm) / steps, warm - start, peak / 1e9, torch.stack(watch.losses).mean().item()


def matrix_rate(device):
    """Operations a second in large products, in the type that the contenders use."""
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (2048, torch.float32)
    matrix, rates = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(3):
        start = time.perf_counter()
        float([(matrix @ matrix)[0, 0].clone() for _ in range(10)][-1])
        rates.append(20 * size**3 / (time.perf_counter() - start))
    return max(rates)


def main(description, cases, baselines, samples, operations=None, compiled_baselines=True, compiles=True):
    """`cases` gives each one's preset, overrides and timed steps on a CPU. `samples` counts a recipe's in one of those,
    and `operations` its arithmetic.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("case", choices=cases)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--compile", action="store_true", help="also time each compiled, as on a GPU")
    options = parser.parse_intermixed_args()
    (preset, overrides, steps), gpu = cases[options.case], options.device == "cuda"
    overrides = [*overrides, f"device={options.device}", *["precision=bf16"] * gpu, *options.overrides]
    warm_up, steps = (32, 192) if gpu else (1 + steps // 10, steps)
    compiled = ["false", *["true"] * (compiles and (gpu or options.compile))]
    contenders = {
        f"{name}{', compiled' * (value == 'true')}": (contender, [f"compile={value}"])
        for name, contender in (baselines | {"Onward": with_onward}).items()
        for value in (compiled if compiled_baselines or name == "Onward" else compiled[:1])
    }

    results = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, (contender, own) in contenders.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results[name].append(pool.submit(_once, contender, preset, overrides + own, warm_up, steps).result())

    recipe = Config().read(preset).override(overrides).recipe()[0]
    count = samples(recipe, range(warm_up, warm_up + steps))
    medians = {
        name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in results.items()
    }
    fastest = min(row[0] for name, row in medians.items() if name.startswith("Lightning"))
    print(
        f"torch {torch.__version__}, lightning {lightning.__version__}, {options.device}, median of {options.rounds}\n"
    )
    print("| | ms a step (range) | samples/s | × the fastest Lightning | start-up s | peak GB | mean loss |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name, (seconds, start, peak, loss) in medians.items():
        spread = "–".join(f"{1000 * end(row[0] for row in results[name]):.0f}" for end in (min, max))
        cells = f"{1000 * seconds:.0f} ({spread})", f"{count / seconds:.3g}", f"{fastest / seconds:.2f}"
        print(f"| {name} | {' | '.join(cells)} | {start:.0f} | {peak:.1f} | {loss:.3f} |")
    if operations:
        ours = operations(recipe) / min(row[0] for name, row in medians.items() if name.startswith("Onward"))
        peak = matrix_rate(options.device)
        print(f"\nOnward does the work of {ours / 1e9:,.0f} GFLOP/s, {ours / peak:.0%} of the measured matrix rate.")
