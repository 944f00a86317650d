"""The encoder as a recipe: it learns the codes from which a frozen generator draws a given image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Subset

import onward
from onward import Eval, Mean, OnwardError, Phase, Picture, Section, Seeds, Stage, Stream
from onward.generative import pixels
from onward.generative.data import ImageData, Images, shuffled
from onward.plan import State
from onward.readers.weights import records_of, require_fit
from onward.recipes.stylegan import layouts, predict
from onward.recipes.stylegan.config import Decay, Network, Optimizer, refuse_what_penalties_rule_out
from onward.recipes.stylegan.discriminator import Discriminator
from onward.recipes.stylegan.encoder import Encoder, Widths
from onward.recipes.stylegan.generator import Generator, count_at
from onward.recipes.stylegan.losses import Batch, Terms, logistic, real_images, scores_and_r1
from onward.recipes.stylegan.optimizer import adam
from onward.recipes.stylegan.perception import Perception

Space = Literal["wp", "y"]

_CENTRING_SAMPLES, _SHOWN = 1024, 16


class Data(Images):
    """The side, channels and classes are the generator's."""

    mirror: bool = Field(default=True, description="Train on left-right mirror images too.")
    holdout: PositiveInt = Field(default=200, description="Images kept out of training, to score on. At most a fifth.")


class Loss(Section):
    perceptual: NonNegativeFloat = Field(default=0.17, description="On VGG16's features. 0 needs no download.")
    adversarial: NonNegativeFloat = Field(default=0.08, description="0 leaves the discriminator out.")
    r1: NonNegativeFloat = Field(default=10, description="γ of the discriminator's penalty.")
    vgg_weights: str | None = Field(
        default=None, description="A file with timm's vgg16.tv_in1k, in place of a download."
    )


class Adam(Optimizer):
    betas: tuple[Decay, Decay] = Field(default=(0.9, 0.99), description="Adam's decay rates.")
    early_epsilon: bool = Field(default=True, description="Add ε before the bias correction, as GenForce does.")


