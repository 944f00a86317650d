import itertools
import shutil
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from onward.cli.arguments import Overrides
from onward.errors import OnwardError


def command(
    config: Annotated[
        str | None, typer.Argument(metavar="[CONFIG]", help="A preset, a YAML file, or file.py:name.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Show the presets, or every setting of one."""
    from onward.config import presets

    if config:
        _show_settings(config, overrides or [])
        return
    known = presets()
    for name, path in known.items():
        print(f"{name:<{max(map(len, known))}}  {_headline(path.read_bytes())}")
    print("\n`onward list PRESET` shows its settings, and `onward train PRESET` runs it.")


def _headline(text: bytes) -> str:
    return text.decode().partition("\n")[0].removeprefix("# ")


def _show_settings(name: str, overrides: list[str]) -> None:
    from onward.catalogue import described
    from onward.config import Config, presets

    config = Config().read(name).override(overrides)
    model, preset = config.recipe_class(), presets().get(name.lower())
    print(f"{name}: {_headline(preset.read_bytes())}" if preset else name)
    print(described(model, config.resolved(model), min(120, shutil.get_terminal_size().columns)))


class WithSettings(TyperCommand):
    """A command whose help goes on to the settings of any CONFIG that it is given, and which explains `--lr 0.1`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if {"-h", "--help"} & set(args) and not args[0].startswith("-"):
            print(self.get_help(ctx), end="\n\n")
            _show_settings(args[0], [])
            ctx.exit()
        given, own = list(args), {name for parameter in self.get_params(ctx) for name in parameter.opts}
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if (name := getattr(error, "option_name", None)) in own or not str(name).startswith("--"):
                raise
            key = str(name)[2:].replace("-", "_")
            value = next((b for a, b in itertools.pairwise(given) if a == name and not b.startswith("--")), "VALUE")
            raise OnwardError(f"{name} is no option; --help lists them. A setting is written {key}={value}") from None
