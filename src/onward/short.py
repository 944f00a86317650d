"""The short form: one model, one loss, one data set."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward import average
from onward.engine.loop import Result
from onward.engine.start import Place, train
from onward.engine.terms import takes_step
from onward.errors import OnwardError
from onward.plan import Eval, Phase, Schedule, Stage, State, Step, Stream


def fit(
    model: nn.Module,
    loss: Callable[..., Any],
    dataset: Any,
    optimizer: Optimizer,
    *,
    scheduler: LRScheduler | Schedule | None = None,
    schedule_unit: Literal["step", "epoch"] = "step",
    schedules: Mapping[str, Schedule] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    sample_weights: Any = None,
    shuffle: bool = True,
    validation: Any = None,
    metrics: Callable[..., Any] | None = None,
    reduce: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    best: Literal["min", "max"] | None = None,
    monitor: str | None = None,
    patience: int | None = None,
    ema: float | Mapping[str, Any] | None = None,
    state: State | None = None,
    out: Place = None,
    weights: Place = None,
    fork: Place = None,
    **settings: Any,
) -> Result:
    """Train `model`, and leave the final weights in it. Called again after a kill, it continues bit for bit.

    Args:
        loss: `loss(model, batch)` or `loss(model, batch, step)`; returns a `Mean`, a scalar or a dict of them.
        dataset: A map-style or iterable data set, a `DataLoader` or a tensor.
        scheduler: A scheduler of `optimizer`, or a function from the `Step` to a factor on the learning rates.
        schedule_unit: Whether the scheduler advances after each step or each epoch.
        schedules: Functions from the `Step` to a number, which the loss reads as `step["name"]`.
        collate: Turns a list of samples into a batch.
        sample_weights: Draw samples with replacement, in proportion to these.
        validation: Data to evaluate on, with the averaged model if there is one.
        metrics: Takes what `loss` takes and returns a dict of `Mean`s. Left out, the loss is the metric.
        reduce: Turns the gathered metrics into scores, for those that are no mean, such as F1.
        best: Keep the checkpoint whose score is lowest or highest. Without `metrics`, it is "min".
        monitor: Which score that is, if there are several.
        patience: Stop after this many evaluations without a new best.
        ema: A decay, or the keywords of `onward.ema`. The averaged model is `Result.ema`.
        state: Further modules and tensors, by name, to move to the device and to checkpoint.
        out: The run directory. Left out, the same experiment finds its earlier run under `runs/`.
        weights: A weights file, checkpoint or run from which a new run takes its first weights.
        fork: A checkpoint or run from which a new run, in `out`, takes its weights, optimizer, step and metrics.
        settings: `steps`, `batch_size`, `seed` and the others that docs/reference.md lists.
    """
    if not isinstance(model, nn.Module) or not callable(loss):
        raise OnwardError("fit takes a torch.nn.Module, a loss function, a data set and an optimizer, in that order.")
    if isinstance(loss, nn.modules.loss._Loss) or getattr(loss, "__module__", "") == "torch.nn.functional":
        raise OnwardError(
            "loss takes the model and a batch, not predictions and targets. For example:\n"
            '  lambda model, batch: onward.Mean(F.cross_entropy(model(batch[0]), batch[1], reduction="none"))'
        )
    if "collate_fn" in settings:
        raise OnwardError("collate_fn: unknown setting. Did you mean collate?")
    held: State = {"model": model, **({"criterion": loss} if isinstance(loss, nn.Module) else {})}
    updates = []
    if ema is not None:
        options = dict(ema) if isinstance(ema, Mapping) else {"decay": ema}
        if unknown := options.keys() - inspect.signature(average.ema).parameters.keys():
            raise OnwardError(f"ema: unknown key {unknown.pop()!r}. It takes decay, half_life, rampup and buffers.")
        held["ema"] = copy.deepcopy(model).eval()
        updates.append(average.ema(model, held["ema"], **options))
    if taken := held.keys() & (state or {}).keys():
        raise OnwardError(f"state: fit itself uses the name {taken.pop()!r}. Choose another.")

    evals = []
    if validation is not None:
        if not isinstance(validation, Stream):
            validation = Stream(validation, collate=None if hasattr(validation, "collate_fn") else collate)
        measure = _OnModel(metrics or loss, "ema" if updates else "model")
        best = best or (None if metrics else "min")
        evals.append(Eval(measure, validation, reduce=reduce, best=best, monitor=monitor, patience=patience))
    elif metrics or reduce or best or monitor or patience:
        raise OnwardError("metrics, reduce, best, monitor and patience need data to evaluate on. Give validation=.")

    if not isinstance(dataset, Stream):
        dataset = Stream(
            dataset, settings.get("batch_size"), collate=collate, sample_weights=sample_weights, shuffle=shuffle
        )
    elif collate or sample_weights is not None or not shuffle or (dataset.batch_size and settings.get("batch_size")):
        raise OnwardError("The data set is a Stream, so give batch_size, collate, sample_weights and shuffle to that.")
    stage = Stage(
        state=held | (state or {}),
        data=dataset,
        phases=[Phase(_OnModel(loss, "model"), optimizer, schedule=scheduler, schedule_unit=schedule_unit)],
        updates=updates,
        evals=evals,
        schedules=schedules or {},
    )
    result = train(stage, out=out, weights=weights, fork=fork, **settings)
    result.ema = held.get("ema")
    return result


class _OnModel:
    """Lets a function of one model stand where a function of the state is expected."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.__wrapped__, self.name, self.takes_step = function, name, takes_step(function)

    def __call__(self, state: State, batch: Any, step: Step[Tensor] | None = None) -> Any:
        return self.__wrapped__(state[self.name], batch, *[step] * self.takes_step)