class Inversion(onward.Recipe):
    generator: str | None = Field(default=None, description="A StyleGAN run, one of its checkpoints, or a weight file.")
    space: Space = Field(default="wp", description="Predict a w for each layer (wp), or the styles themselves (y).")
    group: PositiveInt = Field(default=4, description="Samples whose standard deviation the discriminator sees.")
    clamp: PositiveFloat | None = Field(default=None, description="The generator's network.clamp, which no file tells.")
    lr: PositiveFloat = Field(default=1e-4, description="The first learning rate of encoder and discriminator.")
    lr_decay: float = Field(default=0.8, gt=0, le=1, description="It falls smoothly, by this factor in so many steps.")
    lr_decay_steps: PositiveInt = Field(default=18229, description="Those steps.")
    data: Data = Data()
    encoder: Widths = Widths()
    loss: Loss = Loss()
    optimizer: Adam = Adam()

    @model_validator(mode="after")
    def _check(self) -> Self:
        refuse_what_penalties_rule_out(self)
        return self

    @cached_property
    def given(self) -> dict[str, layouts.Weights]:
        """The generator, averaged if the file has that, and any discriminator."""
        if not self.generator or not (path := Path(self.generator).expanduser()).exists():
            problem = f"{self.generator} does not exist" if self.generator else "say which one to invert"
            raise OnwardError(f"generator: {problem}. Give a StyleGAN run or a weight file, as generator=PATH.")
        models = layouts.models_in(path)
        generator = models.get("ema") or models.get("generator", {})
        if not {"lod", "mapping.layers.0.weight", "synthesis.outputs.0.weight"} <= generator.keys():
            raise OnwardError(f"generator: {path} holds no StyleGAN generator, ours, GenForce's or NVIDIA's.")
        if generator["lod"] > 0:
            raise OnwardError(f"generator: {path} has not grown to its full side yet. Train it further.")
        return {"generator": generator} | {name: models[name] for name in models.keys() & {"discriminator"}}

    def find_facts(self) -> dict[str, Any]:
        facts = layouts.described(self.given["generator"], self.given.get("discriminator", {}))
        run = records_of(Path(self.generator or "").expanduser())
        if facts["network"]["version"] == 2:
            clamps = self.clamp, *(run[name].get("network", {}).get("clamp") for name in ("config", "found"))
            facts["network"]["clamp"] = next(filter(None, clamps), None)
        return facts | {"names": _class_names(run["found"], facts["classes"])}

    def state(self) -> State:
        facts = self.found_facts
        sizes = Network(**facts["network"], group=self.group), facts["side"], facts["channels"], facts["classes"]
        generator = Generator(*sizes).requires_grad_(False)
        count = count_at(generator.side)
        reads = generator.synthesis.reads if self.space == "y" else [(i, len(generator.w_avg)) for i in range(count)]
        heads = [[width for i, width in reads if min(i // (count // 3), 2) == head] for head in range(3)]
        encoder = Encoder(self.encoder, generator.side, facts["channels"], heads)
        return {"encoder": encoder, "generator": generator, "discriminator": Discriminator(*sizes)}

    def fill_first_weights(self, state: State) -> None:
        own = {name: state[name].state_dict() for name in self.given}
        require_fit(own, self.given, self.generator, "This variant of the networks is not built here.")
        for name, weights in self.given.items():
            state[name].load_state_dict(weights)
        generator = state["generator"]
        seeds = torch.arange(_CENTRING_SAMPLES, device=generator.w_avg.device)
        ws = generator.truncated(generator.mapped(generator.latents(seeds), seeds % (generator.classes or 1)))
        state["encoder"].centre_on(generator.styles(ws) if self.space == "y" else ws.unbind(1))

    def weights_from(self, state: State, file: Path) -> dict[str, layouts.Weights]:
        models = layouts.models_in(file)
        if "encoder" not in models:
            raise OnwardError(f"{file} holds no encoder. Give a generator as generator={file}, without --weights.")
        return self.given | {name: models[name] for name in models.keys() & {"encoder", "discriminator"}}

    def weights_of_run(
        self, state: State, weights: layouts.Weights, facts: dict[str, Any]
    ) -> dict[str, layouts.Weights]:
        return {"encoder": weights, "generator": self.given["generator"]}

    def stages(self, state: State) -> Stage:
        facts, settings = self.found_facts, self.data.model_dump(exclude={"holdout"})
        classes: Any = "auto" if facts["classes"] and self.loss.adversarial else 0  # only the discriminator reads them
        images = ImageData(**settings, side=facts["side"], channels=facts["channels"], classes=classes).open()
        if classes and not images.classes:
            raise OnwardError(f"The discriminator has classes, and {self.data.path} none. Set loss.adversarial=0.")
        if classes:
            images.labels = images.renumbered(facts["names"], "Leave it out, or set loss.adversarial=0.")
        if not (held := min(self.data.holdout, len(images) // 5)):
            raise OnwardError(
                f"{self.data.path} has {len(images)} images. Give at least 5, so that one can be held out."
            )
        unseen, seen = (Subset(images.dataset, part.tolist()) for part in shuffled(len(images)).tensor_split([held]))
        perception = Perception(self.loss.vgg_weights).to(self.own_device()) if self.loss.perceptual else None
        losses = Losses(self.space, self.loss, self.data.mirror, perception)
        decay, phases = self.lr_decay ** (1 / self.lr_decay_steps), []
        for name in ["encoder", "discriminator"] if self.loss.adversarial else ["encoder"]:
            optimizer, schedule = adam(state[name], self.lr, self.optimizer, decay=decay)
            phases.append(Phase(getattr(losses, name), optimizer, schedule=schedule, name=name[0]))
        shown = Stream(Subset(unseen, list(range(min(held, _SHOWN)))))
        group = self.group if self.loss.adversarial else 1
        return Stage(
            state=state,
            data={"images": Stream(seen, group=group), "seeds": Stream(Seeds(), group=group)},
            phases=phases,
            evals=[
                Eval(losses.errors, Stream(unseen), best="min", monitor="mse"),
                Eval(losses.pairs, shown, reduce=_side_by_side, name="reconstructions"),
            ],
            notes=[images.note(), f"{held} of them are held out, to score on."],
        )

    def samples_from(self, state: State) -> Iterator[tuple[str, Picture]]:
        raise OnwardError("An encoder draws no samples. Sample from its generator's run, or use `onward predict`.")

    def predictions_from(self, state: State, inputs: Sequence[Path], out: Path) -> Iterator[int]:
        invert = partial(inverted, self.space, state)
        shape = self.found_facts["channels"], self.found_facts["side"]
        return predict.write(invert, *shape, state["generator"].w_avg.device, self.micro_batch, inputs, out)


def inverted(space: Space, state: State, images: Tensor) -> tuple[list[Tensor], Tensor]:
    """The codes, and the images that the generator draws from them with its stored noise."""
    codes, generator = state["encoder"](images), state["generator"]
    return codes, generator.rendered(codes if space == "y" else generator.styles(torch.stack(codes, 1)))


@dataclass
class Losses:
    space: Space
    weights: Loss
    mirror: bool
    perception: Perception | None

    def encoder(self, state: State, batch: Batch) -> Terms:
        real = real_images(batch, self.mirror)
        _, made = inverted(self.space, state, real)
        terms = self._distances(made, real)
        if self.weights.adversarial:
            scores = state["discriminator"](made, batch["images"][1])
            terms["adversarial"] = Mean(F.softplus(-scores), weight=self.weights.adversarial)
        return terms

    def discriminator(self, state: State, batch: Batch) -> Terms:
        real, labels = real_images(batch, self.mirror), batch["images"][1]
        with torch.no_grad():
            _, made = inverted(self.space, state, real)
        judge = partial(state["discriminator"], labels=labels)
        if not self.weights.r1:
            return logistic(judge(real), judge(made))
        of_real, r1 = scores_and_r1(judge, real)
        return logistic(of_real, judge(made)) | {"r1": Mean(r1, weight=self.weights.r1 / 2)}

    def errors(self, state: State, batch: tuple[Tensor, Tensor]) -> Terms:
        real = pixels.encode(batch[0])
        return self._distances(inverted(self.space, state, real)[1].clamp(-1, 1), real)

    def pairs(self, state: State, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        return {"real": batch[0], "made": pixels.decode(inverted(self.space, state, pixels.encode(batch[0]))[1])}

    def _distances(self, made: Tensor, real: Tensor) -> Terms:
        terms = {"mse": Mean((made - real).square().mean((1, 2, 3)))}
        if self.perception:
            terms["perceptual"] = Mean(self.perception(made, real), weight=self.weights.perceptual)
        return terms


def _class_names(found: dict[str, Any], count: int) -> list[str]:
    """From the facts of an encoder's run, or of a generator's."""
    return found.get("names", found.get("classes")) or [str(number) for number in range(count)]


def _side_by_side(images: dict[str, Tensor]) -> dict[str, Picture]:
    return {"grid": Picture(torch.cat([images["real"], images["made"]]), len(images["real"]))}


RECIPE = Inversion
