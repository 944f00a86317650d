"""The `onward` command. Each subcommand imports what it needs when it runs, so that help appears at once."""

from typing import Annotated

import typer

from onward.cli import (
    backtranslate,
    check,
    evaluate,
    export,
    fork,
    predict,
    presets,
    report,
    sample,
    status,
    submit,
    sweep,
    train,
)
from onward.errors import exiting_on_error

app = typer.Typer(
    help="Train, evaluate, sample and predict. Killed anywhere, the same command continues the run.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, which may be secrets
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"onward {version('onward')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


app.command("list")(presets.command)
app.command("check", cls=presets.WithSettings)(check.command)
app.command("train", cls=presets.WithSettings)(train.command)
app.command("submit", cls=presets.WithSettings)(submit.command)
app.command("sweep", cls=presets.WithSettings)(sweep.command)
app.command("fork")(fork.command)
app.command("status")(status.command)
app.command("report")(report.command)
app.command("eval")(evaluate.command)
app.command("sample")(sample.command)
app.command("predict")(predict.command)
app.command("export")(export.command)
app.command("backtranslate")(backtranslate.command)


def main() -> None:
    with exiting_on_error():
        app(prog_name="onward")
