"""The settings that every run has, under the same names in Python, in YAML and on the command line."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from onward.errors import OnwardError

LENGTHS = ("steps", "samples", "epochs")

Model = TypeVar("Model", bound=BaseModel)
Item = TypeVar("Item")


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


#: The type of a setting with several values, which may be written as [1, 2], as 1,2 or, if there is one, as 1.
Listed = Annotated[tuple[Item, ...], BeforeValidator(_as_list)]


class Section(BaseModel):
    """A group of typed settings that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_write(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        kinds = list(kinds_in(annotation))
        if int in kinds or float in kinds:
            if isinstance(value, bool) and bool not in kinds:
                raise ValueError("should be a number, not true or false")
            if isinstance(value, str) and str not in kinds and re.fullmatch(r"[\d.]+e\+?\d{1,2}", value, re.IGNORECASE):
                return float(value)  # so that 1e6 can be a whole number
        if isinstance(value, str) and value.isdecimal() and any(type(k) is int and str(k) == value for k in kinds):
            return int(value)  # one of a few allowed numbers
        if isinstance(value, str) and value not in kinds and value.lower() in kinds:
            return value.lower()
        if value is None and "none" in kinds and type(None) not in kinds:
            return "none"  # which on the command line otherwise unsets
        if value is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
            return {}  # a heading with nothing under it
        return value


def _without_credentials(url: str | None) -> str | None:
    if url and re.search(r"://[^/]*:.*@|https?://[^/]*@|\?", url):
        raise ValueError("should hold no password or query, as it is saved. Give those in FSSPEC_ variables")
    return url


class Settings(Section):
    steps: PositiveInt | None = Field(None, description="The length of the run. Give this, samples or epochs.")
    samples: PositiveInt | None = Field(None, description="The length in samples, rounded up to whole steps.")
    epochs: PositiveFloat | None = Field(None, description="The length in passes over the data, rounded up likewise.")
    batch_size: PositiveInt | None = Field(None, description="Samples per step, over all processes and pieces.")
    seed: NonNegativeInt = Field(0, description="Fixes the order of samples and every random draw in the run.")
    clip: PositiveFloat | None = Field(None, description="The largest gradient norm.")
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = Field(
        "fp32",
        description="bf16 and fp16 autocast the loss function and keep the weights as they are; fp16 also scales the "
        "loss. fp32 turns TF32 off, also for convolutions.",
    )
    partial_weights: bool = Field(
        False, description="Of the weights to start from, load those that fit, and list the others in the log."
    )
    sync_batch_norm: bool = Field(False, description="Batch norm takes its statistics over all processes.")
    sync_every: PositiveInt | None = Field(
        None, description="Local SGD: processes train alone, and average every so many steps."
    )
    block_momentum: float | None = Field(None, ge=0, lt=1, description="The momentum of those averages.")

    micro_batch: PositiveInt | None = Field(
        None, description="The most samples in one forward pass. Left out, a process's whole share."
    )
    workers: NonNegativeInt | None = Field(
        None,
        description="Loader processes for each map-style stream. Left out, 0, or up to 8 with CUDA on Linux. Outside "
        "Linux they need a main guard in your script.",
    )
    compile: Literal["auto"] | bool = Field("auto", description="Whether to compile the step. auto does if that pays.")
    deterministic: bool = Field(False, description="Use only reproducible GPU kernels. A CPU always does.")
    device: Annotated[str, BeforeValidator(lambda value: str(value).lower())] = Field(
        "auto", description="cpu, cuda, cuda:N or mps. auto takes the first there is of CUDA, MPS and the CPU."
    )
    threads: PositiveInt | None = Field(
        None, description="CPU threads. Left out, torch's number, or the one that the run began with on this hardware."
    )
    recompute: bool = Field(False, description="Activation checkpointing: less memory, one more forward pass.")
    shard: bool = Field(False, description="Divide weights, gradients and optimizer state among the processes.")
    backend: Literal["auto", "nccl", "gloo"] = Field(
        "auto", description="How processes exchange gradients. auto takes NCCL for CUDA."
    )
    timeout: PositiveFloat = Field(
        300, description="Seconds without progress after which one of several processes, or a worker, counts as hung."
    )

    log_every: PositiveInt = Field(50, description="Steps between rows of metrics.")
    eval_every: PositiveInt | Literal["epoch"] | None = Field(
        None,
        description="Steps between evaluations. Left out, 1000, or epoch if the length is in epochs. With patience or "
        "a plateau scheduler, it is part of the experiment.",
    )
    save_every: PositiveInt = Field(
        1000, description="Steps between checkpoints. A new best and the end of a stage are saved too."
    )
    save_minutes: PositiveFloat = Field(15, description="The most minutes between checkpoints.")
    keep: PositiveInt = Field(3, description="How many of the latest checkpoints stay, besides the best.")
    trackers: Listed[Annotated[Literal["wandb", "mlflow"], BeforeValidator(lambda name: str(name).lower())]] = Field(
        (), description="Where to send the metrics, besides TensorBoard."
    )
    mirror: Annotated[str | None, AfterValidator(_without_credentials)] = Field(
        None, description="An fsspec URL, such as s3://bucket/run, to copy the run to and to continue it from."
    )
    profile: bool = Field(False, description="Trace a few steps into profile.json, for Perfetto.")
    accept: Listed[str] = Field((), description="Keys whose change should not stop a run from continuing.")

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        given = [name for name in LENGTHS if name in self.model_fields_set and getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"Give the length once, not as {' and '.join(given)}.")
        for name in set(LENGTHS) - set(given) if given else ():  # a recipe's default may be in another unit
            self.__dict__[name] = None
        return self

    @model_validator(mode="after")
    def _can_be_combined(self) -> Self:
        if self.sync_every and (self.shard or self.sync_batch_norm):
            raise ValueError("With sync_every, processes train alone. Leave out shard and sync_batch_norm.")
        if self.block_momentum is not None and not self.sync_every:
            raise ValueError("block_momentum applies only with sync_every. Set that too.")
        return self

    def as_config(self) -> dict[str, Any]:
        """Plain values that `validate` takes back. A `SecretStr` comes out as asterisks."""
        return self.model_dump(mode="json", exclude={name for name in LENGTHS if getattr(self, name) is None})


def validate(model: type[Model], values: Mapping[str, Any], origins: Mapping[str, str] | None = None) -> Model:
    """Build typed settings, or explain every bad key. `origins` says where each dotted key was written."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        known = list(_keys(model))
        problems: dict[str, list[str]] = {}
        for problem in error.errors():
            parts = [str(part) for part in problem["loc"]]
            if problem["type"] == "extra_forbidden":
                parts += next(iter(flatten(problem["input"])), "").split() if isinstance(problem["input"], dict) else []
                remedy = f"unknown setting. {nearest('.'.join(parts), known)}"
            else:
                while parts and ".".join(parts) not in known:  # pydantic appends the member of a union that it tried
                    parts.pop()
                remedy = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
            problems.setdefault(".".join(parts), []).append(remedy)
        lines = [
            ": ".join(filter(None, [(origins or {}).get(key), key, ", or ".join(dict.fromkeys(remedies))]))
            for key, remedies in problems.items()
        ]
        raise OnwardError("\n".join(lines)) from None


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def left_at_default(section: BaseModel, defaults: BaseModel | None = None) -> Iterator[str]:
    """The dotted keys whose values are those of the class."""
    for name, field in type(section).model_fields.items():
        value, default = getattr(section, name), getattr(defaults, name, field.default)
        if isinstance(value, BaseModel):
            yield from (f"{name}.{key}" for key in left_at_default(value, default))
        elif value == default:
            yield name


def kinds_in(annotation: Any) -> Iterator[Any]:
    """The types and literal values that an annotation mentions."""
    yield annotation
    for argument in get_args(annotation):
        yield from kinds_in(argument)


def _keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        for kind in kinds_in(field.annotation):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from _keys(kind, f"{prefix}{name}.")


def nearest(key: str, known: list[str]) -> str:
    if key in ("out", "weights", "nproc"):
        return f"On the command line, write --{key}."
    elsewhere = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    close = elsewhere or difflib.get_close_matches(key.lower(), known, n=1)
    return f"Did you mean {close[0]}?" if close else f"The settings are: {', '.join(known)}."
