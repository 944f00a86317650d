from pathlib import Path

from onward.cli.arguments import Runs


def command(paths: Runs = None) -> None:
    """Show which runs are running, stopped, failed or finished, how far they are, and their best scores."""
    from onward.run.directory import MARKER
    from onward.run.summary import Summary, runs_in, table
    from onward.sweep.ledger import Ledger
    from onward.sweep.ranking import ranked

    paths = paths or [Path("runs")]
    sweeps = [path for path in paths if Ledger(path).path.exists()]
    queued = [path for path in sweeps if not any(path.glob(f"*/{MARKER}"))]
    rows = [("Run", "State", "Step", "Best", "")]
    for run in map(Summary, runs_in([path for path in paths if path not in queued])):
        progress = f"{run.step:,}/{run.steps:,} ({run.step * 100 // (run.steps or 1)}%)"
        rows.append((str(run.path), run.state, progress, run.best_in_words, run.remark))
    print(table(rows), *(ranked(Ledger(path)) for path in sweeps), sep="\n\n")
