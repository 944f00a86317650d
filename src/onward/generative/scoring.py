"""Scoring a generator against real images, as an `Eval`."""

import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveInt
from safetensors.torch import load_file, save_file
from torch import Tensor

from onward import Eval, OnwardError, Section, Stream
from onward.generative import distances
from onward.generative.data import ImageSet, shuffled
from onward.generative.features import INCEPTION, Extractor
from onward.generative.pixels import at_a_time
from onward.generative.sources import load_array
from onward.plan import State
from onward.precision import float32
from onward.readers import cache

#: From the state, seeds and classes to uint8 images.
Draw = Callable[[State, Tensor, Tensor], Tensor]

_KIND, _FILE = "features", "features.safetensors"


class Scoring(Section):
    features: str | None = Field(
        default=INCEPTION, description="inception, dinov2, a DINOv2 of the hub or a timm model. null scores nothing."
    )
    weights: str | None = Field(default=None, description="A file with that network's weights, in place of a download.")
    side: PositiveInt | None = Field(default=None, description="The side at which it looks. Left out, its own.")
    count: PositiveInt = Field(default=50_000, le=10**6, description="How many samples are scored.")
    real: int = Field(
        default=50_000, gt=distances.NEIGHBOURS, description="The most real images that they are compared with."
    )
    path: str | None = Field(default=None, description="Those real images. Left out, the training images.")
    folder: str | None = Field(default=None, description="Take only the images in folders of this name, such as test.")
    statistics: str | None = Field(default=None, description="An .npz with `mu` and `sigma`, in place of real images.")
    every: PositiveInt | None = Field(default=None, description="Steps between scores. Left out, only at the end.")

    def notes(self) -> list[str]:
        return [] if self.features else ["Samples are not scored, as eval.features is null."]

    def evals(self, draw: Draw, training: ImageSet, seed: int, sampler: object = None) -> list[Eval]:
        """The network and the real images are opened now, so that what is missing fails before training.

        `sampler` is whatever else `draw` depends on.
        """
        if not self.features:
            return []
        if self.count <= distances.NEIGHBOURS:
            raise OnwardError(f"eval.count: scores need more than {distances.NEIGHBOURS} samples.")
        if self.statistics and (self.path or self.folder):
            raise OnwardError("eval.statistics takes the place of real images. Leave out eval.path and eval.folder.")
        if training.settings.channels == 4:
            raise OnwardError("eval.features: no such network takes data.channels=4. Set it to null.")
        scorer = _Scorer(self, draw, training, seed)
        name = scorer.name("frechet")
        places = Stream(torch.arange(self.count))
        # As keywords these become part of the experiment, so that the best score is never one of another measure.
        reduce = partial(scorer.reduce, against=scorer.key, seed=seed, sampler=sampler)
        every = self.every or "end"
        return [Eval(scorer.measure, places, reduce=reduce, every=every, best="min", monitor=name, name="quality")]  # type: ignore[arg-type]


class _Scorer:
    """Each sample brings the features of its share of the real images, so the processes divide both."""

    def __init__(self, settings: Scoring, draw: Draw, training: ImageSet, seed: int) -> None:
        self.count, self.draw, self.seed = settings.count, draw, seed
        self.extractor = Extractor(settings.features or "", settings.weights, settings.side)
        # The classes are as frequent as in the training images.
        self.labels = training.labels.sort().values[shuffled(self.count) * len(training) // self.count]
        self.moments = self._read_moments(Path(settings.statistics).expanduser()) if settings.statistics else None
        self.key: tuple[object, ...] = self.moments, self.extractor.identity
        self.known: Tensor | None = None
        if self.moments:
            return
        self.images = training
        if settings.path or settings.folder:
            where = {"path": settings.path or training.settings.path, "folder": settings.folder}
            self.images = training.settings.model_copy(update=where | {"classes": 0, "limit": None}).open("eval.path")
        if len(self.images) <= distances.NEIGHBOURS:
            raise OnwardError(f"Scores need at least 4 real images, not {len(self.images)}. Set eval.features=null.")
        self.real = shuffled(len(self.images))[: settings.real].sort().values
        self.key = self.images.content(self.real), self.extractor.identity

    def _read_moments(self, path: Path) -> tuple[Tensor, Tensor]:
        width = self.extractor(torch.zeros(1, 3, 32, 32, dtype=torch.uint8)).shape[1]
        try:
            arrays = load_array(path, path) if path.is_file() else {}
            mean, covariance = (
                torch.from_numpy(np.asarray_chkfinite(arrays[name], np.float64)) for name in ("mu", "sigma")
            )
            return mean.view(width), covariance.view(width, width)
        except (LookupError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile):
            raise OnwardError(
                f"eval.statistics: {path} should be an .npz with `mu` [{width}] and `sigma` [{width}, {width}], the "
                f"finite moments of {self.extractor.label} features."
            ) from None

    def name(self, score: str) -> str:
        """Only the Fréchet distance on Inception's features is FID."""
        return "fid" if (score, self.extractor.label) == ("frechet", INCEPTION) else f"{score}@{self.extractor.label}"

    def measure(self, state: State, places: Tensor) -> dict[str, Tensor]:
        self.device = device = places.device
        first, stop = int(places[0]), int(places[-1]) + 1
        made = self.extractor(self.draw(state, self.seed + places, self.labels[first:stop].to(device)))
        if self.moments:
            return {"made": made}
        share = slice(first * len(self.real) // self.count, stop * len(self.real) // self.count)
        if self.known is None and cache.is_whole(folder := cache.folder_for(_KIND, self.key)):
            self.known = load_file(folder / _FILE)["features"]
        if self.known is not None:
            return {"made": made, "real": self.known[share]}
        parts = filter(len, self.real[share].split(at_a_time(device, self.images.settings.side)))
        real = [self.extractor(self.images.pixels(part).to(device)) for part in parts]
        return {"made": made, "real": torch.cat([made[:0], *real])}

    def reduce(self, features: dict[str, Tensor], **_: object) -> dict[str, Any]:
        device = self.device if self.device.type == "cuda" else torch.device("cpu")
        made, about = features["made"].to(device), {"samples": self.count, "seed": self.seed}
        if self.moments:
            moments = self.moments[0].to(device), self.moments[1].to(device)
            return {self.name("frechet"): distances.frechet(distances.moments(made), moments)} | about
        cache.cached(_KIND, self.key, lambda folder: save_file({"features": features["real"]}, folder / _FILE))
        real = features["real"].to(device)
        with float32(device):
            precision, recall = distances.precision_and_recall(made, real)
        scores = {
            "frechet": distances.frechet(distances.moments(made), distances.moments(real)),
            "kid": distances.kid(made, real),
            "precision": precision,
            "recall": recall,
        }
        return {self.name(name): score for name, score in scores.items()} | about | {"real": len(real)}
