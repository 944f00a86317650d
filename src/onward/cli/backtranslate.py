from pathlib import Path
from typing import Annotated

import typer

from onward.cli.arguments import Overrides


def command(
    texts: Annotated[Path, typer.Argument(metavar="INPUT", help="A file or folder of texts, as for data.path.")],
    output: Annotated[Path, typer.Argument(metavar="OUTPUT.jsonl", help="Their rows, each with a paraphrase.")],
    there: Annotated[str, typer.Option(metavar="MODEL", help="The Hugging Face model into another language.")],
    back: Annotated[str, typer.Option(metavar="MODEL", help="The model that translates back.")],
    overrides: Overrides = None,
) -> None:
    """Paraphrase texts for the uda recipe. Killed anywhere, the same command continues."""
    from onward.config import Config
    from onward.recipes.uda.backtranslate import Settings, backtranslate
    from onward.run.journal import Journal

    config = Config().merge({"there.model": there, "back.model": back}, "command line").override(overrides or ())
    settings, count = config.typed(Settings), 0
    with Journal() as journal, journal.task("translate", None) as advance:
        for done in backtranslate(texts, output, settings, journal.info):
            count += done
            advance(done)
    print(
        f"{output} has all {count:,} texts. Train on it with data.path={output}"
        + " data.pair=pair" * bool(settings.data.pair)
    )
