"""The general form: a training method written as data. Nothing here runs anything."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, Literal, NoReturn, TypeVar

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward.errors import OnwardError

State = dict[str, Any]
Number = TypeVar("Number", float, Tensor)


@dataclass
class Step(Generic[Number]):
    """Where the run stands before a step. Schedules get Python numbers; losses and updates get scalar tensors.

    Attributes:
        index: Steps completed in the run.
        samples: Samples of the first stream consumed in the run.
        fraction: The completed part of the stage, from 0 to just below 1.
        batch_size: The first stream's global batch, always a Python number. With `Buckets`, it is the mean.
        values: The stage's schedule values; `step["name"]` reads one.
    """

    index: Number
    samples: Number
    fraction: Number
    batch_size: float
    values: dict[str, Number] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Number:
        return self.values[name]

    def warmed(self: "Step[float]", steps: int) -> float:
        """For a schedule: a factor that rises to 1 in so many steps."""
        return min(1, (self.index + 1) / (steps or 1))

    def _is_no_number(self, *_: object) -> NoReturn:
        raise OnwardError("A schedule or loss gets a Step, not a number. Use step.index or step.fraction.")

    __add__ = __radd__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __floordiv__ = __rpow__ = _is_no_number
    __lt__ = __le__ = __gt__ = __ge__ = __mod__ = _is_no_number


Schedule = Callable[[Step[float]], float]


class Seeds:
    """An endless data set of int64 seeds, one per sample, for the functions of `onward.keyed`."""


@dataclass(eq=False)
class Stream:
    """A data set and the size of its global batch.

    Attributes:
        dataset: A map-style or iterable data set, a `DataLoader`, a tensor or `Seeds()`.
        batch_size: Samples per step. Left out, it is the `batch_size` setting.
        group: Runs of this many samples are never split.
        collate: Turns a list of samples into a batch.
        sample_weights: Draw with replacement, in proportion to these, in place of a shuffle.
        buckets: A number for each sample. A batch holds samples of one number, such as the upright images. Or
            `Buckets`, for batches of one size of sample under a budget.
        shuffle: False keeps the data set's order. Evaluation always does.
    """

    dataset: Any
    batch_size: int | None = None
    _: KW_ONLY
    group: int = 1
    collate: Callable[[list[Any]], Any] | None = None
    sample_weights: Any = None
    buckets: Any = None
    shuffle: bool = True

    def __post_init__(self) -> None:
        if self.buckets is not None and self.sample_weights is not None:
            raise OnwardError("A Stream takes buckets or sample_weights, not both.")
        _require_positive(self, "batch_size", "group")


@dataclass(eq=False)
class Phase:
    """One loss and the optimizer that it moves.

    Attributes:
        loss: `loss(state, batch)` or `loss(state, batch, step)`; returns a `Mean`, a scalar or a dict of them.
        schedule: A scheduler of `optimizer`, or a function from the `Step` to a factor on its learning rates.
        schedule_unit: Whether the scheduler advances after each step or each epoch.
        every: Run on steps 0, every, 2 × every and so on.
        clip: The largest gradient norm. Left out, it is the `clip` setting.
        name: Prefix in the log when a stage has several phases. Left out, it is the loss function's name.
    """

    loss: Callable[..., Any]
    optimizer: Optimizer
    _: KW_ONLY
    schedule: LRScheduler | Schedule | None = None
    schedule_unit: Literal["step", "epoch"] = "step"
    every: int = 1
    clip: float | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        _require_positive(self, "every", "clip")
        if not callable(self.loss):
            raise OnwardError(f"loss must be a function, not {type(self.loss).__name__}.")
        if not isinstance(self.optimizer, Optimizer):
            raise OnwardError(f"optimizer must be a torch.optim optimizer, not {type(self.optimizer).__name__}.")
        if getattr(self.schedule, "optimizer", self.optimizer) is not self.optimizer:
            raise OnwardError("The scheduler belongs to another optimizer. Build it on the one that you pass.")
        if self.schedule_unit not in ("step", "epoch"):
            raise OnwardError(f"schedule_unit must be 'step' or 'epoch', not {self.schedule_unit!r}.")


@dataclass(eq=False)
class Update:
    """A change to non-gradient state after the phases of a step.

    Attributes:
        change: `change(state, means, step)` alters tensors in place. `means` holds, by its name in the log, every term
            of the phases that ran in this step, averaged over the global batch.
        every: Run on steps 0, every, 2 × every and so on.
    """

    change: Callable[[State, dict[str, Tensor], Step[Tensor]], object]
    _: KW_ONLY
    every: int = 1

    def __post_init__(self) -> None:
        _require_positive(self, "every")


@dataclass(eq=False)
class Eval:
    """A map over every sample of a stream, then a reduction to scores.

    Attributes:
        measure: `measure(state, batch)` or `measure(state, batch, step)`; returns a dict. A `Mean` or a scalar is
            averaged, a `Sum` added up, and a tensor or list with a row per sample joined.
        reduce: Turns that dict into the scores: numbers, lists of numbers and `Picture`s.
        every: Steps between evaluations, "epoch", or "end" for none but the one that follows the last step of
            every stage. Left out, it is the `eval_every` setting.
        best: Keep the checkpoint with the lowest or highest score. Plateau schedulers follow that score too.
        monitor: Which score that is, if there are several.
        patience: Stop after this many evaluations without a new best.
    """

    measure: Callable[..., Any]
    data: Stream
    _: KW_ONLY
    reduce: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None
    every: int | Literal["epoch", "end"] | None = None
    best: Literal["min", "max"] | None = None
    monitor: str | None = None
    patience: int | None = None
    name: str = "val"

    def __post_init__(self) -> None:
        _require_positive(self, "patience", *([] if self.every in ("epoch", "end") else ["every"]))
        if not isinstance(self.data, Stream):
            self.data = Stream(self.data)
        if self.best not in ("min", "max", None):
            raise OnwardError(f"best must be 'min' or 'max', not {self.best!r}. Name the score with monitor=.")
        if self.best is None and (self.patience or self.monitor):
            raise OnwardError("patience and monitor need best='min' or best='max', to tell which way is better.")


@dataclass(eq=False, kw_only=True)
class Stage:
    """The streams and phases for a span of the run.

    Attributes:
        state: Everything to checkpoint, by name: modules, tensors and objects with a `state_dict`. Put the main
            model first. Stages share an entry by using the same name for the same object.
        data: One stream, whose batches the losses get as they are, or several by name, which they get as a dict.
            Samples and epochs are counted on the first.
        schedules: Functions from the `Step` to a number, which losses and updates read as `step["name"]`.
        notes: Lines for the log at each start, such as what was found in the data.
        steps, samples, epochs: The length, in one of the three. A length in the settings is that of the whole run,
            which cuts it short or stretches its last stage.
    """

    state: State
    data: Stream | Mapping[str, Stream]
    phases: Sequence[Phase]
    updates: Sequence[Update] = ()
    evals: Sequence[Eval] = ()
    schedules: Mapping[str, Schedule] = field(default_factory=dict)
    notes: Sequence[str] = ()
    steps: int | None = None
    samples: int | None = None
    epochs: float | None = None

    def __post_init__(self) -> None:
        _require_positive(self, "steps", "samples", "epochs")
        if sum(length is not None for length in (self.steps, self.samples, self.epochs)) > 1:
            raise OnwardError("Give a stage's length as one of steps, samples and epochs.")
        if not isinstance(self.data, Stream | Mapping) or not all(isinstance(s, Stream) for s in self.streams.values()):
            raise OnwardError("A stage's data is a Stream or a dict of them. Wrap each data set in onward.Stream.")
        if not (self.state and self.streams and self.phases):
            raise OnwardError("A stage needs some state, at least one stream and at least one phase.")
        if len({evaluation.name for evaluation in self.evals}) < len(self.evals):
            raise OnwardError("Two evals of a stage have the same name. Give each its own name=.")

    @property
    def streams(self) -> Mapping[str, Stream]:
        return {"data": self.data} if isinstance(self.data, Stream) else self.data


def _require_positive(owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        whole = name not in ("clip", "epochs")
        if value is not None and not (isinstance(value, int if whole else int | float) and value > 0):
            kind = "whole number" if whole else "number"
            raise OnwardError(f"{type(owner).__name__}: {name} must be a {kind} above 0, not {value!r}.")
