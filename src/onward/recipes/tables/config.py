"""Settings of the table recipe. The defaults are the published network's."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from onward import Listed, Section


class Data(Section):
    path: str | None = Field(default=None, description="A folder or archive in PubTabNet's or SciTSR's format.")
    format: Literal["pubtabnet", "scitsr"] = Field(default="pubtabnet", description="Which to read, if it has both.")
    holdout: NonNegativeInt | None = Field(
        default=None, description="Training tables to validate on. Left out, a tenth if the data has no validation."
    )
    skip_bad: bool = Field(default=False, description="Go on without tables whose files are missing or damaged.")


class Images(Section):
    scale: float = Field(default=1, ge=0.01, le=16, description="A factor on the size of every image.")
    pixels: int = Field(
        default=800_000, ge=40_000, description="The most in a batch, padding included. A larger table is scaled down."
    )
    bucket: Annotated[Listed[Annotated[int, Field(ge=1, le=128)]], Field(min_length=1, max_length=2)] = Field(
        default=(50, 50), description="The range of heights and of widths in a batch."
    )
    bucket_positions: PositiveInt | None = Field(default=50, description="The range of grid positions in a batch.")
    shrink: float = Field(default=0, ge=0, le=0.5, description="Training shrinks each side by up to this share.")
    contrast: float = Field(
        default=0, ge=0, le=1, description="Training raises grey values to up to e to ± this power."
    )

    @property
    def steps(self) -> tuple[int, int]:
        return self.bucket[0], self.bucket[-1]


class Backbone(Section):
    pretrained: str | None = Field(default="resnet34.tv_in1k", description="timm's name for a plain ResNet's weights.")
    weights: str | None = Field(default=None, description="A file to start from, in place of that download.")
    widths: Listed[PositiveInt] = Field(default=(64, 128, 256, 512), description="The channels of each stage.")
    depths: Listed[PositiveInt] = Field(default=(3, 4, 6, 3), description="The residual blocks of each stage.")
    stride: Literal[1, 2, 4] = Field(default=1, description="That of the first stage. Each later one doubles it.")
    norm: Literal["batch", "frozen", "none"] = Field(default="batch", description="frozen keeps the stored statistics.")
    pyramid: PositiveInt = Field(default=256, description="The channels of the feature pyramid.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 0 < len(self.widths) == len(self.depths) <= 5:
            raise ValueError("widths and depths each need a number for every stage, of one to five")
        return self

    @property
    def multiple(self) -> int:
        """The stride of the last stage."""
        return self.stride << len(self.widths) - 1


class Splitter(Section):
    kind: Literal["pixels", "lines"] = Field(
        default="pixels", description="Classify each pixel, or each whole line of pixels from features pooled along it."
    )
    width: PositiveInt = Field(default=128, description="Its channels, for rows and again for columns.")
    narrowest: PositiveInt = Field(default=1, le=64, description="Thinner separators are widened to this in training.")


class Embedder(Section):
    width: PositiveInt = Field(default=512, description="The channels of a grid position.")
    heads: PositiveInt = Field(default=8, description="Those of every attention.")
    level: PositiveInt | None = Field(default=None, description="The stage that it reads. Left out, the last.")
    convolutions: NonNegativeInt = Field(default=0, description="Residual 3 × 3 layers over the grid.")
    samples: PositiveInt = Field(default=2, le=64, description="Points along each side of a position's 3 × 3 bins.")


class Words(Section):
    name: str | None = Field(default=None, description="A Hugging Face encoder, or its folder, to read the texts too.")
    max_length: int = Field(default=32, ge=4, le=512, description="The most tokens of a grid position.")
    lr: float = Field(default=1e-5, ge=0, description="The encoder's first learning rate.")


class Optimizer(Section):
    kind: Literal["adamw", "muon"] = Field(default="adamw", description="Muon learns more in a short run.")
    betas: Annotated[Listed[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] = Field(
        default=(0.9, 0.999), description="Adam's."
    )
    weight_decay: float = Field(default=0, ge=0, description="Decoupled, and only for matrices and kernels.")


class Merger(Section):
    width: PositiveInt | None = Field(default=None, description="Its channels. Left out, the embedder's.")
    reach: Literal["grid", "cell"] = Field(
        default="grid",
        description="Learn each step's logits on the whole grid, or only in the cell and just beyond it.",
    )


class Loss(Section):
    split: PositiveFloat = Field(default=1, description="The weight of the rows' term, and of the columns'.")
    header: PositiveFloat = Field(default=1, description="The weight of the header's.")
    merge: PositiveFloat = Field(default=1, description="The weight of the merger's.")
    classes: PositiveFloat = Field(default=1, description="The weight of the cell classes'.")


class Scoring(Section):
    path: str | None = Field(default=None, description="Other tables to score: their val and test parts, or else all.")
    beam: PositiveInt = Field(default=6, le=64, description="How many ways to merge the grid are followed at once.")
    blanks: bool = Field(default=True, description="Neighbours must also agree in the blank positions between them.")
    overlays: NonNegativeInt = Field(default=4, le=32, description="How many tables each validation draws.")
