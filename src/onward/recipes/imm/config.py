"""Settings of Inductive Moment Matching (arXiv 2503.07565). The defaults of `Method` are the paper's for CIFAR-10."""

from itertools import pairwise
from typing import Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from onward import Section


class Method(Section):
    """The noising process, the model f(x_t, t, s) around the network, the training times and the loss."""

    schedule: Literal["fm", "vp_cosine"] = Field(
        default="fm", description="α and σ of x_t = α·x + σ·ε: (1 − t, t) for fm, (cos πt/2, sin πt/2) for vp_cosine."
    )
    sigma_data: float = Field(default=0.5, gt=0, description="Standard deviation of the noise ε.")
    t_min: float = Field(default=0.006, ge=0, lt=1, description="The lowest time, at which sampling ends.")
    t_max: float = Field(default=0.994, gt=0, lt=1, description="The highest time, at which sampling starts.")

    parametrisation: Literal["identity", "simple_edm", "euler_fm"] = Field(
        default="simple_edm",
        description="What the network predicts: the clean image (identity), a mix of image and noise with unit "
        "variance (simple_edm), or the velocity (euler_fm, with the fm schedule only).",
    )
    time_embedding: Literal["identity", "stride"] = Field(
        default="identity", description="The network's second time input: s (identity) or t − s (stride)."
    )

    times: Literal["uniform", "lognormal"] = Field(
        default="uniform", description="How t, and s below it, are drawn: uniformly, or with ln η normal (η = σ/α)."
    )
    log_eta_mean: float = Field(default=-1.1, description="Mean of ln η for lognormal times.")
    log_eta_std: float = Field(default=2.0, gt=0, description="Standard deviation of ln η for lognormal times.")
    k: float = Field(
        default=15, ge=0, le=40, description="The target starts at time r, lower than t by 2^−k of the range of η."
    )
    min_gap: float = Field(
        default=0.0, ge=0, lt=1, description="The least t − r. Half precision needs about 1e-4; short runs like more."
    )

    group_size: int = Field(
        default=4, ge=1, description="Samples that share their times and are compared. 1 is consistency training."
    )
    a: float = Field(default=1, ge=0, description="The loss weight has a factor α^a: more favours low noise.")
    b: float = Field(default=4, description="The loss weight fades where the log signal-to-noise ratio exceeds b.")
    bandwidth: float = Field(default=1.0, gt=0, description="Bandwidth of the Laplace kernel.")
    label_dropout: float = Field(
        default=0.1, ge=0, le=1, description="How often the student sees the null class. Guidance needs more than 0."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.t_min >= self.t_max:
            raise ValueError(f"t_min ({self.t_min}) must be below t_max ({self.t_max})")
        if self.parametrisation == "euler_fm" and self.schedule != "fm":
            raise ValueError("parametrisation=euler_fm needs schedule=fm; with vp_cosine use simple_edm or identity")
        return self


class Network(Section):
    """The small network for digits. It needs the `identity` parametrisation."""

    width: int = Field(default=192, ge=1, description="Features that pass from block to block.")
    hidden: int = Field(default=256, ge=1, description="Gated units inside a block.")
    depth: int = Field(default=4, ge=1, description="The number of residual blocks.")
    embedding: int = Field(default=64, ge=1, description="Features that describe the two times and the class.")
    frequencies_in: int = Field(
        default=11, ge=2, description="Spatial frequencies read along each axis. The higher ones are mostly noise."
    )
    frequencies_out: int = Field(
        default=18, ge=2, description="Spatial frequencies written along each axis, before tanh sharpens the edges."
    )
    dropout: float = Field(default=0.15, ge=0, lt=1, description="Dropout on the gated units during training.")


class Sampling(Section):
    """How noise becomes an image."""

    sampler: Literal["pushforward", "restart"] = Field(
        default="pushforward",
        description="Jump from each time to the next (pushforward), or to the end and add fresh noise (restart).",
    )
    steps: int = Field(default=2, ge=1, description="The number of jumps.")
    grid: Literal["uniform", "edm", "explicit"] = Field(
        default="uniform", description="Times between jumps: uniform in t, uniform in η^(1/7) (edm), or from `etas`."
    )
    etas: tuple[PositiveFloat, ...] = Field(
        default=(), description="For the explicit grid, the steps − 1 falling values of η = σ/α between jumps."
    )
    guidance: float = Field(
        default=1.0, ge=0, description="Classifier-free guidance. 1 is none; any other value doubles the work."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.grid != "explicit" and self.etas:
            raise ValueError(f"grid={self.grid} does not read etas; set grid=explicit or etas=[]")
        if self.grid == "explicit" and len(self.etas) != self.steps - 1:
            raise ValueError(
                f"steps={self.steps} needs {self.steps - 1} etas, not {len(self.etas)}; "
                "list that many, or set grid=uniform and etas=[]"
            )
        if any(first <= second for first, second in pairwise(self.etas)):
            raise ValueError(f"etas must fall from one to the next, but are {list(self.etas)}")
        return self
