"""Before and after the loop: meet the other processes, find the run, start or resume it, and say how it ended."""

import contextlib
import os
import signal
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from onward.cluster.placement import cpu_count
from onward.cluster.signals import Requests
from onward.cluster.watch import pulse
from onward.cluster.world import World, join, placement, watched
from onward.engine import experiment, telling
from onward.engine.crew import arranged
from onward.engine.first_weights import FirstWeights
from onward.engine.hardware import Hardware
from onward.engine.loop import Result, Trainer
from onward.engine.resume import Earlier, is_same_run, objection_to
from onward.engine.tiers import Tiers
from onward.engine.timeline import Timeline
from onward.errors import OnwardError, interrupted
from onward.followers import team
from onward.plan import Stage
from onward.products import Rate
from onward.recipe import Recipe
from onward.run import directory
from onward.run.fork import Fork
from onward.run.journal import Journal
from onward.run.metrics import MetricLog
from onward.run.pictures import pictures_in
from onward.settings import Settings, validate

Place = str | os.PathLike[str] | None


class Start(NamedTuple):
    """Where a run goes, and what it begins from. `recipe` is the name by which to find its class again."""

    out: Path | None = None
    weights: Path | None = None
    fork: Fork | None = None
    recipe: str | None = None
    name: str = ""


def train(
    stages: Stage | Sequence[Stage], *, out: Place = None, weights: Place = None, fork: Place = None, **settings: Any
) -> Result:
    """Run the general form. Called again with the same arguments, it continues where it stopped.

    Args:
        stages: One stage, or several to run in turn.
        out: The run directory. Left out, the same experiment finds its earlier run under `runs/`.
        weights: A weights file, checkpoint or run from which a new run takes its first weights.
        fork: A checkpoint or run from which a new run, in `out`, takes its weights, optimizers, step and metrics.
        settings: `steps`, `batch_size`, `seed` and the others that docs/reference.md lists.
    """
    if fork and (weights or not out):
        raise OnwardError("fork needs out=, a directory for the new run, and takes the place of weights=.")
    out, weights, fork = (Path(place).expanduser() if place else None for place in (out, weights, fork))
    return launch(stages, validate(Settings, settings), Start(out, weights, Fork(fork) if fork else None))


def launch(stages: Stage | Sequence[Stage], settings: Settings, start: Start) -> Result:
    place, requests = placement(), Requests(settings.save_minutes)
    hardware = Hardware.choose(settings, place)
    seeded = torch.initial_seed() < 2**32  # the seed that torch picks for itself has 64 bits
    team.require_libraries(settings)
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(hardware.configured(settings))
        world = join(place, settings.backend, hardware.device, settings.timeout)
        cleanup.enter_context(requests.listening())
        journal = cleanup.enter_context(Journal(quiet=not world.leads))
        cleanup.enter_context(watched(world, settings.timeout, journal.record))

        with pulse.patient():
            settings = settings.model_copy(update={"seed": world.from_leader(lambda: settings.seed)})
            timeline = Timeline(stages, settings, hardware, world)
            timeline.require_savable()
            cleanup.enter_context(hardware.suited_to(timeline.holdings.parameters.values()))
            first = FirstWeights(start.weights, needed=start.out is None)
            config = ({"recipe": start.recipe} if start.recipe else {}) | settings.as_config()
            facts = experiment.agreed(experiment.describe(timeline, config, first.identity, seeded), world)
            path = world.from_leader(lambda: _claim(start, timeline, facts, journal, cleanup))
        if not (path / directory.MARKER).exists():
            raise OnwardError(f"Process {world.rank} cannot see {path}. Put the run on a file system that all share.")

        journal.path = path / "log.txt"
        about = _about(timeline, world, config, facts)
        with telling.failures(path, world, journal), pulse.patient():
            earlier = Earlier.find(path, timeline, world, about, journal)
            if earlier:
                earlier.load_weights()
            else:
                first.apply(timeline, world, journal)
            crew = cleanup.enter_context(arranged(timeline, world, requests))
            trainer = Trainer(
                crew, path, Tiers(hardware.why_not_compile(settings.compile) or crew.why_eager, journal), about
            )
            if earlier:
                earlier.restore(trainer)
        _run(trainer, fresh=not earlier)
    if not trainer.finished:
        raise interrupted(requests.stop or signal.SIGTERM)
    return trainer.result()


def _claim(start: Start, timeline: Timeline, facts: Any, journal: Journal, cleanup: contextlib.ExitStack) -> Path:
    """The run directory, held until `cleanup`, with whatever a mirror or a fork has to put in it."""
    name = start.name or type(timeline.holdings.entries[timeline.holdings.main]).__name__.lower()
    path = cleanup.enter_context(
        directory.claimed(start.out, name, facts, lambda run, old: is_same_run(run, old, facts))
    )
    journal.path = path / "log.txt"
    if timeline.settings.mirror:
        from onward.followers.mirror import Mirror  # most runs need not load fsspec

        Mirror(path, timeline.settings.mirror).restore(partial(objection_to, facts, timeline.settings), journal)
    if start.fork:
        start.fork.make(path, journal)
    return path


def _about(timeline: Timeline, world: World, config: dict[str, Any], facts: Any) -> dict[str, Any]:
    """What each checkpoint says of its run."""
    settings, hardware = timeline.settings, timeline.hardware
    machine = {"device": hardware.name, "cpus": cpu_count(), "torch": str(torch.__version__), "processes": world.size}
    machine |= {"instructions": torch.backends.cpu.get_cpu_capability(), "products": Rate.restored}
    machine |= {"compiles": not hardware.why_not_compile(settings.compile)}
    machine |= settings.model_dump(include={"micro_batch", "deterministic", "recompute", "shard", "backend"})
    about = {"config": config, "experiment": facts, "hardware": world.from_leader(lambda: machine)}
    about |= {"found": settings.found_facts} if isinstance(settings, Recipe) else {}
    return about | {"preferred": timeline.holdings.preferred}


def _run(trainer: Trainer, fresh: bool) -> None:
    path, about, leads = trainer.path, trainer.about, trainer.world.leads
    about["threads"] = torch.get_num_threads()
    if leads and not trainer.finished:
        directory.write_records(path, about["config"], about["experiment"], trainer.timeline.hardware.name, fresh)
        trainer.metrics = MetricLog(path, trainer.done, trainer.metrics_bytes)  # before any follower reads it
    with team.following(path, trainer.settings, trainer.journal) if leads else contextlib.nullcontext():
        if trainer.finished:
            trainer.journal.info(
                f"{path} is already finished at step {trainer.done}; its weights are loaded, nothing is trained."
            )
        else:
            with telling.course(trainer):
                trainer.run()
        for _, step, picture in pictures_in(path):
            if step == trainer.done:
                trainer.journal.info(f"Picture: {picture}")
