"""Every benchmark, side by side with its peers:

    python benchmarks/run.py                        # all that need no data of yours
    python benchmarks/run.py small gpt --turns 9    # some of them
    python benchmarks/run.py --data imm=cifar10.zip --data stylegan=cats.zip --device cuda

A recipe's cases run if it has --data; UDA brings its own. With --device cuda, all use bf16 and the published batches.
"""

import argparse
import importlib.metadata
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from race import Entry, race

PEERS = ("plain loop", "Ignite", "Accelerate", "Trainer", "Lightning")
#: The steps of a turn on a CPU.
MODELS = {"small": 1000, "convnet": 30, "resnet": 2, "bert": 4, "gpt": 4}
AGAIN = "Onward, started again"  # which finds its compiled code
OTHERS = ("commands", "checkpoints", "two_processes")


class Case(NamedTuple):
    preset: str
    steps: int
    overrides: str = ""
    on_cpu: str = ""  # what makes a published preset fit in two cores' patience
    compiles: bool = False  # on a CPU


IMAGES = "eval.features=null "
RECIPES = {
    "uda/small": Case("uda/small", 10),
    "uda/imdb": Case("uda/imdb", 1, on_cpu="compile=false"),
    "segmentation/small": Case("segmentation/small", 8, "head.kmeans_images=0"),
    "segmentation/ade20k-gcu": Case("segmentation/ade20k-gcu", 1, "head.kmeans_images=0", "batch_size=2 compile=false"),
    "stylegan/small": Case("stylegan/small", 32, IMAGES, compiles=True),
    "stylegan/ada": Case(
        "stylegan/ada",
        16,
        IMAGES + "batch_size=32 network.clamp=null",
        "data.side=32 batch_size=8 precision=fp32 compile=false",
    ),
    "imm/small": Case("imm/small", 12, IMAGES, compiles=True),
    "imm/cifar10": Case(
        "imm/cifar10",
        1,
        IMAGES + "batch_size=128 method.half_target=true method.min_gap=1e-4",
        "batch_size=8 precision=fp32 compile=false",
    ),
    "tables/small": Case("tables/small", 25),
    "tables/pubtabnet": Case("tables/pubtabnet", 1, "backbone.pretrained=null", "images.pixels=200000 compile=false"),
}


def _modes(device):
    """Those of `torch.compile`."""
    return {"": None, ", compiled": "default"} | ({", CUDA graphs": "reduce-overhead"} if device == "cuda" else {})


def model_entries(name, device):
    entries = [
        Entry(peer + suffix, "peers.peer", (peer, name, device, mode))
        for suffix, mode in _modes(device).items()
        for peer in PEERS
    ]
    return [
        *entries,
        Entry("Onward, compile=false", "peers.onward_fit", (name, device, {"compile": False})),
        Entry("Onward", "peers.onward_fit", (name, device, {})),
        Entry(AGAIN, "peers.onward_fit", (name, device, {})),
    ]


def recipe_entries(case, device, data):
    gpu, recipe = device == "cuda", case.preset.partition("/")[0]
    overrides = f"{case.overrides} device={device} {'precision=bf16' if gpu else case.on_cpu}".split()
    overrides += [f"data.path={data}"] * bool(data)
    # torch.compile refuses the baseline's gradient penalties, and cannot capture that of tables.
    modes = _modes(device) if recipe not in ("stylegan", "tables") and (gpu or case.compiles) else {"": None}
    entries = [
        Entry(
            f"Lightning{', channels-last' * last}{suffix}",
            "beside.baseline",
            (case.preset, [*overrides, f"compile={bool(mode)}"], last, mode),
        )
        for suffix, mode in modes.items()
        for last in ([False] if recipe == "uda" else [True] if mode else [False, True])
    ]
    if gpu:
        entries.append(Entry("Onward, compile=true", "peers.onward_train", (case.preset, [*overrides, "compile=true"])))
    entries.append(Entry("Onward", "peers.onward_train", (case.preset, overrides)))
    return entries + [Entry(AGAIN, "peers.onward_train", (case.preset, overrides))] * (
        recipe == "stylegan" and case.compiles
    )


