"""The `onward` command. Each subcommand imports what it needs when it runs, so that help appears at once."""

import sys

import typer

from onward.cli import backtranslate, evaluate, export, predict, presets, sample, submit, train
from onward.errors import OnwardError

app = typer.Typer(
    help="Train, evaluate, sample and predict. Killed anywhere, the same command continues the run.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, which may be secrets
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("train")(train.command)
app.command("submit")(submit.command)
app.command("eval")(evaluate.command)
app.command("sample")(sample.command)
app.command("predict")(predict.command)
app.command("export")(export.command)
app.command("backtranslate")(backtranslate.command)
app.command("list")(presets.command)


def main() -> None:
    try:
        app(prog_name="onward")
    except OnwardError as error:
        sys.exit("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]))
