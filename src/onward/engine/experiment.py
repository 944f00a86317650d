"""What makes two runs the same experiment, and which changes a run can take in its stride."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from onward.engine.driver import IMPLEMENTATION_KEYS, RATE_KEYS, Driver
from onward.engine.timeline import Leg, Timeline
from onward.run.fingerprint import PLACE, alike, fingerprint
from onward.settings import Settings, flatten

#: What a scheduler changes as it runs.
_PROGRESS = {"last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "_step_count", "_last_lr"}
_CONFIG = "config:"

Experiment = dict[str, Any]


def describe(timeline: Timeline, config: Mapping[str, Any], weights: str | None) -> Experiment:
    """Every fact that shapes the result, by key. Hardware and logging settings are not among them."""
    settings = timeline.settings
    facts: Experiment = {"steps": timeline.steps, "seed": settings.seed, "precision": settings.precision}
    facts["weights"] = weights
    for key, value in flatten(config).items():
        if key not in Settings.model_fields and key.partition(".")[0] not in ("eval", "sample"):
            facts[_CONFIG + key] = value
    held = list(timeline.holdings.entries.values())
    known = [*held, *(part for module in timeline.holdings.modules for part in module.modules())]
    known += [stream.dataset for leg in timeline.legs for stream in leg.stage.streams.values()]
    described: set[str] = set()
    for leg in timeline.legs:
        own = _describe_leg(leg, timeline, known)
        for name in leg.stage.state.keys() - described:
            entry = leg.stage.state[name]
            own |= fingerprint(name, entry if isinstance(entry, nn.Module) else type(entry).__name__)
        described |= leg.stage.state.keys()
        facts |= {leg.prefix + key: value for key, value in own.items()}
    for prefix, driver in timeline.drivers.items():
        facts |= {prefix + key: value for key, value in _describe_driver(driver, timeline, known).items()}
    return facts


def _describe_leg(leg: Leg, timeline: Timeline, known: list[Any]) -> Experiment:
    facts: Experiment = {"start": leg.start}
    for name, source in leg.feed.sources.items():
        stream, prefix = source.stream, f"{name}/" if leg.feed.by_name else ""
        facts[prefix + "batch_size"] = source.batch_size
        facts |= fingerprint(prefix + "data", stream.dataset) | {prefix + "data.size": source.size}
        for option in ("group", "shuffle", "sample_weights", "collate"):
            facts |= fingerprint(prefix + option, getattr(stream, option), known)
    for prefix, phase in leg.phases.items():
        facts |= fingerprint(prefix + "loss", phase.loss, known)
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
        name = evaluation.name
        facts |= {"best": evaluation.best, "monitor": evaluation.monitor, "patience": evaluation.patience}
        facts |= fingerprint(f"{name}/metrics", (evaluation.measure, evaluation.reduce), known)
        facts |= fingerprint(f"{name}/data", evaluation.data.dataset)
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


def differences(old: Experiment, new: Experiment) -> list[str]:
    return [key for key in old | new if not alike(old.get(key), new.get(key))]


def is_rate(key: str) -> bool:
    """Learning rates and their schedules: `lr`, `encoder_lr`, `lr_warmup`, anything under `lr.`, and so on."""
    if key.startswith(_CONFIG):
        return "lr" in re.split(r"[._:]", key)
    return re.split(r"[.@]", key.rpartition("/")[2])[0] in ("lr", "schedule")


def is_length(key: str) -> bool:
    return key == "steps" or key.rpartition("/")[2] == "patience"


def is_place(key: str) -> bool:
    return key.endswith(PLACE) or key in (_CONFIG + "data.path", _CONFIG + "recipe")


def not_yet_begun(key: str, done: int, *experiments: Experiment) -> bool:
    """Whether a key belongs to a stage that lies ahead."""
    stage = re.match(r"stage\d+/", key)
    return bool(stage and all(facts.get(stage[0] + "start", done) >= done for facts in experiments))


def name_of(key: str) -> str:
    return key.removeprefix(_CONFIG).removesuffix(PLACE)


def explain(keys: list[str], old: Experiment, new: Experiment) -> list[str]:
    """A line for each change. A recipe's settings, where they changed, stand for whatever follows from them."""
    settings = [key for key in keys if key.startswith(_CONFIG) or key in Settings.model_fields]
    lines = []
    for key in settings if any(key.startswith(_CONFIG) for key in keys) else keys:
        before, after = old.get(key), new.get(key)
        hidden = isinstance(before, dict) or isinstance(after, dict)
        lines.append(f"{name_of(key)}: changed" if hidden else f"{name_of(key)}: {before} → {after}")
    return list(dict.fromkeys(lines))
