"""Inductive Moment Matching as a recipe: one network, one loss, an EMA to sample from."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.utils.data import TensorDataset

import onward
from onward import Eval, Mean, OnwardError, Phase, Picture, Section, Seeds, Stage, Step, Stream
from onward.recipes.imm import data, quality
from onward.recipes.imm.config import Method, Network, Sampling
from onward.recipes.imm.data import Data
from onward.recipes.imm.loss import group_losses
from onward.recipes.imm.network import DigitNetwork
from onward.recipes.imm.sampling import generate, time_grid

State = dict[str, Any]
Decay = Annotated[float, Field(ge=0, lt=1)]

_PER_CLASS_IN_GRID = 16
_MOST_IN_GRID = 400


class Optimizer(Section):
    betas: tuple[Decay, Decay] = Field(default=(0.9, 0.999), description="AdamW's decay rates.")
    weight_decay: float = Field(default=0.0, ge=0, description="AdamW's weight decay.")


class Ema(Section):
    half_life: PositiveFloat = Field(default=50_000, description="Samples after which a step's weights count half.")
    rampup: PositiveFloat | None = Field(default=0.05, description="The half-life's limit, as a share of samples seen.")


class Sample(Sampling):
    count: PositiveInt = Field(default=100, description="How many pictures `onward sample` writes.")
    seed: int = Field(default=0, ge=0, lt=2**62, description="The first picture's seed. The others count up from it.")
    classes: tuple[NonNegativeInt, ...] = Field(default=(), description="Classes to draw, in turn. Left out, all.")


class Scoring(Section):
    count: PositiveInt = Field(default=2000, description="How many samples are scored.")


class IMM(onward.Recipe):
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

    def state(self) -> State:
        if self.method.parametrisation != "identity":
            raise OnwardError("method.parametrisation: this network predicts clean images, so it needs identity.")
        if max(self.sample.classes, default=0) >= self.data.classes:
            raise OnwardError(f"sample.classes: the classes are 0 to {self.data.classes - 1}.")
        if self.sample.guidance != 1 and not self.method.label_dropout:
            raise OnwardError(
                "sample.guidance needs a null class, which method.label_dropout=0 never trains. Set it to 1."
            )
        if self.eval.count <= self.data.classes:
            raise OnwardError(f"eval.count: scoring needs more samples than the {self.data.classes} classes.")
        time_grid(self.method, self.sample)  # refuses impossible times now, not after training
        model = DigitNetwork(self.network, self.data.shape, self.data.classes)
        return {"model": model, "ema": copy.deepcopy(model)}

    def stages(self, state: State) -> Stage:
        pixels, labels = data.load(self.data)
        group, classes = self.method.group_size, self.data.classes
        optimizer = torch.optim.AdamW(state["model"].parameters(), self.lr, **self.optimizer.model_dump())
        shown = torch.arange(min(classes * _PER_CLASS_IN_GRID, _MOST_IN_GRID))
        grid = Stream(TensorDataset(shown, shown // _PER_CLASS_IN_GRID))
        scored = self.sample.seed + torch.arange(self.eval.count)
        return Stage(
            state=state,
            data={
                "images": Stream(TensorDataset(pixels, labels), group=group),
                "seeds": Stream(Seeds(), group=group),
            },
            phases=[Phase(self.loss, optimizer, schedule=self.rate)],
            updates=[onward.ema(state["model"], state["ema"], **self.ema.model_dump())],
            evals=[
                Eval(self.draw, grid, reduce=_grid, name="samples"),
                Eval(
                    self.draw,
                    Stream(TensorDataset(scored, scored % classes)),
                    reduce=partial(_scores, pixels, labels),
                    every="end",
                    name="quality",
                ),
            ],
        )

    def loss(self, state: State, batch: dict[str, Any]) -> Mean:
        pixels, labels = batch["images"]
        return Mean(group_losses(state["model"], self.method, data.encode(pixels), labels, batch["seeds"]))

    def rate(self, step: Step[float]) -> float:
        rising = (step.index + 1) / self.lr_warmup if self.lr_warmup else 1
        falling = (1 - step.fraction) / self.lr_decay if self.lr_decay else 1
        return min(1, rising, falling)

    def draw(self, state: State, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        seeds, labels = batch
        images = generate(state["ema"], self.method, self.sample, seeds, labels, self.data.shape)
        return {"pixels": data.decode(images), "labels": labels}

    def samples_from(self, state: State) -> Iterator[tuple[str, Picture]]:
        device = next(state["ema"].parameters()).device
        classes = torch.tensor(self.sample.classes or range(self.data.classes), device=device)
        every_seed = self.sample.seed + torch.arange(self.sample.count, device=device)
        first: list[Tensor] = []
        for seeds in every_seed.split(self.micro_batch or self.batch_size or 256):
            labels = classes[seeds % len(classes)]
            pixels = self.draw(state, (seeds, labels))["pixels"].cpu()
            first += pixels[: _MOST_IN_GRID - len(first)]
            for seed, label, image in zip(seeds.tolist(), labels.tolist(), pixels, strict=True):
                yield f"seed{seed:06d}-class{label}", Picture(image)
        columns = len(classes) * max(1, round(math.sqrt(len(first)) / len(classes)))
        yield "grid", Picture(torch.stack(first), columns)


def _grid(drawn: dict[str, Tensor]) -> dict[str, Picture]:
    return {"grid": Picture(drawn["pixels"], _PER_CLASS_IN_GRID)}


def _scores(pixels: Tensor, labels: Tensor, drawn: dict[str, Tensor]) -> dict[str, float]:
    return quality.scores(drawn["pixels"], drawn["labels"], pixels, labels)


RECIPE = IMM
