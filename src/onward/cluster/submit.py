"""Sending a run to Slurm through submitit."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from onward.cluster.placement import TORCHRUN
from onward.cluster.request import Request
from onward.errors import OnwardError, exiting_on_error
from onward.readers.extras import optional
from onward.run.files import file_name, writable

# sbatch's variables are mostly named after its options. These are the ones that are not, or that oppose one.
_VARIABLES = {"time": "SBATCH_TIMELIMIT", "mem": "SBATCH_MEM_PER_NODE", "requeue": "SBATCH_NO_REQUEUE"}


def submit(
    work: Callable[[Any], object],
    given: Sequence[Any],
    name: str,
    folder: Path,
    request: Request,
    at_once: int | None = None,
) -> list[tuple[str, Path]]:
    """Queue a job for each of `given`, whose every task calls `work` with it. Returns each job's id and its first
    task's log. With `at_once`, they are an array of which so many run at a time.
    """
    options = {"job-name": file_name(name) or "onward"} | request.options()
    folder = folder.absolute()
    if not str(folder).isprintable() or {"%", "\\"} & set(str(folder)):
        raise OnwardError(
            f"Slurm cannot write logs in {str(folder)!r}. Choose an --out without %, backslashes or line breaks."
        )
    submitit = optional("submitit", "slurm")
    failures = submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError, OSError
    for program in ("sbatch", "srun"):
        if not shutil.which(program):
            raise OnwardError(f"{program} is not on the PATH. Submit from a Slurm login node, or use `onward train`.")

    with writable(folder):
        folder.mkdir(exist_ok=True)
        private = [_private_file(each, folder) for each in given]

    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(
        time=None,  # in place of submitit's defaults, the cluster's
        wckey=None,
        stderr_to_stdout=True,
        array_parallelism=at_once or 1,
        additional_parameters={key.replace("-", "_"): value for key, value in options.items()},
        setup=["trap : TERM USR1 USR2"],  # the script must outlive the tasks
        srun_args=_srun_arguments(request),
        teardown=[
            "status=$?",
            f"private=({shlex.join(map(str, private))})",
            """if [ "$status" = 0 ]; then rm -f "${private[${SLURM_ARRAY_TASK_ID:-0}]}"; exit; fi""",
            f'{shlex.quote(sys.executable)} -m onward.cluster.requeue "$status" {request.requeues}',
            'exit "$status"',
        ],
    )
    try:
        with _unset(_interfering([*options, "output", "error", "open-mode"])):
            jobs = executor.map_array(partial(_task, work), private)
    except failures as error:
        for path in private:
            path.unlink()
        raise OnwardError(
            f"The job is not submitted. Correct the options; `sinfo` shows what there is.\n{error}"
        ) from None
    return [(job.job_id, folder / f"{job.job_id}_0_log.out") for job in jobs]


def _private_file(given: Any, folder: Path) -> Path:
    """Settings may hold secrets, so they stay out of submitit's files, in one that only its owner can read."""
    with tempfile.NamedTemporaryFile("w", dir=folder, prefix="settings-", suffix=".json", delete=False) as file:
        json.dump(given, file, default=str)
    return Path(file.name)


def _srun_arguments(request: Request) -> list[str]:
    # The first task to go must not take down one that is still saving, nor leave the others waiting for ever.
    arguments = ["--kill-on-bad-exit=0", f"--wait={max(request.warning, 60)}", "--open-mode=append", "--export=ALL"]
    return arguments + [f"--cpus-per-task={request.cpus}"] * bool(request.cpus)  # not every version inherits it


def _interfering(options: Iterable[str]) -> set[str]:
    """Variables that would override the job's options, or pass off the submitter's place as the job's."""
    names = {*TORCHRUN}
    for option in options:
        names |= {f"SBATCH_{option.upper().replace('-', '_')}", _VARIABLES.get(option, "")}
    if "SLURM_JOB_ID" in os.environ:
        inherited = {name for name in os.environ if name.startswith(("SLURM_", "SLURMD_", "SRUN_"))}
        names |= inherited - {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS"}
    return names


@contextlib.contextmanager
def _unset(names: Iterable[str]) -> Iterator[None]:
    removed = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(removed)


def _task(work: Callable[[Any], object], private: Path) -> None:
    # submitit would ignore SIGTERM, and requeue in the middle of a step. Outside training there is nothing to save,
    # so these may simply end the task; the job's script sees which it was.
    for number in (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    with exiting_on_error():
        work(json.loads(private.read_bytes()))
