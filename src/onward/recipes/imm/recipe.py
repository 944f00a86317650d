"""Inductive Moment Matching as a recipe: one network, one loss, an EMA to sample from."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator
from torch import Tensor, nn

import onward
from onward import Eval, Mean, OnwardError, Phase, Picture, Section, Seeds, Stage, Step, Stream, keyed
from onward.generative import pixels, scoring
from onward.generative.data import ImageSet
from onward.generative.drawing import Drawing, snapshots
from onward.generative.recipe import Ema, ImageRecipe
from onward.generative.warp import Warp
from onward.muon import Muon
from onward.plan import State
from onward.readers.weights import read_models
from onward.recipes.imm import augment, latents, quality
from onward.recipes.imm.config import Method, Network, Sampling
from onward.recipes.imm.data import Data
from onward.recipes.imm.dit import DiT
from onward.recipes.imm.loss import group_losses
from onward.recipes.imm.mlp import DigitNetwork
from onward.recipes.imm.process import Salt
from onward.recipes.imm.sampling import generate, time_grid
from onward.recipes.imm.unet import UNet

Decay = Annotated[float, Field(ge=0, lt=1)]

_COARSE = "bf16 rounds away much of what the two passes differ by. Use precision=fp16 method.half_target=true."
_PIXELS = "pixels"


class Optimizer(Section):
    kind: Literal["adamw", "radam", "muon"] = Field(default="adamw", description="Muon acts on a UNet's kernels.")
    betas: tuple[Decay, Decay] = Field(default=(0.9, 0.999), description="Its decay rates.")
    weight_decay: float = Field(default=0.0, ge=0, description="Its weight decay, decoupled from the gradient.")


class Sample(Drawing, Sampling):
    pass


class Scoring(scoring.Scoring):
    features: str | None = Field(
        default=_PIXELS, description="inception, dinov2, a timm model, or pixels for tiny images with classes."
    )
    count: int = Field(default=2000, gt=0, le=10**6, description="How many samples are scored.")


@dataclass
class Loss:
    """Attributes:
    warp: For augmentation, if there is any.
    scales: The mean and deviation of latents, if the batches hold such.
    """

    method: Method
    data: Data
    warp: Warp | None
    scales: tuple[Tensor, Tensor] | None

    def __call__(self, state: State, batch: dict[str, Any]) -> Mean:
        (stored, labels), seeds, edits = batch["images"], batch["seeds"], None
        if self.scales:
            noise = keyed.normal(seeds, stored.shape[1] // 2, *stored.shape[2:], salt=Salt.LATENT)
            x = latents.drawn(stored, noise, *self.scales)
        else:
            x = pixels.encode(stored)
            x = pixels.mirrored(x, seeds, Salt.MIRROR) if self.data.mirror else x
        if self.warp:
            x, edits = augment.augmented(self.warp, x, augment.draw(seeds, self.data.augment))
        return Mean(group_losses(state["model"], self.method, x, labels, seeds, edits))


class IMM(ImageRecipe):
    lr: PositiveFloat = Field(default=1e-3, description="The peak learning rate.")
    lr_warmup: NonNegativeInt = Field(default=0, description="Steps over which the rate rises.")
    lr_decay: float = Field(default=0, ge=0, le=1, description="The last share of the run, in which it falls to 0.")
    optimizer: Optimizer = Optimizer()
    ema: Ema = Ema()
    data: Data = Data()
    method: Method = Method()
    network: Network = Network()
    sample: Sample = Sample()
    eval: Scoring = Scoring()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.network.kind == "mlp" and (self.method.parametrisation != "identity" or self.data.vae):
            raise ValueError(
                "The MLP predicts clean pixels, so it needs identity as method.parametrisation, and no VAE."
            )
        if self.data.augment and (self.network.kind != "unet" or self.data.vae):
            raise ValueError("data.augment is for a UNet on pixels, which alone reads its labels. Set it to 0.")
        if self.optimizer.kind == "muon" and (self.network.kind != "unet" or self.shard):
            raise ValueError("Muon works on the whole kernels of a UNet, without shard. Set optimizer.kind=adamw.")
        if self.sample.guidance != 1 and not self.method.label_dropout:
            raise ValueError(
                "sample.guidance needs a null class, which method.label_dropout=0 never trains. Set it to 1."
            )
        return self

    def open_images(self) -> ImageSet:
        return self.data.open() if self.data.path or self.network.kind != "mlp" else self.data.digits()

    @cached_property
    def vae(self) -> latents.Vae:
        return latents.Vae(self.data)

    def find_facts(self) -> dict[str, Any]:
        return super().find_facts() | ({"latent": list(self.vae.shape)} if self.data.vae else {})

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of what the network takes."""
        return tuple(self.found_facts["latent"]) if self.data.vae else self.data.shape

    def state(self) -> State:
        self.sample.class_numbers(self.classes)
        time_grid(self.method, self.sample)  # refuses impossible times now, not after training
        unet = partial(UNet, augmented=self.data.augment > 0)
        make: Any = {"mlp": DigitNetwork, "unet": unet, "dit": DiT}[self.network.kind]
        model = make(self.network, self.shape, len(self.classes))
        return {"model": model, "ema": copy.deepcopy(model)}

    def weights_from(self, state: State, file: Path) -> dict[str, Tensor]:
        """The released layout has `model.` before each key, and fixed filters. Of several models, `ema` is taken."""
        weights = read_models(file)
        weights = {key.removeprefix("ema."): v for key, v in weights.items() if key.startswith("ema.")} or weights
        weights = {key.removeprefix("module.").removeprefix("model."): value for key, value in weights.items()}
        return {key: value for key, value in weights.items() if not key.endswith("resample_filter")}

    def stages(self, state: State) -> Stage:
        device, group, images = self.own_device(), self.method.group_size, self.images
        evals = [snapshots(self.draw, len(self.classes), self.data.side), *self._scores()]
        dataset: Any = images.labels  # which is as long as the data, and costs nothing
        if not self.is_trained:
            dataset = latents.Latents(images, self.vae, device).joined_if_small() if self.data.vae else images.dataset
        warp = Warp(self.data.side).to(device) if self.data.augment else None
        loss = Loss(self.method, self.data, warp, latents.scales(self.data, device) if self.data.vae else None)
        return Stage(
            state=state,
            data={"images": Stream(dataset, group=group), "seeds": Stream(Seeds(), group=group)},
            phases=[Phase(loss, self._optimizer(state["model"]), schedule=self.rate)],
            updates=[onward.ema(state["model"], state["ema"], **self.ema.model_dump())],
            evals=evals,
            notes=[images.note(), *self.eval.notes(), *[_COARSE] * (self.precision == "bf16" and not self.is_trained)],
        )

    def _optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        radam = partial(torch.optim.RAdam, decoupled_weight_decay=True)
        make: Any = {"adamw": torch.optim.AdamW, "radam": radam, "muon": Muon}[self.optimizer.kind]
        return make(model.parameters(), self.lr, self.optimizer.betas, weight_decay=self.optimizer.weight_decay)

    def _scores(self) -> list[Eval]:
        settings = self.eval
        if (
            settings.features
            and self.data.vae
            and latents.are_latents(self.images)
            and not (settings.path or settings.statistics)
        ):
            raise OnwardError("Latents give no real images to score against. Set eval.path, or eval.features=null.")
        if (settings.features or "").lower() == _PIXELS:
            return [quality.evaluation(self.draw, self.images, settings, self.sample.seed)]
        sampler = tuple(self.sample.model_dump(include=set(Sampling.model_fields)).values())
        return settings.evals(self.draw, self.images, self.sample.seed, sampler)

    def rate(self, step: Step[float]) -> float:
        falling = (1 - step.fraction) / self.lr_decay if self.lr_decay else 1
        return min(step.warmed(self.lr_warmup), falling)

    def draw(self, state: State, seeds: Tensor, labels: Tensor) -> Tensor:
        x = generate(state["ema"], self.method, self.sample, seeds, labels, self.shape)
        return self.vae.decode(x) if self.data.vae else pixels.decode(x)

    def samples_from(self, state: State) -> Iterator[tuple[str, Picture]]:
        return self.sample.pictures(partial(self.draw, state), self.classes, self.own_device(), self.at_a_time)


RECIPE = IMM
