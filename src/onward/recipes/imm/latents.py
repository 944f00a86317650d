"""Training on a VAE's latents. A data set is encoded once, into the means and deviations of each image's latent."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from onward import OnwardError
from onward.generative import pixels
from onward.generative.data import ImageSet
from onward.precision import float32
from onward.readers.cache import cached_parts
from onward.readers.extras import explained, quiet
from onward.readers.progress import counted
from onward.readers.weights import digest_of
from onward.recipes.imm.data import Data

IMAGES_IN_A_PART = 4096
MOST_JOINED_BYTES = 2**32

_SPREAD = 0.5


def drawn(stored: Tensor, unit_noise: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """A latent in the model's range, from the stored means and deviations."""
    means, deviations = stored.chunk(2, 1)
    return (means + deviations * unit_noise - mean) * (_SPREAD / deviation)


def scales(data: Data, device: torch.device) -> tuple[Tensor, Tensor]:
    mean, deviation = torch.tensor([data.latent_mean, data.latent_deviation], device=device)[:, :, None, None]
    return mean, deviation


class Vae:
    def __init__(self, data: Data) -> None:
        self.data, name = data, str(Path(data.vae or "").expanduser())
        remedy = "Give the name of a diffusers AutoencoderKL on the Hugging Face hub, or its folder."
        with quiet("diffusers", "latents") as library, explained(f"data.vae: cannot load {data.vae}", remedy):
            options = {"use_safetensors": True, "low_cpu_mem_usage": False, "output_loading_info": True}
            self.network, loading = library.AutoencoderKL.from_pretrained(name, **options)
            if loading["missing_keys"]:
                raise ValueError(f"it has no {next(iter(loading['missing_keys']))}")
        self.network.eval().requires_grad_(False)
        channels, factor = self.network.config.latent_channels, 2 ** (len(self.network.config.block_out_channels) - 1)
        self.shape = channels, data.side // factor, data.side // factor
        if data.side % factor or data.channels != self.network.config.in_channels:
            raise OnwardError(
                f"{data.vae} needs data.channels={self.network.config.in_channels}, and a data.side that is a "
                f"multiple of {factor}."
            )
        if not len(data.latent_mean) == len(data.latent_deviation) == channels:
            raise OnwardError(
                f"{data.vae} has {channels} channels. Give data.latent_mean and data.latent_deviation as many."
            )

    def _parts(self, x: Tensor) -> tuple[Tensor, ...]:
        self.network.to(x.device)
        return x.split(pixels.at_a_time(x.device, self.data.side))

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        with float32(images.device):
            found = (self.network.encode(pixels.encode(part)).latent_dist for part in self._parts(images))
            return torch.cat([torch.cat([latent.mean, latent.std], 1) for latent in found])

    @torch.no_grad()
    def decode(self, x: Tensor) -> Tensor:
        mean, deviation = scales(self.data, x.device)
        with float32(x.device):
            parts = self._parts(x * (deviation / _SPREAD) + mean)
            return torch.cat([pixels.decode(self.network.decode(part).sample) for part in parts])


def are_latents(images: ImageSet) -> bool:
    return getattr(images.source.read(0), "dtype", np.dtype("uint8")).kind == "f"


class Latents(Dataset[tuple[Tensor, Tensor]]):
    """Pairs of stored latents and a class. A latent cannot be mirrored, so mirror images are encoded too."""

    def __init__(self, images: ImageSet, vae: Vae, device: torch.device) -> None:
        self.images, self.vae, self.device, self.given = images, vae, device, are_latents(images)
        if self.given and vae.data.mirror:
            raise OnwardError(f"{images.source.path} holds latents, which cannot be mirrored. Set data.mirror=false.")
        self.labels = images.labels.repeat(1 + vae.data.mirror)
        identity = images.content(torch.arange(len(images))), self.given or digest_of(vae.network), len(self)
        parts = [(identity, start, IMAGES_IN_A_PART) for start in range(0, len(self), IMAGES_IN_A_PART)]
        self.files = dict(enumerate(folder / "latents.npy" for folder in cached_parts("latents", parts, self._make)))
        self.first = torch.from_numpy(np.array(self._parts[0][:256]))  # by which, and its labels, a run knows its data

    def _make(self, number: int, folder: Path) -> None:
        own = torch.arange(number * IMAGES_IN_A_PART, min(len(self), (number + 1) * IMAGES_IN_A_PART))
        work = f"Encoding part {number + 1} of {-(-len(self) // IMAGES_IN_A_PART)}"
        runs = [self._encoded(own[run.start : run.stop]) for run in counted(work, len(own), 64)]
        np.save(folder / "latents.npy", np.concatenate(runs))

    def _encoded(self, places: Tensor) -> Any:
        if self.given:
            return np.stack([self._read(int(self.images.chosen[place])) for place in places])
        images = self.images.read(places % len(self.images))
        images = torch.where(places[:, None, None, None] < len(self.images), images, images.flip(3))
        return self.vae.encode(images.to(self.device)).cpu().numpy()

    def _read(self, index: int) -> Any:
        item, (channels, side, _) = self.images.source.read(index), self.vae.shape
        if isinstance(item, bytes) or item.shape != (2 * channels, side, side) or not np.isfinite(item).all():
            raise OnwardError(
                f"{self.images.source.place(index)} should be finite numbers of shape {[2 * channels, side, side]}: "
                f"{channels} means and {channels} deviations. Check data.side, which counts pixels."
            )
        return item.astype(np.float32)

    @cached_property
    def _parts(self) -> dict[int, Any]:
        return {number: np.load(file, mmap_mode="r") for number, file in self.files.items()}

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        number, place = divmod(index, IMAGES_IN_A_PART)
        return torch.from_numpy(np.array(self._parts[number][place])), self.labels[index]

    def joined_if_small(self) -> Dataset[Any]:
        """As one tensor, which the engine keeps on the device."""
        if sum(part.nbytes for part in self._parts.values()) > MOST_JOINED_BYTES:
            return self
        return TensorDataset(torch.from_numpy(np.concatenate(list(self._parts.values()))), self.labels)
