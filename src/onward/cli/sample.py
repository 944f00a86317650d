from pathlib import Path
from typing import Annotated

import typer

from onward.cli.arguments import At, Overrides, Run


def command(
    run: Run,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the pictures.")],
    overrides: Overrides = None,
    at: At = "last",
) -> None:
    """Draw pictures from a generative recipe."""
    from onward.run.files import file_name, writable
    from onward.run.journal import Journal
    from onward.run.weights import locate
    from onward.trained import Trained

    count = 0
    with Journal() as journal, journal.task("sample", None) as advance:
        trained = Trained(locate(run, at, journal), overrides or ())
        with trained.state() as state:
            for name, picture in trained.recipe.samples_from(state):
                with writable(out / f"{file_name(name)}.png") as path:
                    picture.save(path)
                count += 1
                advance(1)
    print(f"Wrote {count:,} picture{'s' * (count != 1)} to {out}")
