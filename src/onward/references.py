"""In a YAML file, `${key}` stands for the final value of another setting, and `$${` for a plain `${`."""

import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from pydantic import BaseModel

from onward.catalogue import entries, written
from onward.errors import OnwardError
from onward.settings import nearest

MOST_LINKS, MOST_CHARACTERS = 20, 2**17

_REFERENCE = re.compile(r"\$\$\{|\$\{([^${}]*)\}")


def resolved(
    values: Mapping[str, Any], referring: Collection[str], origins: Mapping[str, str], model: type[BaseModel]
) -> dict[str, Any]:
    known = {entry.key: entry for entry in entries(model)}
    chain: list[str] = []

    def refuse(problem: str) -> OnwardError:
        return OnwardError(f"{origins[chain[-1]]}: {chain[-1]}: {problem}")

    @cache
    def value_of(key: str) -> Any:
        if key not in referring or key not in values:
            return values[key] if key in values else known[key].default
        if key in chain or len(chain) > MOST_LINKS:
            raise refuse(f"the references go in a circle, or on for over {MOST_LINKS} keys. Give one of them a value.")
        chain.append(key)
        value = filled(values[key])
        chain.pop()
        return value

    def follow(key: str) -> Any:
        if (key := key.strip()) not in known:
            raise refuse(f"${{{key}}} is no setting (write $${{ for a plain ${{). {nearest(key, list(known))}")
        if known[key].secret:
            raise refuse(f"{key} is a secret, which this would reveal. Read it in the recipe's code.")
        if (value := value_of(key)) is ...:
            raise refuse(f"it refers to {key}, which has no value. Set that.")
        room[0] -= len(written(value))
        if room[0] < 0:
            raise refuse("the references stand for over 128 KiB of text. Use fewer.")
        return value

    def filled(value: Any) -> Any:
        if isinstance(value, list):
            return [filled(item) for item in value]
        if not isinstance(value, str):
            return value
        if (whole := _REFERENCE.fullmatch(value)) and whole[1] is not None:
            return follow(whole[1])
        return _REFERENCE.sub(lambda match: "${" if match[1] is None else written(follow(match[1])), value)

    room = [MOST_CHARACTERS]
    return {key: value_of(key) for key in values}


def escaped(value: Any) -> Any:
    """Settings as a YAML file must hold them to mean themselves."""
    return _replaced(value, "${", "$${")


def unescaped(value: Any) -> Any:
    return _replaced(value, "$${", "${")


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value
