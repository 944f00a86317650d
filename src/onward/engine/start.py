"""Before and after the loop: find the run, start or resume it, and say how it ended."""

import os
import time
import traceback
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from onward.engine import experiment
from onward.engine.hardware import Hardware, cpu_count
from onward.engine.loop import Result, Trainer
from onward.engine.resume import Start, resume
from onward.engine.timeline import Timeline
from onward.errors import OnwardError
from onward.plan import Stage
from onward.run import directory
from onward.run.journal import Journal
from onward.run.packing import pack
from onward.settings import Settings, validate

Place = str | os.PathLike[str] | None


def train(stages: Stage | Sequence[Stage], *, out: Place = None, weights: Place = None, **settings: Any) -> Result:
    """Run the general form. Called again with the same arguments, it continues where it stopped.

    Args:
        stages: One stage, or several to run in turn.
        out: The run directory. Left out, the same experiment finds its earlier run under `runs/`.
        weights: A weights file, checkpoint or run from which a new run takes its first weights.
        settings: `steps`, `batch_size`, `seed` and the others that docs/settings.md lists.
    """
    return launch(stages, validate(Settings, settings), out, weights)


def launch(
    stages: Stage | Sequence[Stage],
    settings: Settings,
    out: Place,
    weights: Place,
    recipe: str | None = None,
    name: str = "",
) -> Result:
    hardware = Hardware.choose(settings)
    with hardware.configured(settings):
        timeline = Timeline(stages, settings, hardware)
        holdings = timeline.holdings
        # What cannot be saved is refused now, not at the first checkpoint.
        pack(
            holdings.state_dict() | {f"{key}optimizer": d.state_dict() for key, d in timeline.drivers.items()}, _ignore
        )
        config = ({"recipe": recipe} if recipe else {}) | settings.as_config()
        start = Start(Path(weights) if weights else None, needed=out is None)
        facts = experiment.describe(timeline, config, start.identity)
        name = name or type(holdings.entries[holdings.main]).__name__.lower()

        def same(other: Mapping[str, Any]) -> bool:
            return not experiment.differences(dict(other), facts)

        with (
            directory.claimed(Path(out) if out else None, name, facts, same) as path,
            Journal(path / "log.txt") as journal,
        ):
            try:
                return _run(timeline, path, {"config": config, "experiment": facts}, start, journal)
            except OnwardError as error:
                journal.record(f"Error: {error}")
                raise
            except Exception as error:  # where, but not the message, which may quote anything
                journal.record(
                    f"Failed with {type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}"
                )
                raise


def _ignore(*_: object) -> None:
    pass


def _run(timeline: Timeline, path: Path, about: dict[str, Any], start: Start, journal: Journal) -> Result:
    began = time.monotonic()
    settings, hardware, holdings = timeline.settings, timeline.hardware, timeline.holdings
    parameters = sum(p.numel() for p in timeline.optimized)
    work = parameters * timeline.legs[-1].samples_at(timeline.steps)
    eager = hardware.why_not_compile(settings.compile, timeline.steps, work)
    machine = {"device": hardware.name, "cpus": cpu_count(), "torch": str(torch.__version__), "compiles": not eager}
    about |= {"preferred": holdings.preferred, "hardware": machine | {"micro_batch": settings.micro_batch}}

    holdings.to(hardware.device)
    for driver in timeline.drivers.values():
        driver.place()
    trainer = Trainer(timeline, path, eager, about, journal)
    if not resume(trainer, start):
        start.apply(timeline, journal)
    elif trainer.finished:
        journal.info(
            f"{path} is already finished at step {trainer.done}; its weights are loaded and nothing is trained."
        )
        _tell_pictures(trainer, journal)
        return trainer.result()
    about["threads"] = torch.get_num_threads()
    directory.write_records(path, about["config"], about["experiment"], hardware.name)

    journal.info(
        f"Training {parameters:,} parameters for {timeline.steps:,} steps in {path}, on {hardware.name} "
        f"({settings.precision}, threads={about['threads']}, workers={hardware.workers})."
    )
    for leg in timeline.legs:
        for source in leg.feed.sources.values():
            if source.caveat:
                journal.once(source.caveat)
    if holdings.modules and not any(part.training for module in holdings.modules for part in module.modules()):
        journal.warn("The model is in evaluation mode and stays so. If dropout should be on, call model.train() first.")

    trainer.run()

    ending = (
        f"Stopped early, as {trainer.best.stale} evaluations brought no new best,"
        if trainer.out_of_patience
        else "Finished"
    )
    journal.info(f"{ending} at step {trainer.done} after {timedelta(seconds=round(time.monotonic() - began))}: {path}")
    if trainer.best.step:
        journal.info(f"The best score, {trainer.best.score:.4g}, is at step {trainer.best.step}.")
    _tell_pictures(trainer, journal)
    return trainer.result()


def _tell_pictures(trainer: Trainer, journal: Journal) -> None:
    for picture in sorted((trainer.path / "pictures").glob(f"*-{trainer.done:08d}.png")):
        journal.info(f"Picture: {picture}")
