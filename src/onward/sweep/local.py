"""Running a sweep on this machine."""

import contextlib
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from onward.cluster.placement import cpu_count
from onward.cluster.signals import Requests
from onward.errors import Interrupted, OnwardError
from onward.run import directory
from onward.run.journal import Journal
from onward.run.summary import Summary
from onward.sweep.plan import Sweep, Trial


def run(sweep: Sweep, parallel: int) -> None:
    """A run that fails does not hold up the others. A signal stops them all, each after its save."""
    requests, journal, folder = Requests(math.inf), Journal(), sweep.ledger.folder
    try:
        with FileLock(folder / ".lock", timeout=0), requests.listening():
            _run_all(sweep, parallel, requests, journal)
    except Timeout:
        raise OnwardError(f"Another sweep is running in {folder}. Stop it, or choose another --out.") from None
    print(sweep.conclude())
    if requests.received:
        journal.info("Stopped. The same command continues the sweep.")
        raise Interrupted(min(requests.received))
    if not any(outcome.scores for outcome in sweep.ledger.outcomes()):
        raise OnwardError(f"No run has finished. Their output is in {folder / 'output'}.")


def _run_all(sweep: Sweep, parallel: int, requests: Requests, journal: Journal) -> None:
    trials = sweep.trials()
    done = [trial for trial in trials if sweep.is_done(*trial)]
    waiting = sorted(set(trials) - set(done))
    journal.info(f"{len(trials):,} runs, of which {len(done):,} are finished. Their output is in {sweep.out}/output.")
    slots: dict[int, tuple[Trial, subprocess.Popen[bytes]]] = {}
    while slots or (waiting and not requests.received):
        free = next((slot for slot in range(parallel) if slot not in slots), None)
        # After a kill, the last start's run may still be saving.
        if waiting and free is not None and not requests.received and not directory.is_live(sweep.run_of(*waiting[0])):
            journal.info(f"Training {sweep.run_of(*waiting[0])}")
            slots[free] = waiting[0], _start(sweep, waiting.pop(0), free, parallel)
            continue
        time.sleep(0.05)
        for slot, (trial, process) in list(slots.items()):
            if requests.received and process.stdin:
                process.stdin.close()
            if process.poll() is not None:
                del slots[slot]
                _tell(sweep, trial, process, journal, stopping=bool(requests.received))


def _start(sweep: Sweep, trial: Trial, slot: int, parallel: int) -> subprocess.Popen[bytes]:
    """Runs side by side share out the cores and the GPUs."""
    own = {"OMP_NUM_THREADS": str(max(1, cpu_count() // parallel))} if parallel > 1 else {}
    own |= os.environ
    if parallel > 1 and (count := torch.cuda.device_count()) > 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
        own["CUDA_VISIBLE_DEVICES"] = visible.split(",")[slot % count]
    with _output(sweep, trial).open("wb") as output:
        command = [sys.executable, "-P", "-m", "onward.sweep.trial"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=own)
    assert process.stdin
    with contextlib.suppress(OSError):
        process.stdin.write(json.dumps(sweep.order(*trial), default=str).encode() + b"\n")
        process.stdin.flush()
    return process


def _output(sweep: Sweep, trial: Trial) -> Path:
    (folder := sweep.ledger.folder / "output").mkdir(exist_ok=True)
    return folder / f"{sweep.run_of(*trial).name}.txt"


def _tell(sweep: Sweep, trial: Trial, process: subprocess.Popen[bytes], journal: Journal, stopping: bool) -> None:
    with process:
        run = Summary(sweep.run_of(*trial))
    if process.returncode == 1 and run.state != "failed":  # it was refused, so what is there is of other settings
        raise OnwardError(_complaint(sweep, trial))
    if process.returncode and not stopping:
        journal.warn(f"{run.path} {run.state}: {run.remark.rstrip('.')}. See {_output(sweep, trial)}")
    sweep.conclude()  # so that a --score which no run has is refused after the first


def _complaint(sweep: Sweep, trial: Trial) -> str:
    return _output(sweep, trial).read_text(encoding="utf-8", errors="replace").rpartition("Error: ")[2].strip()
