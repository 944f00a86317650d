"""Before and after the loop: meet the other processes, find the run, start or resume it, and say how it ended."""

import contextlib
import os
import signal
import time
import traceback
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from onward.cluster.placement import cpu_count
from onward.cluster.signals import Requests
from onward.cluster.watch import PeerLost, pulse
from onward.cluster.world import World, join, placement, watched
from onward.engine import experiment
from onward.engine.crew import arranged
from onward.engine.first_weights import FirstWeights
from onward.engine.hardware import Hardware
from onward.engine.loop import Result, Trainer
from onward.engine.resume import Earlier, is_same_run
from onward.engine.tiers import Tiers
from onward.engine.timeline import Timeline
from onward.errors import Interrupted, OnwardError
from onward.plan import Stage
from onward.recipe import Recipe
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
    place, requests = placement(), Requests(settings.save_minutes)
    hardware = Hardware.choose(settings, place)
    seeded = torch.initial_seed() < 2**32  # the seed that torch picks for itself has 64 bits
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(hardware.configured(settings))
        world = join(place, settings.backend, hardware.device, settings.timeout)
        cleanup.enter_context(requests.listening())
        journal = Journal(quiet=not world.leads)
        cleanup.enter_context(watched(world, settings.timeout, journal.record))

        with pulse.patient():
            settings = settings.model_copy(update={"seed": world.from_leader(lambda: settings.seed)})
            timeline = Timeline(stages, settings, hardware, world)
            holdings = timeline.holdings
            cleanup.enter_context(hardware.suited_to(holdings.parameters.values()))
            # What cannot be saved is refused now, not at the first checkpoint.
            pack(holdings.state_dict(), lambda *_: None)
            pack({f"{key}optimizer": driver.state_dict() for key, driver in timeline.drivers.items()}, lambda *_: None)
            config = ({"recipe": recipe} if recipe else {}) | settings.as_config()
            first = FirstWeights(Path(weights) if weights else None, needed=out is None)
            facts = experiment.agreed(experiment.describe(timeline, config, first.identity, seeded), world)

        name = name or type(holdings.entries[holdings.main]).__name__.lower()
        claim = directory.claimed(
            Path(out) if out else None, name, facts, lambda path, old: is_same_run(path, old, facts)
        )
        path = world.from_leader(lambda: cleanup.enter_context(claim))
        if not (path / directory.MARKER).exists():
            raise OnwardError(f"Process {world.rank} cannot see {path}. Put the run on a file system that all share.")
        journal.path = path / "log.txt"
        with journal, _recording_failure(journal):
            about = {"config": config, "experiment": facts}
            about |= {"found": settings.found_facts} if isinstance(settings, Recipe) else {}
            trainer = _run(timeline, world, requests, path, about, first, journal)
    if not trainer.finished:
        raise Interrupted(requests.stop or signal.SIGTERM)
    return trainer.result()


@contextlib.contextmanager
def _recording_failure(journal: Journal) -> Iterator[None]:
    try:
        yield
    except OnwardError as error:
        journal.record(f"Error: {error}")
        raise
    except PeerLost:
        journal.record("Lost contact with another process.")
        raise
    except BaseException as error:  # where, but not the message, which may quote anything
        journal.record(f"Failed with {type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}")
        raise


def _run(
    timeline: Timeline,
    world: World,
    requests: Requests,
    path: Path,
    about: dict[str, Any],
    first: FirstWeights,
    journal: Journal,
) -> Trainer:
    began, settings, hardware = time.monotonic(), timeline.settings, timeline.hardware
    parameters = sum(parameter.numel() for parameter in timeline.optimized)
    eager = hardware.why_not_compile(settings.compile)
    machine = {"device": hardware.name, "cpus": cpu_count(), "torch": str(torch.__version__), "compiles": not eager}
    chosen = settings.model_dump(include={"micro_batch", "deterministic", "recompute", "shard", "backend"})
    about["hardware"] = world.from_leader(lambda: machine | chosen | {"processes": world.size})
    about["preferred"] = timeline.holdings.preferred

    with contextlib.ExitStack() as cleanup:
        with pulse.patient():
            earlier = Earlier.find(path, timeline, world, about, journal)
            if earlier:
                earlier.load_weights()
            else:
                first.apply(timeline, world, journal)
            crew = cleanup.enter_context(arranged(timeline, world, requests))
            trainer = Trainer(crew, path, Tiers(eager or crew.why_eager, journal), about)
            if earlier:
                earlier.restore(trainer)
        if trainer.finished:
            journal.info(
                f"{path} is already finished at step {trainer.done}; its weights are loaded, nothing is trained."
            )
        else:
            about["threads"] = torch.get_num_threads()
            if world.leads:
                directory.write_records(path, about["config"], about["experiment"], hardware.name, fresh=not earlier)
            _tell_start(trainer, parameters)
            trainer.run()
            _tell_end(trainer, timedelta(seconds=round(time.monotonic() - began)))
    for picture in sorted((path / "pictures").glob(f"*-{trainer.done:08d}.png")):
        journal.info(f"Picture: {picture}")
    return trainer


def _tell_start(trainer: Trainer, parameters: int) -> None:
    timeline, journal, size = trainer.timeline, trainer.journal, trainer.world.size
    hardware, modules = timeline.hardware, timeline.holdings.modules
    journal.info(
        f"Training {parameters:,} parameters for {timeline.steps:,} steps in {trainer.path}, on {hardware.name} "
        f"({hardware.precision}, processes={size}, threads={trainer.about['threads']}, workers={hardware.workers})."
    )
    if hardware.precision == "fp32" and hardware.device.type == "cuda":
        journal.info("fp32 is kept exact, with TF32 off. precision=tf32 or bf16 is much faster on recent GPUs.")
    for leg in timeline.legs:
        for note in leg.stage.notes:
            journal.once(note)
        if leg.feed.active < size:
            journal.warn(f"A batch has enough for only {leg.feed.active} of the {size} processes. Raise batch_size.")
        for source in leg.feed.sources.values():
            if source.caveat:
                journal.once(source.caveat + " Each process reads all of it, and keeps its share." * (size > 1))
    if modules and not any(layer.training for module in modules for layer in module.modules()):
        journal.warn("The model is in evaluation mode and stays so. If dropout should be on, call model.train() first.")


def _tell_end(trainer: Trainer, took: timedelta) -> None:
    journal, best, where = trainer.journal, trainer.best, f"at step {trainer.done} after {took}"
    if shares := trainer.timing.summary():
        journal.info(f"Time after the first step: {shares}.")
    if not trainer.finished:
        cause = signal.Signals(trainer.crew.requests.stop or signal.SIGTERM).name
        journal.info(f"Stopped by {cause} and saved {where}. The same command continues the run.")
        return
    if trainer.out_of_patience:
        journal.info(f"Stopped early {where}, as {best.stale} evaluations brought no new best: {trainer.path}")
    else:
        journal.info(f"Finished {where}: {trainer.path}")
    if best.step:
        journal.info(f"The best score, {best.score:.4g}, is at step {best.step}.")
