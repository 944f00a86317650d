from pathlib import Path
from typing import Annotated

import typer

from onward.cli.arguments import Runs
from onward.errors import OnwardError


def command(
    paths: Runs = None,
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")] = Path("report.html"),
) -> None:
    """Write one page that compares runs. It needs no server and no network."""
    from onward.readers.outputs import replaced
    from onward.report.page import page
    from onward.run.summary import runs_in

    if out.suffix.lower() not in (".html", ".htm"):
        raise OnwardError(f"--out {out} is no web page. End its name in .html.")
    runs = runs_in(paths or [Path("runs")])
    with replaced(out) as temporary:
        temporary.write_text(page(runs), encoding="utf-8")
    print(f"Wrote {out}, of {len(runs):,} run{'s' * (len(runs) > 1)}. Open it in a browser.")
