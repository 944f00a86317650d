"""Pretrained networks that describe images, for scores and for perceptual losses."""

import io
import logging
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onward import OnwardError
from onward.generative.pixels import at_a_time
from onward.precision import float32
from onward.readers.cache import cached
from onward.readers.extras import explained, optional, quiet
from onward.readers.images import IMAGENET
from onward.readers.weights import digest_of, read_file, require_fit

INCEPTION = "inception"

_DINOV2 = "facebook/dinov2-large"


class Extractor:
    """uint8 images to one float32 vector each.

    Attributes:
        label: Names the network and the side at which it looks, as part of a score's name.
    """

    def __init__(self, name: str, weights: str | None, side: int | None) -> None:
        self.network: nn.Module
        self.describe: Callable[[Tensor], Tensor]
        if name.lower() == INCEPTION:
            self._inception(weights, side)
        elif name.lower() == "dinov2" or ("dinov2" in name.lower() and "/" in name and not name.startswith("timm/")):
            self._dinov2(_DINOV2 if name.lower() == "dinov2" else name, weights, side)
        else:
            self._timm(name.lower().removeprefix("timm/"), weights, side)
        self.network.eval().requires_grad_(False)

    def _inception(self, weights: str | None, side: int | None) -> None:
        if side not in (None, 299):
            raise OnwardError("eval.side: FID is defined at 299 pixels. Set eval.side=null.")
        library = optional("torch_fidelity.feature_extractor_inceptionv3", "images")
        file = _existing(weights, "eval.weights") if weights else _fetched(library.URL_INCEPTION_V3)
        # The library would unpickle the file, code and all. It gets a copy that holds only the tensors.
        torch.save(read_file(file), copy := io.BytesIO())
        copy.seek(0)
        try:
            self.network = library.FeatureExtractorInceptionV3(INCEPTION, ["2048"], copy)
        except RuntimeError:
            raise OnwardError(f"eval.weights: {file} is not FID's network. Give {library.URL_INCEPTION_V3}") from None
        self.label, self.side, self.describe = INCEPTION, 299, lambda pixels: self.network(pixels)[0]

    def _dinov2(self, name: str, weights: str | None, side: int | None) -> None:
        if weights:
            raise OnwardError("eval.weights: give DINOv2's folder as eval.features instead.")
        remedy = "Give a name such as facebook/dinov2-small, or a folder with that model."
        with quiet("transformers", "images") as library, explained(f"eval.features: cannot load {name}", remedy):
            self.network = library.AutoModel.from_pretrained(str(Path(name).expanduser()), use_safetensors=True)
        self.side = side or 224
        self.label = f"{Path(name).name}-{self.side}"
        self.describe = lambda pixels: self.network(self._prepared(pixels, "bicubic", *IMAGENET)).pooler_output

    def _timm(self, name: str, weights: str | None, side: int | None) -> None:
        self.network = timm_network(name, weights, "eval.features", "eval.weights")
        config: Any = self.network.pretrained_cfg
        self.side = side or config["input_size"][1]
        if config.get("fixed_input_size") and self.side != config["input_size"][1]:
            raise OnwardError(f"eval.side: {name} takes only {config['input_size'][1]} pixels. Set eval.side=null.")
        self.label = f"{name}-{self.side}"
        self.describe = lambda pixels: self.network(self._prepared(pixels, "bilinear", config["mean"], config["std"]))

    def _prepared(self, pixels: Tensor, mode: str, mean: Any, deviation: Any) -> Tensor:
        x = F.interpolate(pixels.float() / 255, self.side, mode=mode, antialias=pixels.shape[2] > self.side)
        x = (x - x.new_tensor(mean)[:, None, None]) / x.new_tensor(deviation)[:, None, None]
        return x.contiguous(memory_format=torch.channels_last)

    @cached_property
    def identity(self) -> tuple[str, str]:
        return self.label, digest_of(self.network)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """In float32 whatever the run's precision, so that scores can be compared."""
        self.network.to(pixels.device)
        with float32(pixels.device):
            parts = pixels.expand(-1, 3, -1, -1).split(at_a_time(pixels.device, self.side))
            return torch.cat([self.describe(part) for part in parts])


def timm_network(name: str, weights: str | None, setting: str, file_setting: str, **options: Any) -> Any:
    """A pretrained network without its classifier."""
    timm = optional("timm", "images")
    if not timm.is_model(name):
        raise OnwardError(f"{setting}: timm has no {name!r}. timm.list_pretrained() names them all.")
    logging.getLogger("timm").setLevel(logging.ERROR)
    with explained(f"{setting}: cannot get the weights of {name}", f"Give a file as {file_setting}."):
        network = timm.create_model(name, pretrained=not weights, num_classes=0, **options)
    if weights:
        file = _existing(weights, file_setting)
        own = network.state_dict()
        # With features_only, timm flattens its layers, as in features_0.
        given = {key if key in own else key.replace(".", "_", 1): value for key, value in read_file(file).items()}
        given = {key: value for key, value in given.items() if key in own}
        require_fit({name: own}, {name: given}, file, f"Give timm's file for {name}.")
        network.load_state_dict(given)
    return network.to(memory_format=torch.channels_last)


def _existing(weights: str, setting: str) -> Path:
    if not (file := Path(weights).expanduser()).is_file():
        raise OnwardError(f"{setting}: {file} is not a file. Give one, or set it to null for a download.")
    return file


def _fetched(url: str) -> Path:
    """The file's name ends in the first digits of its SHA-256."""

    def make(folder: Path) -> None:
        remedy = f"Download {url} elsewhere and give it as eval.weights, or choose other eval.features."
        with explained("eval.features: cannot fetch FID's Inception weights", remedy):
            torch.hub.download_url_to_file(url, str(folder / "weights.pth"), Path(url).stem.rpartition("-")[2])

    return cached(INCEPTION, url, make) / "weights.pth"
