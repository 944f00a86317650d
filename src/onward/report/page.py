"""The page: its data, Plotly and our script, in one file. The script puts every name in as text."""

import base64
import contextlib
import io
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from plotly.offline import get_plotlyjs

from onward.catalogue import written
from onward.report.curves import Curve, curves_of
from onward.run.pictures import pictures_in
from onward.run.summary import Summary, duration

MOST_PICTURES, MOST_FRAMES, LARGEST_SIDE = 200, 16, 768  # in the page; of one name in one run; in pixels

_KINDS_OF_TIME = ("compute", "loading", "communication", "saving", "evaluation")


def page(paths: Sequence[Path]) -> str:
    shared = Path(os.path.commonpath([path.resolve().parent for path in paths]))
    runs = [_describe(path, str(path.resolve().relative_to(shared)), MOST_PICTURES // len(paths)) for path in paths]
    data = json.dumps(runs, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    template, script = (
        (resources.files("onward.report") / name).read_text("utf-8") for name in ("page.html", "page.js")
    )
    scripts = f'<script type="application/json" id="runs">{data}</script>\n<script>{get_plotlyjs()}</script>\n'
    return template.replace("</body>", f"{scripts}<script>{script}</script>\n</body>")


def _describe(path: Path, name: str, pictures: int) -> dict[str, Any]:
    run, curves = Summary(path), curves_of(path)
    skipped = {key: curves.pop(key) for key in list(curves) if key.rpartition("/")[2] == "skipped"}
    time = _time(curves)
    starts = [event for event in run.events if event["event"] == "started"]
    return {
        "name": name,
        "state": run.state,
        "remark": run.remark,
        "progress": f"{run.step:,} / {run.steps:,}",
        "best": run.best_in_words,
        "settings": _settings(run),
        "scores": {key: _last(curve) for key, curve in curves.items() if _is_score(key, curves)},
        "curves": {key: curve.thinned() for key, curve in curves.items() if key != "samples"},
        "restarts": [event["step"] for event in starts[1:]],
        "events": run.events[-200:],
        "skipped": {key: _skips(curve) for key, curve in skipped.items()},
        "time": time,
        "took": duration(sum(time.values())) if time else "",
        "pictures": _pictures(path, pictures),
    }


def _settings(run: Summary) -> dict[str, str]:
    """A script's learning rate and optimizer are in no setting, but among the facts of its experiment."""
    facts = {} if "recipe" in run.config else run.experiment
    plain = {
        k: v for k, v in facts.items() if k.rpartition("/")[2].partition(".")[0] in ("lr", "optimizer", "batch_size")
    }
    values = run.config | {key: value for key, value in plain.items() if not isinstance(value, dict)}
    return {key: written(value) for key, value in values.items()}


def _is_score(key: str, curves: dict[str, Curve]) -> bool:
    """Each phase logs a gradient norm beside its terms, and no eval does."""
    prefixes = (key[: end + 1] for end, letter in enumerate(key) if letter == "/")
    return "/" in key and not key.startswith(("time/", "lr/")) and not any(f"{p}grad_norm" in curves for p in prefixes)


def _last(curve: Curve) -> str:
    return f"{curve.values[-1]:.4g}".replace("nan", "not finite")


def _skips(curve: Curve) -> dict[str, Any]:
    return {"count": int(np.nansum(curve.values)), "steps": curve.steps[:: -(-len(curve.steps) // 100)].tolist()}


def _time(curves: dict[str, Curve]) -> dict[str, float]:
    """The seconds of each kind. A row's rate leaves evaluation out, and its shares do not. They leave `curves`."""
    shares = {kind: curves.pop(f"time/{kind}") for kind in _KINDS_OF_TIME if f"time/{kind}" in curves}
    if len(shares) < len(_KINDS_OF_TIME):
        return {}
    samples, rates, evaluation = curves["samples"], curves["time/samples_per_second"], shares["evaluation"]
    timed = np.isin(samples.steps, evaluation.steps)  # an older release logged no shares
    seconds = (np.diff(samples.values, prepend=0) / rates.values)[timed] / (1 - evaluation.values)
    return {kind: float(np.nansum(seconds * share.values)) for kind, share in shares.items()}


def _pictures(run: Path, most: int) -> dict[str, list[tuple[int, str]]]:
    """For each name, frames that are spread evenly, ending with the last."""
    found = defaultdict(list)
    for name, step, path in pictures_in(run):
        found[name].append((step, path))
    frames, pictures = min(MOST_FRAMES, max(1, most // (len(found) or 1))), defaultdict(list)
    for name, files in found.items():
        for index in np.unique(np.linspace(len(files) - 1, 0, frames).round().astype(int)):
            with contextlib.suppress(OSError), Image.open(files[index][1]) as image:  # it may be half written
                image.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
                image.save(encoded := io.BytesIO(), "WEBP", quality=90, method=1)
                address = f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"
                pictures[name].append((files[index][0], address))
    return pictures
