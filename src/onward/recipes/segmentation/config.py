"""Settings of the segmentation recipe."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from onward import Listed, Section

Side = Annotated[int, Field(ge=8, le=8192)]


class Data(Section):
    path: str | None = Field(default=None, description="A folder or zip with .odgt lists, or with images and masks.")
    train: str | None = Field(default=None, description="The .odgt list to train on. Left out, it is found by name.")
    classes: Annotated[int, Field(ge=2, le=65535)] | None = Field(
        default=None, description="How many there are. Left out, those of the table, or else those in the masks."
    )
    table: str | None = Field(default=None, description="A CSV of class names, ids and colours. Left out, classes.csv.")
    ignore: Listed[NonNegativeInt] | None = Field(
        default=None, description="Mask values that mean unlabelled. Left out, see the docs."
    )
    threshold: int | None = Field(
        default=None, ge=1, le=255, description="For black-and-white masks with soft edges: the grey that is white."
    )
    holdout: NonNegativeInt | None = Field(
        default=None, description="Training images to validate on. Left out, a tenth if the data has no validation."
    )
    skip_bad: bool = Field(default=False, description="Leave out, and count, pairs that cannot be used.")


class Images(Section):
    """How an image becomes an input."""

    sizes: Listed[Side] = Field(default=(300, 375, 450, 525, 600), description="Short sides to draw from.")
    max_size: Side = Field(default=1000, description="The limit of the long side.")
    crop: Side | None = Field(default=None, description="The side of a random square. Left out, whole images.")
    flip: bool = Field(default=True, description="Mirror half of the images.")
    rotate: float = Field(default=0, ge=0, le=180, description="The largest random turn, in degrees.")
    padding: PositiveInt = Field(default=8, le=256, description="An input's sides are multiples of this.")
    label_rate: PositiveInt = Field(default=8, description="The loss is taken at every so many pixels.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.sizes:
            raise ValueError("sizes needs at least one short side")
        if self.padding % self.label_rate:
            raise ValueError(f"padding ({self.padding}) must be a multiple of label_rate ({self.label_rate})")
        return self


class Encoder(Section):
    name: str = Field(default="resnet50.tv_in1k", description="A timm model, or resnet{18,50,101}dilated for CSAIL's.")
    pretrained: bool = Field(default=True, description="False starts from random weights.")
    weights: str | None = Field(default=None, description="A file to start from, in place of timm's weights.")
    normalisation: Literal["own", "bgr"] = Field(
        default="own", description="The model's own mean and deviation, or the BGR offsets of CSAIL's older weights."
    )
    stride: Literal[8, 16, 32] = Field(default=8, description="Pixels for each feature. Dilation keeps it down.")
    drop_stages: NonNegativeInt = Field(default=0, le=3, description="How many of the last stages to leave out.")
    lr: PositiveFloat = Field(default=0.01, description="Its first learning rate.")


class Head(Section):
    kind: Literal["gcu", "ppm", "plain"] = Field(default="gcu", description="What gives each pixel its context.")
    width: PositiveInt = Field(default=512, description="Channels of the classifier, and of each branch of PPM.")
    dropout: float = Field(default=0.1, ge=0, lt=1, description="Channel dropout before the last layer.")
    vertices: Listed[PositiveInt] = Field(default=(2, 4, 8, 32), description="Those of each GCU.")
    vertex_width: PositiveInt = Field(default=256, description="Channels that each GCU adds.")
    vertex_norm: bool = Field(default=True, description="Batch norm after the graph convolution.")
    kmeans_images: NonNegativeInt = Field(
        default=64, description="Images on whose features k-means places the vertices. 0 places them at random."
    )
    weights: str | None = Field(default=None, description="A file to start from.")
    lr: PositiveFloat = Field(default=0.01, description="Its first learning rate.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.vertices:
            raise ValueError("vertices needs at least one unit; for none, set head.kind=plain")
        return self


class Loss(Section):
    auxiliary: float = Field(default=0.4, ge=0, description="The weight of a second classifier, one stage earlier.")
    balance: float = Field(default=0, ge=0, le=1, description="A class weighs its share of pixels to minus this power.")


class BatchNorm(Section):
    frozen: Literal["encoder"] | bool = Field(
        default=False, description="Use the stored statistics everywhere, or in the encoder. Weights still learn."
    )
    momentum: float = Field(default=0.1, gt=0, le=1, description="How quickly the stored statistics follow.")


class Optimizer(Section):
    kind: Literal["sgd", "adamw"] = Field(default="sgd", description="SGD with momentum, or AdamW.")
    momentum: float = Field(default=0.9, ge=0, lt=1, description="SGD's momentum, or AdamW's first decay rate.")
    weight_decay: float = Field(default=1e-4, ge=0, description="Biases, norms and the GCUs' tensors are exempt.")


class Scoring(Section):
    validation: str | None = Field(default=None, description="An .odgt list, or another folder or zip, to score.")
    size: Side | None = Field(default=None, description="The short side at a single scale. Left out, the middle one.")
    sizes: Listed[Side] | None = Field(default=None, description="Those averaged at the end. Left out, images.sizes.")
    overlays: NonNegativeInt = Field(default=6, le=64, description="How many images each validation draws.")