def tabulate(name, ours, others):
    """Prints the case's table, and returns its ratio and its row of the summary."""
    peer = min((entry for entry in others if not entry.ours), key=lambda entry: entry.ratio)
    print(f"\n| {name} | ms a step (range) | × Onward's time | start-up and compiling, s | peak GB | mean loss |")
    print("| --- " * 6 + "|")
    for entry in (*others, ours):
        speed = f"{_ms(entry.median)} ({_ms(min(entry.seconds))}–{_ms(max(entry.seconds))})"
        rest = f"{entry.start_up:.1f} | {entry.peak:.2f} | {statistics.fmean(entry.losses):.3g}"
        print(f"| {entry.name} | {speed} | {entry.ratio:.2f} | {rest} |")
    # Each trainer has its own order of samples and its own dropout masks, so the losses can only agree as draws do.
    theirs, own = (statistics.fmean(entry.losses) for entry in (peer, ours))
    error = math.hypot(*(statistics.stdev(entry.losses) / len(entry.losses) ** 0.5 for entry in (peer, ours)))
    verdict = "agree" if abs(own - theirs) <= max(3 * error, 0.05 * abs(theirs)) else "DIFFER"
    print(
        f"\nThe mean losses {verdict}: {own:.3g} against {theirs:.3g}, with a standard error of {error:.2g}.",
        flush=True,
    )
    again = "".join(f", again {entry.start_up:.1f}" for entry in others if entry.name == AGAIN)
    cells = (
        f"{peer.name}, {_ms(peer.median)}",
        f"{peer.ratio:.2f} ({min(peer.relative):.2f}–{max(peer.relative):.2f})",
        f"{peer.peak:.2f} / {ours.peak:.2f}",
        f"{peer.start_up:.0f} / {ours.start_up:.0f}{again}",
    )
    return peer.ratio, f"| {name} | {' | '.join(cells)} |"


def _ms(seconds):
    return f"{1000 * seconds:,.{max(0, 2 - (seconds >= 0.01) - (seconds >= 0.1))}f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join([*MODELS, *RECIPES, *OTHERS]))
    parser.add_argument("--data", action="append", default=[], metavar="RECIPE=PATH")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the contenders whose name has one of these")
    parser.add_argument(
        "--cache", metavar="DIR", help="keep compiled code here; without it, each case starts from nothing"
    )
    options = parser.parse_args()
    data, gpu = {"uda": None} | dict(given.split("=", 1) for given in options.data), options.device == "cuda"
    possible = [*MODELS, *(name for name in RECIPES if name.partition("/")[0] in data), *OTHERS]
    if unknown := set(options.cases) - set(possible):
        parser.error(f"{unknown.pop()} is no case, or needs --data. These can run: {', '.join(possible)}")
    packages = ("torch", "lightning", "transformers", "accelerate", "pytorch-ignite")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages), f"on {options.device}")

    summary = {}
    for name in options.cases or possible:
        if name in OTHERS:
            given = [f"--device={options.device}", *options.data] if name == "commands" else []
            subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *given], check=True)
            continue
        if case := RECIPES.get(name):
            entries, steps = recipe_entries(case, options.device, data[name.partition("/")[0]]), case.steps
        else:
            entries, steps = model_entries(name, options.device), MODELS[name]
        entries = [e for e in entries if not options.only or any(part in e.name for part in options.only)]
        if len({entry.ours for entry in entries}) < 2:
            parser.error("--only must leave both Onward and a peer")
        large = bool(case and case.on_cpu)
        steps, turns = (max(steps, 64), options.turns) if gpu else (steps, min(options.turns, 2 if large else 99))
        ours = min((entry for entry in entries if entry.ours), key=lambda entry: len(entry.name))  # with no flag
        others = [entry for entry in entries if entry is not ours]
        with tempfile.TemporaryDirectory() as caches:
            warm_up = 32 if gpu else 1 if large else max(4, steps // 2)
            race(ours, others, warm_up, steps, turns, options.cache or caches, at_once=1 if gpu or large else 6)
        summary[name] = tabulate(name, ours, others)

    if summary:
        print("\n| Case | The fastest peer, ms a step | Onward, × as fast (range) | Peak GB | Start-up, s |")
        print("| --- " * 5 + "|", *(row for _, row in summary.values()), sep="\n")
    if users := [summary[name][0] for name in MODELS if name in summary and name != "small"]:
        print(f"\nUsers' models, in geometric mean: {statistics.geometric_mean(users):.2f}×")


if __name__ == "__main__":
    main()
