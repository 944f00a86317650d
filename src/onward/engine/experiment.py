"""What makes two runs the same experiment, and which changes a run can take in its stride."""

import enum
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from onward.buckets import Buckets
from onward.cluster.world import World
from onward.engine.driver import IMPLEMENTATION_KEYS, RATE_KEYS, Driver
from onward.engine.timeline import Leg, Timeline
from onward.errors import OnwardError
from onward.run.fingerprint import fingerprint
from onward.run.likeness import Likeness, compare
from onward.settings import Settings, flatten, left_at_default

#: What a scheduler changes as it runs.
_PROGRESS = {"last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "_step_count", "_last_lr"}
_CONFIG = "config:"
#: The settings that have their default value. One that a run never had changes nothing while it is among these.
_DEFAULTS = "defaults"

Experiment = dict[str, Any]


def describe(timeline: Timeline, config: Mapping[str, Any], weights: str | None, seeded: bool) -> Experiment:
    """Every fact that shapes the result, by key. Hardware and logging settings are not among them."""
    settings = timeline.settings
    facts: Experiment = {"steps": timeline.steps, "seed": settings.seed, "precision": settings.precision}
    facts |= settings.model_dump(include={"sync_batch_norm", "sync_every", "block_momentum"})
    # Unless the script is seeded its first weights differ at every start, and tell nothing.
    telling = seeded and "recipe" not in config and not weights
    facts |= {"weights": weights, "first weights": timeline.holdings.sketch() if telling else None}
    for key, value in flatten(config).items():
        if key not in Settings.model_fields and key.partition(".")[0] not in ("eval", "sample"):
            facts[_CONFIG + key] = value
    facts[_DEFAULTS] = [_CONFIG + key for key in left_at_default(settings) if _CONFIG + key in facts]
    held = list(timeline.holdings.entries.values())
    known = [*held, *timeline.optimized, *(part for module in timeline.holdings.modules for part in module.modules())]
    known += [stream.dataset for leg in timeline.legs for stream in leg.stage.streams.values()]
    described: set[str] = set()
    for leg in timeline.legs:
        read: set[str] = set()  # what the losses ask of the models
        own = _describe_leg(leg, timeline, known, read)
        for name in leg.stage.state.keys() - described:
            entry = leg.stage.state[name]
            own |= fingerprint(
                name, entry if isinstance(entry, nn.Module) else type(entry).__name__, names=set(read), saved=True
            )
        described |= leg.stage.state.keys()
        facts |= {leg.prefix + key: value for key, value in own.items()}
    for prefix, driver in timeline.drivers.items():
        facts |= {prefix + key: value for key, value in _describe_driver(driver, timeline, known).items()}
    return facts


def _describe_leg(leg: Leg, timeline: Timeline, known: list[Any], read: set[str]) -> Experiment:
    facts: Experiment = {"start": leg.start}
    for name, source in leg.feed.sources.items():
        stream, prefix = source.stream, f"{name}/" if leg.feed.by_name else ""
        facts[prefix + "batch_size"] = source.batch_size
        facts |= fingerprint(prefix + "data", stream.dataset) | {prefix + "data.size": source.size}
        for option in ("group", "shuffle", "sample_weights", "buckets", "collate"):
            value = getattr(stream, option)
            value = (value.numbers, value.largest, value.budget) if isinstance(value, Buckets) else value
            facts |= fingerprint(prefix + option, value, known)
    for prefix, phase in leg.phases.items():
        facts |= fingerprint(prefix + "loss", phase.loss, known, read)
        facts |= {prefix + "every": phase.every, prefix + "clip": phase.clip or leg.settings.clip}
    for name, schedule in leg.stage.schedules.items():
        facts |= fingerprint(f"schedules.{name}", schedule, known)
    for number, update in enumerate(leg.stage.updates, 1):
        facts |= fingerprint(f"update{number}", update.change, known) | {f"update{number}.every": update.every}
        if update.change in timeline.holdings.averages:
            options = ("decay", "half_life", "rampup", "buffers")
            facts |= {f"update{number}.{option}": getattr(update.change, option) for option in options}
    for evaluation in (evaluation for evaluation in leg.evals if evaluation.best):
        # The best score so far means something only while it is measured the same way.
        facts |= {"best": evaluation.best, "best.monitor": evaluation.monitor, "patience": evaluation.patience}
        facts |= fingerprint("best.metrics", (evaluation.measure, evaluation.reduce), known)
        facts |= fingerprint("best.data", evaluation.data.dataset)
        if evaluation.patience or any(driver.follows_score for driver in timeline.drivers.values()):
            facts["eval_every"] = leg.interval(evaluation)
    return facts


def _describe_driver(driver: Driver, timeline: Timeline, known: list[Any]) -> Experiment:
    groups = driver.optimizer.param_groups
    places = {identity: place for place, identity in enumerate(timeline.holdings.parameters)}
    members = [[places.get(id(p), tuple(p.shape)) for p in group["params"]] for group in groups]
    facts = {"optimizer": type(driver.optimizer).__name__} | fingerprint("optimizer.params", repr(members))

    def across_groups(values: list[Any]) -> Any:
        plain = [list(v) if isinstance(v, tuple) else v.tolist() if hasattr(v, "tolist") else v for v in values]
        plain = [v if isinstance(v, int | float | str | list | None) else type(v).__name__ for v in plain]
        return plain[0] if all(value == plain[0] for value in plain) else plain

    facts["lr"] = across_groups([group.get("max_lr", group.get("initial_lr", group.get("lr"))) for group in groups])
    cycled = ("betas", "momentum") if "max_momentum" in groups[0] else ()
    for option in driver.optimizer.defaults.keys() - {*IMPLEMENTATION_KEYS, *RATE_KEYS, *cycled}:
        # An option that is off is left out, so that a new one in torch does not change the experiment.
        if value := across_groups([group.get(option) for group in groups]):
            facts[f"optimizer.{option}"] = value
    schedule = _scheduler_settings(driver.schedule) if driver.is_scheduler else driver.schedule
    return facts | fingerprint("schedule", (driver.per_epoch, schedule), known)


def _scheduler_settings(scheduler: Any) -> list[Any]:
    own = {key: value for key, value in vars(scheduler).items() if key not in _PROGRESS}
    nested = [_scheduler_settings(part) for part in own.pop("_schedulers", ())]
    return [type(scheduler).__name__, nested, sorted(own.items(), key=lambda item: item[0])]


def agreed(facts: Experiment, world: World) -> Experiment:
    """The leader's facts, once it is clear that all processes have the same data. They each take a part of it."""
    leaders = world.from_leader(lambda: facts)
    shared = [key for key in facts if re.search(r"(^|/)(data|batch_size|steps)\b", key)]
    if differing := [key for key in shared if compare(leaders.get(key), facts[key]) is Likeness.CHANGED]:
        raise OnwardError(
            f"Process {world.rank} differs from the first in {', '.join(differing)}. Give every process the whole data "
            "set and the global batch size, and seed whatever splits or draws the data."
        )
    return leaders


class Change(enum.Enum):
    RATE = enum.auto()
    LENGTH = enum.auto()
    PLACE = enum.auto()
    FIRST_WEIGHTS = enum.auto()
    UNUSED_SO_FAR = enum.auto()
    OTHER = enum.auto()


def changes(old: Experiment, new: Experiment, done: int | None = None, scored: bool = True) -> dict[str, Change]:
    """What differs, and of which kind each difference is for a run that has taken `done` steps."""
    found = {}
    for key in old | new:
        if key == _DEFAULTS or (key not in old and key in new.get(_DEFAULTS, ())):
            continue
        likeness = compare(old.get(key), new.get(key))
        if likeness is Likeness.SAME or (key == "first weights" and not (old.get(key) and new.get(key))):
            continue
        stage = re.match(r"stage\d+/", key)
        ahead = done is not None and stage and all(f.get(f"{stage[0]}start", done) >= done for f in (old, new))
        subject = key.rpartition("/")[2].partition(".")[0]
        if likeness is Likeness.MOVED or key in (_CONFIG + "data.path", _CONFIG + "recipe"):
            found[key] = Change.PLACE
        elif subject in ("lr", "schedule") or re.fullmatch(rf"{_CONFIG}(lr_\w+|(.*[._])?lr)", key):
            found[key] = Change.RATE
        elif subject in ("steps", "patience"):
            found[key] = Change.LENGTH
        elif ahead or (subject in ("best", "eval_every") and not scored):
            found[key] = Change.UNUSED_SO_FAR
        else:
            found[key] = Change.FIRST_WEIGHTS if key == "first weights" else Change.OTHER
    return found


def same_weights(known: Any, new: Experiment) -> bool:
    return known is not None and compare(known, new["first weights"]) is Likeness.SAME


def name_of(key: str) -> str:
    return key.removeprefix(_CONFIG)


def explain(changed: Mapping[str, Change], old: Experiment, new: Experiment) -> list[str]:
    """A line for each change. A recipe's settings, where they changed, stand for whatever follows from them."""
    settings = [key for key in changed if key.startswith(_CONFIG) or key in Settings.model_fields]
    lines = []
    for key in settings if any(key.startswith(_CONFIG) for key in changed) else changed:
        before, after = old.get(key), new.get(key)
        if (stage := re.match(r"stage\d+/", key)) and any(f"{stage[0]}start" not in facts for facts in (old, new)):
            lines.append(f"{stage[0][:-1]}: {'added' if key in new else 'removed'}")
            continue
        if isinstance(before, dict) or isinstance(after, dict):
            lines.append(f"{name_of(key)}: {'moved' if changed[key] is Change.PLACE else 'changed'}")
        else:
            lines.append(f"{name_of(key)}: {before} → {after}")
    return list(dict.fromkeys(lines))
