"""The losses of one stage, and the statistics that follow them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from onward import Mean, Step, keyed
from onward.generative import pixels
from onward.generative.warp import Warp
from onward.plan import State
from onward.recipes.stylegan import augment
from onward.recipes.stylegan.config import R1, Ada, PathLength
from onward.recipes.stylegan.filters import doubled
from onward.recipes.stylegan.generator import Generator, Salt, count_at

Batch = dict[str, Any]
Terms = dict[str, Mean]

#: Added to a sample's seed, so that each use draws afresh.
REAL, JUDGED, PENALISED, GENERATED, MEASURED = range(5)

_W_AVG_RATE, _PATH_RATE, _ADA_EVERY = 0.005, 0.01, 4


def scores_and_r1(judge: Callable[[Tensor], Tensor], images: Tensor) -> tuple[Tensor, Tensor]:
    """The scores, and the squared norm of their sum's gradient at each image. `torch.func` lets this compile."""

    def total(images: Tensor) -> tuple[Tensor, Tensor]:
        scores = judge(images)
        return scores.sum(), scores

    gradient, scores = torch.func.grad(total, has_aux=True)(images)
    return scores, gradient.square().sum((1, 2, 3))


def path_lengths(render: Callable[[Tensor], Tensor], ws: Tensor, unit_noise: Tensor) -> Tensor:
    gradient = torch.func.grad(lambda ws: (render(ws) * unit_noise).sum() / unit_noise.shape[2])(ws)
    return gradient.square().sum(2).mean(1).sqrt()


def logistic(of_real: Tensor, of_fake: Tensor) -> Terms:
    return {"real": Mean(F.softplus(-of_real)), "fake": Mean(F.softplus(of_fake))}


def faded(images: Tensor, fade: Tensor) -> Tensor:
    """Real images with as much detail as a generator in mid-fade has."""
    return images + fade * (doubled(F.avg_pool2d(images, 2)) - images)


def real_images(batch: Batch, mirror: bool) -> Tensor:
    images = pixels.encode(batch["images"][0])
    return pixels.mirrored(images, batch["seeds"], Salt.MIRROR) if mirror else images


