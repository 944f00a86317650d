from pathlib import Path

from onward.cli.arguments import Runs


def command(paths: Runs = None) -> None:
    """Show which runs are running, stopped, failed or finished, how far they are, and their best scores."""
    from onward.run.summary import Summary, runs_in, table
    from onward.sweep.ledger import Ledger
    from onward.sweep.ranking import ranked

    paths = paths or [Path("runs")]
    rows = [("Run", "State", "Step", "Best", "")]
    for run in map(Summary, runs_in(paths)):
        progress = f"{run.step:,}/{run.steps:,} ({run.step * 100 // (run.steps or 1)}%)"
        best = "{1} {2:.4g} at {3:,}".format(*run.best) if run.best else ""
        rows.append((str(run.path), run.state, progress, best, run.remark))
    print(table(rows))
    for ledger in (ledger for ledger in map(Ledger, paths) if ledger.path.exists()):
        print(f"\n{ranked(ledger)}")
