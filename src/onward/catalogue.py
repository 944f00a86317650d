"""Every setting of a class, with its meaning and default, for help, for the manual and for references."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel, SecretStr

from onward.settings import LENGTHS, Settings, kinds_in

#: The settings that every run has come in groups, each of which begins at one of these.
_GROUPS = {"steps": "The experiment", "micro_batch": "Hardware", "log_every": "Logging and saving"}
OWN = "The recipe"


class Entry(NamedTuple):
    key: str
    default: Any  # Ellipsis if it must be given
    meaning: str
    secret: bool


def entries(model: type[BaseModel], defaults: BaseModel | None = None, prefix: str = "") -> Iterator[Entry]:
    for name, field in model.model_fields.items():
        default = ... if field.is_required() else field.get_default(call_default_factory=True)
        default, kinds = getattr(defaults, name, default), list(kinds_in(field.annotation))
        if section := next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None):
            yield from entries(section, default if isinstance(default, BaseModel) else None, f"{prefix}{name}.")
            continue
        # A subclass that only gives a new default keeps the meaning.
        inherited = (base.model_fields.get(name) for base in model.__mro__ if issubclass(base, BaseModel))
        meaning = next((older.description for older in inherited if older and older.description), "")
        if words := [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]:
            others = ["true", "false"] * (bool in kinds) + ["a number"] * (int in kinds)
            meaning += f" ({', '.join(map(str, [*words, *others]))})"
        yield Entry(prefix + name, default, meaning.strip(), SecretStr in kinds)


def grouped(model: type[BaseModel]) -> dict[str, list[Entry]]:
    groups: dict[str, list[Entry]] = {OWN: []}
    title = OWN
    for entry in entries(model):
        title = _GROUPS.get(entry.key, title) if entry.key in Settings.model_fields else OWN
        groups.setdefault(title, []).append(entry)
    return groups


def written(value: Any) -> str:
    """As it would be typed after `key=`."""
    if value is ... or value is None:
        return "none" if value is None else "(required)"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(written, value))}]"
    return json.dumps(value) if isinstance(value, bool) else str(value)


def described(model: type[BaseModel], values: Mapping[str, Any], width: int) -> str:
    """Help on each setting, with the given `values` in place of the defaults."""
    if any(values.get(name) for name in LENGTHS):
        values = dict.fromkeys(LENGTHS) | dict(values)
    lines = []
    for title, group in grouped(model).items():
        lines += [f"\n{title}:"] * bool(group)
        for key, default, meaning, secret in group:
            value = values.get(key, default)
            lines.append(f"  {key}={'(secret)' if secret and value not in (None, ...) else written(value)}")
            lines += textwrap.wrap(meaning, width, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)
