"""Running a sweep as a Slurm array, with a job for each run that is not finished."""

import os
from typing import Any

from onward.cluster.placement import find_placement
from onward.cluster.request import Request
from onward.cluster.submit import submit
from onward.sweep import trial
from onward.sweep.plan import Sweep

_POINTS_AT_ONCE = 4  # of a search. With all at once, none could learn from another


def run(sweep: Sweep, request: Request, parallel: int | None) -> str:
    """What to tell the user."""
    orders, folder = [sweep.order(*each) for each in sweep.trials() if not sweep.is_done(*each)], sweep.ledger.folder
    if not orders:
        return sweep.conclude()
    at_once = parallel or (_POINTS_AT_ONCE * sweep.seeds if sweep.space.trials else len(orders))
    job, _ = submit(_work, orders, folder.name, folder / "slurm", request, at_once)[0]
    return f"Submitted job {job.partition('_')[0]}, of {len(orders):,} runs. `onward status {folder}` ranks them."


def _work(order: dict[str, Any]) -> None:
    """Whichever job ends last leaves the whole ranking."""
    sweep = Sweep(**order["sweep"])
    try:
        trial.run(sweep, order["number"], order["repeat"])
    finally:
        if not find_placement(os.environ).rank:
            print(sweep.conclude(), flush=True)
