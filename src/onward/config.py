"""From a preset, a YAML file or `file.py:name`, and `key=value` overrides, to a typed recipe."""

import difflib
import importlib
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import YAMLError

from onward import references
from onward.catalogue import entries
from onward.errors import OnwardError
from onward.settings import LENGTHS, Model, validate

if TYPE_CHECKING:
    from onward.recipe import Recipe

RECIPES = Path(__file__).parent / "recipes"
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 2**17, 100_000, 20


def presets() -> dict[str, Path]:
    return {f"{path.parents[1].name}/{path.stem}": path for path in sorted(RECIPES.glob("*/presets/*.yaml"))}


class Config:
    """Settings gathered by dotted key, each with the place where it was written. Later ones win."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        self.referring: set[str] = set()  # the keys from YAML files, in whose values ${key} stands for another's

    def put(self, key: str, value: Any, origin: str, refers: bool = False) -> None:
        if value is None and any(other.startswith(f"{key}.") for other in self.values):
            return  # a heading with nothing under it
        rivals = LENGTHS if key in LENGTHS and value is not None else ()
        for other in list(self.values):
            if other in rivals or other.startswith(f"{key}.") or key.startswith(f"{other}."):
                del self.values[other]
        self.values[key], self.origins[key] = value, origin
        (self.referring.add if refers else self.referring.discard)(key)

    def merge(self, values: Mapping[str, Any], origin: str, prefix: str = "", refers: bool = False) -> "Config":
        for key, value in values.items():
            lines = getattr(getattr(values, "lc", None), "data", None) or {}
            place = f"{origin}, line {lines[key][0] + 1}" if key in lines else origin
            if isinstance(value, Mapping):
                self.merge(value, origin, f"{prefix}{key}.", refers)
            elif not prefix and key in LENGTHS and sum(values.get(name) is not None for name in LENGTHS) > 1:
                raise OnwardError(f"{place}: give the length as only one of steps, samples and epochs.")
            else:
                self.put(f"{prefix}{key}", value, place, refers)
        return self

    def read(self, name: str, folder: Path = Path(), chain: tuple[Path, ...] = ()) -> "Config":
        """Add a preset, a YAML file after whatever it extends, or a recipe class."""
        if _is_python(name):
            self.put("recipe", _anchored(name, folder), name)
            return self
        path = folder / Path(name).expanduser()
        path = path if path.is_file() else presets().get(name.lower(), path)
        if not path.is_file():
            close = difflib.get_close_matches(name.lower(), presets(), n=1)
            raise OnwardError(
                (f"{chain[-1]}: extends: " if chain else "")
                + f"{name} is not a preset, a YAML file or file.py:name. "
                + (f"Did you mean {close[0]}?" if close else "`onward list` shows the presets.")
            )
        if path.resolve() in map(Path.resolve, chain) or len(chain) >= MAX_DEPTH:
            raise OnwardError(f"{path} extends itself, or more than {MAX_DEPTH} files in a row. Remove an `extends`.")
        values = read_yaml(path)
        if (base := values.pop("extends", None)) is not None:
            self.read(str(base), path.parent, (*chain, path))
        if _is_python(str(values.get("recipe"))):
            values["recipe"] = _anchored(values["recipe"], path.parent)
        return self.merge(values, str(path), refers=True)

    def override(self, assignments: Sequence[str]) -> "Config":
        values: dict[str, Any] = {}
        for assignment in assignments:
            key, equals, text = (part.strip() for part in assignment.partition("="))
            if not (key and equals):
                raise OnwardError(f"{assignment!r} is not a setting. Write key=value, without spaces around the =.")
            # Text stays text until the setting's type reads it, so that a folder called 007 or "no" keeps its name.
            values[key] = None if text.lower() in ("null", "none") else text
            if text.startswith(("[", "{")):
                values[key] = _parse(text, key)
        return self.merge(values, "command line")

    def recipe(self) -> tuple["Recipe", str]:
        """The typed settings, and the name by which to find their class again."""
        return self.typed(self.recipe_class(), without="recipe"), str(self.values["recipe"])

    def recipe_class(self) -> type["Recipe"]:
        if not (name := self.values.get("recipe")):
            raise OnwardError("The settings name no recipe. Add `extends: <preset>` or `recipe: file.py:name`.")
        return _recipe_class(str(name))

    def resolved(self, model: type[Model]) -> dict[str, Any]:
        """The values, with references replaced."""
        return references.resolved(self.values, self.referring, self.origins, model)

    def without_secrets(self) -> "Config":
        """For saved settings, which hold asterisks in their place."""
        for entry in entries(self.recipe_class()):
            if entry.secret:
                self.values.pop(entry.key, None)
        return self

    def as_plain(self) -> dict[str, Any]:
        """For another process, as JSON. It holds any secrets."""
        return {"values": self.values, "referring": sorted(self.referring)}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Config":
        config = cls().merge(plain["values"], "the given settings")
        config.referring = set(plain["referring"])
        return config

    def typed(self, model: type[Model], without: str = "") -> Model:
        nested: dict[str, Any] = {}
        for key, value in self.resolved(model).items():
            *sections, last = key.split(".")
            target = nested
            for section in sections:
                target = target.setdefault(section, {})
            target[last] = value
        nested.pop(without, None)
        return validate(model, nested, self.origins)


def run_name(config: str) -> str:
    name = config.rpartition(":")[2] if ".py:" in config else Path(config).stem if Path(config).is_file() else config
    return name.lower()


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise OnwardError(f"{path} is over 128 KiB, too large for settings. Is it the file that you meant?")
        values = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise OnwardError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(values, dict):
        raise OnwardError(f"{path} should hold lines of `key: value`, with a space after each colon.")
    return values


def _parse(text: str | bytes, origin: str) -> Any:
    yaml = YAML()
    yaml.max_depth = 2 * MAX_DEPTH
    try:
        values = yaml.load(text)
    except MaxDepthExceededError:
        raise OnwardError(f"{origin} is nested more than {MAX_DEPTH} deep. Flatten it.") from None
    except YAMLError as error:
        # The parser's own message quotes the file, which may hold a secret.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        cause = problem.partition(" with value")[0] if problem else "it is not UTF-8 text"
        raise OnwardError(f"{where}: not valid YAML: {cause}. Indent with spaces, and quote odd text.") from None
    except ValueError as error:
        raise OnwardError(f"{origin}: not valid YAML: {error}. Quote the value if it is text.") from None
    pending, count = [(values, 0)], 0
    while pending:  # aliases can make a small file stand for an endless one
        value, depth = pending.pop()
        if depth > MAX_DEPTH or (count := count + 1) > MAX_VALUES:
            raise OnwardError(
                f"{origin} is nested more than {MAX_DEPTH} deep or has over {MAX_VALUES:,} values. Trim it."
            )
        if isinstance(value, list | dict):
            pending += [(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
    return values


def _is_python(name: str) -> bool:
    return name.endswith(".py") or ".py:" in name


def _anchored(name: str, folder: Path) -> str:
    file, _, attribute = name.partition(".py:")
    if not attribute:
        raise OnwardError(f"Say which class of {name} is the recipe, as in {name.rstrip(':')}:MyRecipe.")
    return f"{(folder / Path(file + '.py').expanduser()).resolve()}:{attribute}"


def _recipe_class(name: str) -> type["Recipe"]:
    from onward.recipe import Recipe

    if not _is_python(name):
        known = sorted({str(read_yaml(path).get("recipe")) for path in presets().values()} - {"None"})
        if name.lower() not in known:
            raise OnwardError(f"recipe: {name!r} is neither file.py:name nor one of {', '.join(known)}.")
        folder, _, file = name.lower().partition(".")
        return importlib.import_module(f"onward.recipes.{folder}.{file or 'recipe'}").RECIPE

    file, _, attribute = name.rpartition(":")
    spec = importlib.util.spec_from_file_location(f"onward_user_{Path(file).stem}", file)
    if not (Path(file).is_file() and spec and spec.loader):
        raise OnwardError(f"The recipe's file {file} does not exist. If it moved, add recipe=FILE.py:{attribute}.")
    sys.path.insert(0, str(Path(file).parent))  # as for a script, so that it can import its neighbours
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    recipes = {
        key: v for key, v in vars(module).items() if isinstance(v, type) and issubclass(v, Recipe) and v is not Recipe
    }
    if attribute not in recipes:
        raise OnwardError(
            f"{file} has no subclass of onward.Recipe called {attribute}. It has {list(recipes) or 'none'}."
        )
    return recipes[attribute]