@dataclass
class Losses:
    """Attributes:
    side: At which this stage trains.
    fades: Whether that side is still fading in.
    warp: For augmentation, if there is any.
    """

    side: int
    fades: bool
    mirror: bool
    mixes: bool
    r1: R1
    path: PathLength
    ada: Ada
    warp: Warp | None
    grows: bool = False

    def discriminator(self, state: State, batch: Batch, step: Step[Tensor]) -> Terms:
        labels, seeds, terms = batch["images"][1], batch["seeds"] + JUDGED, {}
        with torch.no_grad():
            fake, _ = self._fake(state["generator"], seeds, labels, step, step["cut/d"])
        if self.r1.weight and self.r1.every == 1:
            of_real, terms["r1"] = self._with_r1(state, batch, step, REAL)
            of_fake = self._judged(state, step, labels, seeds, fake)
        else:  # in one pass. Groups are runs of samples, so none holds both kinds
            seeds, images = torch.cat([batch["seeds"] + REAL, seeds]), torch.cat([self._real(batch, step), fake])
            of_real, of_fake = self._judged(state, step, labels.repeat(2), seeds, images).chunk(2)
        terms |= logistic(of_real, of_fake)
        if self.grows:
            terms["side"] = Mean((state["generator"].side / 2 ** step["lod"]).expand(len(fake)))
        if self.warp and self.ada.target:
            terms |= {"sign": Mean(of_real.detach().sign()), "strength": Mean(state["strength"].expand(len(fake)))}
        return terms

    def lazy_r1(self, state: State, batch: Batch, step: Step[Tensor]) -> Terms:
        return {"penalty": self._with_r1(state, batch, step, PENALISED)[1]}

    def generator(self, state: State, batch: Batch, step: Step[Tensor]) -> Terms:
        labels, seeds = batch["images"][1], batch["seeds"] + GENERATED
        fake, w = self._fake(state["generator"], seeds, labels, step, step["cut/g"])
        return {
            "fake": Mean(F.softplus(-self._judged(state, step, labels, seeds, fake))),
            "w": Mean(w, weight=0, keep=1),
        }

    def path_length(self, state: State, batch: Batch, step: Step[Tensor]) -> Terms:
        """On every other sample. It pulls towards the mean from before this step, which all pieces know."""
        generator, (real, labels), seeds = state["generator"], batch["images"], batch["seeds"][::2] + MEASURED
        ws, _ = self._ws(generator, seeds, labels[::2], step["cut/path"])
        probe = keyed.normal(seeds, real.shape[1], self.side, self.side, salt=Salt.PROBE)
        lengths = path_lengths(lambda ws: generator.rendered(generator.styles(ws), seeds), ws, probe)
        penalty = Mean((lengths - state["path_mean"]).square(), weight=self.path.weight * self.path.every)
        return {"penalty": penalty, "length": Mean(lengths.detach())}

    def follow(self, state: State, means: dict[str, Tensor], step: Step[Tensor]) -> None:
        """The update of all that has no gradient. `means` has the terms of the phases that ran."""
        state["generator"].lod.copy_(step["lod"])
        if "g/w" in means:
            state["generator"].w_avg.lerp_(means["g/w"].float(), _W_AVG_RATE)
        if "path/length" in means:
            state["path_mean"].lerp_(means["path/length"].float(), _PATH_RATE)
        if self.ada.target:
            excess, due = state["excess"] + means["d/sign"] - self.ada.target, step.index % _ADA_EVERY == _ADA_EVERY - 1
            change = excess.sign() * (_ADA_EVERY * step.batch_size / self.ada.images)
            state["strength"].add_(torch.where(due, change, 0)).clamp_(0, 1)
            state["excess"].copy_(torch.where(due, 0, excess))

    def _fade(self, step: Step[Tensor]) -> Tensor | None:
        return step["lod"].frac() if self.fades else None

    def _real(self, batch: Batch, step: Step[Tensor]) -> Tensor:
        images, fade = real_images(batch, self.mirror), self._fade(step)
        images = F.avg_pool2d(images, images.shape[2] // self.side) if images.shape[2] > self.side else images
        return images if fade is None else faded(images, fade)

    def _ws(self, generator: Generator, seeds: Tensor, labels: Tensor, cut: Tensor) -> tuple[Tensor, Tensor]:
        """One w for each style, of which those from `cut` on come from a second z; and the first w."""
        if not self.mixes:
            w = generator.mapped(generator.latents(seeds), labels)
            return w[:, None].repeat(1, count_at(self.side), 1), w
        z = torch.cat([generator.latents(seeds), generator.latents(seeds, Salt.SECOND_LATENT)])
        w, other = generator.mapped(z, labels.repeat(2)).chunk(2)
        places = torch.arange(count_at(self.side), device=w.device)[:, None]
        return torch.where(places < cut, w[:, None], other[:, None]), w

    def _fake(
        self, generator: Generator, seeds: Tensor, labels: Tensor, step: Step[Tensor], cut: Tensor
    ) -> tuple[Tensor, Tensor]:
        ws, w = self._ws(generator, seeds, labels, cut)
        return generator.rendered(generator.styles(ws), seeds, self._fade(step)), w.detach()

    def _judged(self, state: State, step: Step[Tensor], labels: Tensor, seeds: Tensor, images: Tensor) -> Tensor:
        if self.warp:
            strength = state["strength"] if self.ada.target else images.new_full((), self.ada.strength)
            draws = augment.draw(seeds, strength, self.side)
            images = augment.recoloured(augment.moved(self.warp, images, draws), draws)
        return state["discriminator"](images, labels, self._fade(step))

    def _with_r1(self, state: State, batch: Batch, step: Step[Tensor], use: int) -> tuple[Tensor, Mean]:
        """The method takes R1 on images enlarged to the full side, where a pixel's gradient is shared by its copies."""
        judge = partial(self._judged, state, step, batch["images"][1], batch["seeds"] + use)
        scores, r1 = scores_and_r1(judge, self._real(batch, step))
        copies = (state["generator"].side // self.side) ** 2
        return scores, Mean(r1 / copies, weight=self.r1.weight / 2 * self.r1.every)
