"""Settings of Inductive Moment Matching (arXiv 2503.07565). The defaults of `Method` are the paper's for CIFAR-10."""

import math
from itertools import pairwise
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from onward import Listed, Section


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
    time_scale: PositiveFloat = Field(
        default=1000, description="The factor on both time inputs. Less makes them smoother, which short runs like."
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
    half_target: bool = Field(
        default=False, description="Under mixed precision the target's pass uses it too, in place of float32."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.t_min >= self.t_max:
            raise ValueError(f"t_min ({self.t_min}) must be below t_max ({self.t_max})")
        if self.parametrisation == "euler_fm" and self.schedule != "fm":
            raise ValueError("parametrisation=euler_fm needs schedule=fm; with vp_cosine use simple_edm or identity")
        return self


_DIT_SIZES = {"S": (384, 12, 6), "B": (768, 12, 12), "L": (1024, 24, 16), "XL": (1152, 28, 16)}
_READ_ONLY_BY = {
    "mlp": ("hidden", "embedding", "frequencies_in", "frequencies_out"),
    "unet": ("multipliers", "attention"),
    "dit": ("heads",),
}


class Network(Section):
    kind: Literal["mlp", "unet", "dit"] = Field(
        default="mlp", description="The MLP is for tiny images such as digits, and needs the identity parametrisation."
    )
    size: Literal["S", "B", "L", "XL"] | None = Field(
        default=None, exclude=True, description="Stands for the width, depth and heads of a published DiT."
    )
    width: int = Field(default=192, ge=1, description="Features from block to block; the base width of a UNet.")
    depth: int = Field(default=4, ge=1, description="Residual blocks; in a UNet, at each level.")
    patch: int = Field(default=1, ge=1, description="A UNet or DiT takes squares of this side as one position.")
    dropout: float = Field(default=0.15, ge=0, lt=1, description="Dropout inside the blocks. A DiT has none.")

    hidden: int = Field(default=256, ge=1, description="MLP: gated units inside a block.")
    embedding: int = Field(default=64, ge=1, description="MLP: features that describe the two times and the class.")
    frequencies_in: int = Field(
        default=11, ge=2, description="MLP: spatial frequencies read along each axis. Higher ones are mostly noise."
    )
    frequencies_out: int = Field(
        default=18, ge=2, description="MLP: spatial frequencies written along each axis, before tanh sharpens edges."
    )
    multipliers: Listed[PositiveInt] = Field(
        default=(2, 2, 2),
        min_length=1,
        description="UNet: each level's width over the base. The side halves each time.",
    )
    attention: Listed[PositiveInt] = Field(default=(16,), description="UNet: the sides of the levels that attend.")
    heads: int = Field(default=6, ge=1, description="DiT: attention heads.")

    @model_validator(mode="before")
    @classmethod
    def _spell_out_size(cls, values: Any) -> Any:
        if not isinstance(values, dict) or (size := str(values.get("size")).upper()) not in _DIT_SIZES:
            return values
        meant = dict(zip(("width", "depth", "heads"), _DIT_SIZES[size], strict=True))
        if values.get("kind") != "dit" or meant.keys() <= values.keys():
            raise ValueError("size needs kind=dit, and stands for width, depth and heads. Give it or those")
        return meant | values | {"size": size}

    @model_validator(mode="after")
    def _check(self) -> Self:
        for kind, names in _READ_ONLY_BY.items():
            for name in names:
                default = type(self).model_fields[name].default
                if kind != self.kind and getattr(self, name) != default:
                    remedy = list(default) if isinstance(default, tuple) else default
                    raise ValueError(f"{name} is a setting of kind={kind}, not {self.kind}. Leave it at {remedy}")
        if self.kind == "dit" and self.dropout:
            raise ValueError("a DiT has no dropout. Set network.dropout=0")
        if self.kind == "mlp" and self.patch != 1:
            raise ValueError("the MLP has no patches. Set network.patch=1")
        if self.kind != "mlp" and self.width % (unit := math.lcm(4, self.heads) if self.kind == "dit" else 4):
            raise ValueError(f"width must be a multiple of {unit}, not {self.width}")
        return self


class Sampling(Section):
    """How noise becomes an image."""

    sampler: Literal["pushforward", "restart"] = Field(
        default="pushforward",
        description="Jump from each time to the next (pushforward), or to the end and add fresh noise (restart).",
    )
    steps: int = Field(default=2, ge=1, description="The number of jumps.")
    grid: Literal["uniform", "edm", "published", "explicit"] = Field(
        default="uniform",
        description="Times between jumps: uniform in t; uniform in η^(1/7) (edm); uniform, but η = 1.4 between two "
        "jumps (published); or from `etas`.",
    )
    etas: Listed[PositiveFloat] = Field(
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
