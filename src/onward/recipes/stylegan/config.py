"""Settings of StyleGAN. The defaults are those of StyleGAN2 at full size."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from onward import Listed, Recipe, Section
from onward.generative.data import ImageData
from onward.generative.drawing import Drawing
from onward.generative.recipe import Ema

Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


def _power_of_two(side: int) -> int:
    if side not in [2**power for power in range(3, 11)]:
        raise ValueError("should be a power of two from 8 to 1024. Images of any size are resized to it")
    return side


Side = Annotated[int, AfterValidator(_power_of_two)]


class Data(ImageData):
    side: Side = Field(default=256, description="The middle square of each image is resized to this.")
    channels: Literal[1, 3] = Field(default=3, description="1 for grey, 3 for colour.")
    mirror: bool = Field(default=True, description="Train on left-right mirror images too.")


class Network(Section):
    version: Literal[1, 2] = Field(default=2, description="StyleGAN or StyleGAN2.")
    base: PositiveInt = Field(default=32768, description="A layer has this many channels, divided by its side.")
    widest: PositiveInt = Field(default=512, description="But at most this many.")
    latent: PositiveInt = Field(default=512, description="The width of z.")
    style: PositiveInt = Field(default=512, description="The width of w and of the mapping's layers.")
    mapping_layers: int = Field(default=8, ge=1, le=64, description="The depth of the mapping from z to w.")
    skips: bool = Field(default=True, description="Version 2: the discriminator is residual.")
    group: PositiveInt = Field(default=4, description="Samples whose standard deviation the discriminator sees.")
    conditioning: Literal["ada", "genforce"] = Field(
        default="ada", description="With classes: embeddings and a projected score, or a joined z and a score for each."
    )
    label_layers: int = Field(default=8, ge=1, le=64, description="The depth of ADA's mapping in the discriminator.")
    clamp: PositiveFloat | None = Field(default=None, description="Version 2: limits activations, as fp16 needs.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.version == 1 and self.clamp:
            raise ValueError("clamp is for version 2. Set network.clamp=null")
        return self

    def width(self, side: int) -> int:
        return max(1, min(self.base // side, self.widest))


class R1(Section):
    weight: NonNegativeFloat = Field(default=10, description="γ. 0 turns it off.")
    every: PositiveInt = Field(default=16, description="Steps between two. With 1 it is a term of the main loss.")


class PathLength(Section):
    weight: NonNegativeFloat = Field(default=2, description="0 turns it off.")
    every: PositiveInt = Field(default=4, description="The generator's steps between two.")


class Ada(Section):
    target: float | None = Field(
        default=None, gt=0, lt=1, description="The mean sign of real scores that the strength is steered to keep."
    )
    strength: Share = Field(default=0, description="The chance of each transform: at the start, or without a target.")
    images: PositiveInt = Field(default=500_000, description="Images in which the strength can go from 0 to 1.")


class Growing(Section):
    start: Side | None = Field(default=None, description="Version 1: the first side. Left out, nothing grows.")
    stable: PositiveInt = Field(default=600_000, description="Images at each side.")
    fade: PositiveInt = Field(default=600_000, description="Images in which the next side fades in.")
    batch_factors: Listed[PositiveInt] = Field(
        default=(8, 4, 2, 1), min_length=1, description="On batch_size, at sides 8, 16 and so on. The last one holds."
    )
    rate_factors: Listed[PositiveFloat] = Field(
        default=(1, 1, 1, 1, 1.5, 2, 3), min_length=1, description="The same, on the learning rate."
    )


def refuse_what_penalties_rule_out(settings: Recipe) -> None:
    if settings.shard or settings.recompute:
        raise ValueError("Gradient penalties work with neither shard nor recompute. Save memory with micro_batch.")


class Optimizer(Section):
    betas: tuple[Decay, Decay] = Field(default=(0, 0.99), description="Adam's decay rates.")
    early_epsilon: bool = Field(default=False, description="Add ε before the bias correction, as GenForce does.")


class Average(Ema):
    half_life: PositiveFloat = Field(default=10_000, description="Images after which a step's weights count half.")
    rampup: PositiveFloat | None = Field(default=None, description="The half-life's limit, as a share of images seen.")


class Sample(Drawing):
    kind: Literal["single", "mixing", "interpolation"] = Field(
        default="single", description="A picture for each seed, a grid that crosses their styles, or a walk among them."
    )
    truncation: float = Field(default=1, ge=-2, le=2, description="ψ: below 1, images are more typical, less varied.")
    truncated_styles: PositiveInt = Field(default=8, description="How many of the first styles that applies to.")
    cut: PositiveInt = Field(
        default=4, description="Mixing: this many styles come from the row, the rest from the column."
    )
    frames: int = Field(default=8, ge=1, le=1000, description="Interpolation: pictures from one seed to the next.")
