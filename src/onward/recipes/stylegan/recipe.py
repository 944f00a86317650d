"""StyleGAN as a recipe: up to four phases a step, in one stage for each side that the networks grow through."""

import copy
import random
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

import onward
from onward import Eval, OnwardError, Phase, Picture, Seeds, Stage, Step, Stream, Update
from onward.generative.data import ImageSet
from onward.generative.drawing import snapshots
from onward.generative.recipe import ImageRecipe
from onward.generative.scoring import Scoring
from onward.generative.warp import Warp
from onward.plan import State
from onward.recipes.stylegan import layouts, sampling
from onward.recipes.stylegan.config import (
    R1,
    Ada,
    Average,
    Data,
    Growing,
    Network,
    Optimizer,
    PathLength,
    Sample,
    Share,
    refuse_what_penalties_rule_out,
)
from onward.recipes.stylegan.discriminator import Discriminator
from onward.recipes.stylegan.generator import Generator, count_at
from onward.recipes.stylegan.growth import Growth, Span
from onward.recipes.stylegan.losses import Losses
from onward.recipes.stylegan.optimizer import adam


class StyleGAN(ImageRecipe):
    batch_size: PositiveInt = Field(default=32, description="Real images per step, at the full side.")
    lr: PositiveFloat = Field(default=0.002, description="The learning rate of both networks.")
    mixing: Share = Field(default=0.9, description="The chance that a batch takes its later styles from a second z.")
    discriminator_steps: PositiveInt = Field(default=1, description="Its steps for each of the generator's.")
    data: Data = Data()
    network: Network = Network()
    r1: R1 = R1()
    path_length: PathLength = PathLength()
    ada: Ada = Ada()
    growing: Growing = Growing()
    optimizer: Optimizer = Optimizer()
    ema: Average = Average()
    sample: Sample = Sample()
    eval: Scoring = Scoring()

    @model_validator(mode="after")
    def _check(self) -> Self:
        start = self.growing.start
        if start and (self.network.version != 1 or self.path_length.weight):
            raise ValueError("Growing needs network.version=1 and path_length.weight=0. Or set growing.start=null.")
        if start and start > self.data.side:
            raise ValueError(f"growing.start={start} is above data.side={self.data.side}. Lower it.")
        refuse_what_penalties_rule_out(self)
        return self

    def state(self) -> State:
        self.sample.class_numbers(self.classes)
        sizes = self.network, self.data.side, self.data.channels, len(self.classes)
        generator = Generator(*sizes)
        state = {"generator": generator, "discriminator": Discriminator(*sizes), "ema": copy.deepcopy(generator)}
        statistics = {"path_mean": 0.0, "strength": float(self.ada.strength), "excess": 0.0}
        return state | {name: torch.tensor(value) for name, value in statistics.items()}

    def weights_from(self, state: State, file: Path) -> dict[str, dict[str, Tensor]]:
        models = layouts.models_in(file)
        if not models.keys() & {"generator", "ema"}:
            raise OnwardError(f"{file} holds no generator. Give one, or a file with both networks.")
        return {"generator": models.get("ema", {})} | {name: models[name] for name in models if name in state}

    def weights_of_run(
        self, state: State, weights: layouts.Weights, facts: dict[str, Any]
    ) -> dict[str, layouts.Weights]:
        """The statistics were those of the other run's data and settings."""
        return {"generator": weights} | {name: {"value": v} for name, v in state.items() if isinstance(v, Tensor)}

    def stages(self, state: State) -> list[Stage]:
        growth = Growth(self.growing, self.data.side, self.batch_size)
        evals = [
            snapshots(self.draw, len(self.classes), self.data.side),
            *self.eval.evals(self.draw, self.images, self.sample.seed),
        ]
        # Small sides are pooled from the largest copy of the data that is kept decoded.
        sets = [self.images, self.images.halved_to_fit()] if self.growing.start else [self.images]
        return [
            self._stage(state, growth, span, sets[-1] if span.side <= sets[-1].settings.side else sets[0], evals)
            for span in growth.spans()
        ]

    def _stage(self, state: State, growth: Growth, span: Span, images: ImageSet, evals: list[Eval]) -> Stage:
        r1, path, slower, group = self.r1, self.path_length, self.discriminator_steps, self.network.group
        if self.batch_size % group:
            raise OnwardError(
                f"batch_size={self.batch_size} does not divide into the discriminator's groups. Use a multiple of "
                f"{group}, or change network.group."
            )
        group *= 2 if path.weight and group % 2 else 1  # path length takes every other sample
        warp = Warp(span.side).to(self.own_device()) if self.ada.target or self.ada.strength else None
        losses = Losses(
            span.side, span.fades, self.data.mirror, self.mixing > 0, r1, path, self.ada, warp, bool(self.growing.start)
        )

        lr, lazy_r1 = self.lr * span.rate_factor, r1.every if r1.weight and r1.every > 1 else None
        d, d_schedule = adam(state["discriminator"], lr, self.optimizer, lazy_every=lazy_r1)
        g, g_schedule = adam(state["generator"], lr, self.optimizer, lazy_every=path.every if path.weight else None)
        phases = [
            Phase(losses.discriminator, d, schedule=d_schedule, name="d"),
            *[Phase(losses.lazy_r1, d, every=r1.every, name="r1")] * bool(lazy_r1),
            Phase(losses.generator, g, schedule=g_schedule, every=slower, name="g"),
            *[Phase(losses.path_length, g, every=slower * path.every, name="path")] * bool(path.weight),
        ]
        cut = partial(_cut, self.mixing, count_at(span.side))
        return Stage(
            state=state,
            data={
                "images": Stream(images.labels if self.is_trained else images.dataset, span.batch_size, group=group),
                "seeds": Stream(Seeds(), span.batch_size, group=group),
            },
            phases=phases,
            updates=[Update(losses.follow), onward.ema(state["generator"], state["ema"], **self.ema.model_dump())],
            schedules={"lod": growth.lod, "cut/d": cut, "cut/g": cut, "cut/path": cut},
            evals=evals,
            notes=[self.images.note(), *self.eval.notes(), *[growth.note()] * bool(self.growing.start)],
            steps=span.steps,
        )

    def draw(self, state: State, seeds: Tensor, labels: Tensor) -> Tensor:
        """Snapshots and scores are never truncated."""
        return sampling.draw(state["ema"], seeds, labels)

    def samples_from(self, state: State) -> Iterator[tuple[str, Picture]]:
        return sampling.pictures(state["ema"], self.sample, self.classes, self.at_a_time)

    def predictions_from(self, state: State, inputs: Sequence[Path], out: Path) -> Iterator[int]:
        raise OnwardError("A generator inverts no images. Train stylegan/encoder on it, and predict with that run.")


def _cut(mixing: float, styles: int, step: Step[float]) -> int:
    return random.randrange(1, styles) if random.random() < mixing else styles


RECIPE = StyleGAN
