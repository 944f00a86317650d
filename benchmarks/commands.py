"""All that is not a training step, on a usual input and on ten times that: python benchmarks/run.py commands

Commands are timed whole, as a user waits for them, with Python's start and torch's import.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import models
import torch
from PIL import Image, ImageDraw

import onward
from onward.engine import loop

ONE_STEP = {
    "uda": "",
    "segmentation": "head.kmeans_images=0",
    "stylegan": "eval.features=null",
    "imm": "eval.features=null",
    "tables": "",
}


def timed(line, *, until=None):
    """The seconds of a command, or of its start `until` it prints that."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "onward", *line.split()], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    )
    lines = list(itertools.takewhile(lambda text: not (until and text.startswith(until)), process.stderr))
    seconds = time.perf_counter() - began
    if until:
        process.terminate()
    assert not process.wait() or until, "".join(lines)
    return seconds


def shown(*lines, **options):
    return " / ".join(f"{timed(line, **options):.1f} s" for line in lines)


def inputs(recipe, count):
    folder = Path(f"{recipe}-{count}")
    folder.mkdir()
    if recipe == "uda":
        words = ["a", "fine", "dull", "film", "with", "no", "plot", "and", "great", "acting"]
        (folder / "texts.csv").write_text(
            "\n".join(["text", *(" ".join(random.choices(words, k=100)) for _ in range(count))])
        )
        return folder / "texts.csv"
    for number in range(count):
        image = Image.new("RGB", (320, 240), "white")
        for x, y in itertools.product(range(10, 300, 80), range(10, 230, 30)):
            ImageDraw.Draw(image).text((x, y), str(random.randrange(10**6)), "black")
        image.save(folder / f"{number}.png")
    return folder


def recipes(data, device):
    print("\n| Recipe | To the first step, preparing the data / again | `eval` | `sample` or `predict`, 1× / 10× |")
    print("| --- " * 4 + "|")
    for recipe, path in data.items():
        train = f"train {recipe}/small {ONE_STEP[recipe]} compile=false log_every=1 device={device}"
        train += f" data.path={path}" * bool(path)
        first = shown(*(f"{train} --out {recipe}{again}" for again in ("", "-again")), until="step 1/")
        if recipe in ("imm", "stylegan"):
            count, verb = 100, "sample"
            uses = [f"sample {recipe} --out made sample.count={n}" for n in (count, 10 * count)]
        else:
            count, verb = 1000 if recipe == "uda" else 10, "predict"
            uses = [f"predict {recipe} {inputs(recipe, n)} --out made-{recipe}-{n}" for n in (count, 10 * count)]
        print(
            f"| {recipe}/small | {first} | {shown(f'eval {recipe}')} | {verb} {count:,}: {shown(*uses)} |", flush=True
        )


def restart(device):
    line = f"train imm/digits compile=true log_every=1 device={device} --out restarted"
    first, again = (timed(line, until="step ") for _ in range(2))
    print(f"\nA compiled imm/digits takes its first step after {first:.1f} s, and after {again:.1f} s when restarted.")


def reporting():
    """Of the run that `restart` made, with its one row of metrics repeated."""
    log, cells = Path("restarted/metrics.jsonl"), []
    row = json.loads(log.read_text().partition("\n")[0])
    for count in (100_000, 1_000_000):
        with log.open("w") as file:
            for step in range(1, count + 1):
                print(json.dumps(row | {"step": step, "samples": 256 * step, "loss": random.random()}), file=file)
        cells.append(f"| {count:,} | {shown('status restarted')} | {shown('report restarted')} |")
    print("\n| Logged steps | `status` | `report` |\n| --- | --- | --- |", *cells, sep="\n")


def short_runs(device):
    print("\n| A short run, whole | compile=false, s | compile=auto, s |\n| --- | --- | --- |")
    for name, steps in (("convnet", 200), ("small", 3000)):
        seconds = {False: [], "auto": []}
        for turn, setting in enumerate([False, "auto"] * 2):
            job, began = getattr(models, name)(device == "cuda", None), time.perf_counter()
            settings = {"steps": steps, "batch_size": job.batch_size, "compile": setting, "device": device}
            with contextlib.redirect_stderr(io.StringIO()):
                onward.fit(job.model, loss, job.data, job.optimizer(), out=f"{name}-{turn}", **settings)
            seconds[setting].append(time.perf_counter() - began)
        print(f"| {name}, {steps:,} steps | {min(seconds[False]):.1f} | {min(seconds['auto']):.1f} |")


def loss(model, batch):
    return onward.Mean(models.classify(model, batch, "none"))


def evaluation(device):
    print("\n| Evaluating the convnet on | Plain loop, channels-last, s | Onward, s |\n| --- | --- | --- |")
    job, evaluate, seconds = models.convnet(device == "cuda", None), loop.evaluate, []

    def timed_evaluate(*arguments):
        began = time.perf_counter()
        scores = evaluate(*arguments)
        seconds.append(time.perf_counter() - began)
        return scores

    loop.evaluate = timed_evaluate
    for count in (1000, 10_000):
        data, plain = torch.utils.data.Subset(job.data, range(count)), []
        job.model.to(device, memory_format=torch.channels_last).eval()
        for _ in range(3):
            began = time.perf_counter()
            with torch.no_grad():
                batches = ((x.to(device), y.to(device)) for x, y in torch.utils.data.DataLoader(data, job.batch_size))
                float(sum(models.classify(job.model, batch, "sum") for batch in batches))
            plain.append(time.perf_counter() - began)
        job.model.train()
        settings = {"steps": 3, "eval_every": 1, "batch_size": job.batch_size, "device": device, "out": f"eval-{count}"}
        with contextlib.redirect_stderr(io.StringIO()):
            onward.fit(job.model, loss, job.data, job.optimizer(), validation=data, **settings)
        print(f"| {count:,} images | {min(plain):.2f} | {min(seconds[-3:]):.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", metavar="RECIPE=PATH")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    given = {name: Path(path).resolve() for name, path in (pair.split("=", 1) for pair in options.data)}
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        os.environ |= {"ONWARD_CACHE": f"{root}/data", "TORCHINDUCTOR_CACHE_DIR": f"{root}/compiled"}
        evaluation(options.device)
        short_runs(options.device)
        restart(options.device)
        reporting()
        recipes({"uda": None} | given, options.device)
