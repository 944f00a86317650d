"""Sending a run to Slurm through submitit."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from onward.cluster.placement import TORCHRUN
from onward.cluster.request import Request
from onward.errors import OnwardError
from onward.run.files import file_name, writable

# sbatch's variables are mostly named after its options. These are the ones that are not, or that oppose one.
_VARIABLES = {"time": "SBATCH_TIMELIMIT", "mem": "SBATCH_MEM_PER_NODE", "requeue": "SBATCH_NO_REQUEUE"}


def submit(work: Callable[[Any], object], given: Any, name: str, folder: Path, request: Request) -> tuple[str, Path]:
    """Queue a job whose every task calls `work(given)`. Returns the job's id and its first task's log."""
    options = {"job-name": file_name(name) or "onward"} | request.options()
    folder = folder.absolute()
    if not str(folder).isprintable() or {"%", "\\"} & set(str(folder)):
        raise OnwardError(
            f"Slurm cannot write logs in {str(folder)!r}. Choose an --out without %, backslashes or line breaks."
        )
    try:
        import submitit
        from submitit.core.utils import FailedJobError, FailedSubmissionError
    except ImportError:
        raise OnwardError(
            'Submitting needs submitit. Run `pip install submitit`, or install "onward[slurm]".'
        ) from None
    for program in ("sbatch", "srun"):
        if not shutil.which(program):
            raise OnwardError(f"{program} is not on the PATH. Submit from a Slurm login node, or use `onward train`.")

    with writable(folder):
        folder.mkdir(exist_ok=True)
        # The settings may hold secrets, so they stay out of submitit's files, in one that only its owner can read.
        with tempfile.NamedTemporaryFile("w", dir=folder, prefix="settings-", suffix=".json", delete=False) as file:
            json.dump(given, file, default=str)
    private = Path(file.name)

    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(
        time=None,  # in place of submitit's defaults, the cluster's
        wckey=None,
        stderr_to_stdout=True,
        additional_parameters={key.replace("-", "_"): value for key, value in options.items()},
        setup=["trap : TERM USR1 USR2"],  # the script must outlive the tasks
        srun_args=_srun_arguments(request),
        teardown=[
            "status=$?",
            f'if [ "$status" = 0 ]; then rm -f {shlex.quote(str(private))}; exit; fi',
            f'{shlex.quote(sys.executable)} -m onward.cluster.requeue "$status" {request.requeues}',
            'exit "$status"',
        ],
    )
    try:
        with _unset(_interfering([*options, "output", "error", "open-mode"])):
            job = executor.submit(_task, work, private)
    except (FailedJobError, FailedSubmissionError, OSError) as error:
        private.unlink()
        raise OnwardError(
            f"The job is not submitted. Correct the options; `sinfo` shows what there is.\n{error}"
        ) from None
    return job.job_id, folder / f"{job.job_id}_0_log.out"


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
    try:
        work(json.loads(private.read_bytes()))
    except OnwardError as error:
        sys.exit("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]))
