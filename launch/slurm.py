"""Workers as Slurm jobs: submitted through submitit, and followed in the queue."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from .attempts import Attempt
from .worker import work

LARGEST_ARRAY = 1000
"""Slurm's default limit."""
_NAME = "mupcheck"
_OURS = ("job-name", "array", "output", "error", "signal", "wrap", "wait", "chdir", "parsable")
_SETTINGS = ("SLURM_CONF", "SBATCH_")
_QUICKEST, _SLOWEST = 1.0, 30.0  # Seconds between two questions to the controller.


def require_usable(options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        if not re.fullmatch(r"[a-z][a-z_-]+", key) or not str(value).isprintable():
            raise ValueError(
                f"Slurm cannot take {key!r}={value!r}. Give a long option of sbatch without its "
                "dashes, as in partition=gpu or gpus-per-node=1."
            )
        if key.replace("_", "-") in _OURS:
            raise ValueError(f"mupcheck decides Slurm's {key} itself. Leave it out.")
    if find_spec("submitit") is None:
        raise ValueError("Slurm needs submitit, which the extra `slurm` has: pip install submitit")
    if not shutil.which("sbatch"):
        raise FileNotFoundError("There is no sbatch here. Run this on a login node of the cluster.")


def submit(
    attempts: Sequence[Attempt], folder: Path, options: Mapping[str, Any], at_once: int | None
) -> None:
    """As one job array. A worker is the batch script itself, so that its command may call srun."""
    import submitit

    executor = submitit.SlurmExecutor(folder)
    # submitit would signal the user's tasks 90 s before the time limit, which kills them.
    own = {"signal": "B:CONT@1"} | {key.replace("-", "_"): value for key, value in options.items()}
    executor.update_parameters(
        job_name=_NAME,
        time=None,  # These two are left to the cluster.
        wckey=None,
        use_srun=False,
        stderr_to_stdout=True,
        array_parallelism=at_once or LARGEST_ARRAY,
        additional_parameters=own,
    )
    # If we are in a job ourselves, its variables must not reach the new ones.
    kept = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
    try:
        with submitit.helpers.clean_env():
            os.environ.update(kept)
            jobs = executor.map_array(_work, [str(attempt.folder) for attempt in attempts])
    except submitit.core.utils.FailedJobError as error:
        raise ChildProcessError(f"Slurm refused the jobs: {error}") from None
    for attempt, job in zip(attempts, jobs, strict=True):
        attempt.leave("job", job.job_id)


def _work(folder: str) -> None:
    import submitit

    work(folder, submitit.JobEnvironment().job_id)


def cancel(jobs: Sequence[str]) -> None:
    """By name too, since Slurm may have given an old id to another job of the user's."""
    if jobs:
        subprocess.run(["scancel", "--quiet", f"--name={_NAME}", *jobs], capture_output=True)


def is_typed_in_step() -> bool:
    """Whether we were started from the shell of ``srun --pty bash``, and by no further srun.

    That step's variables count its tasks, but only the first has a terminal and runs anything.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        _, *arguments = task.cmdline()
    except (KeyError, ValueError, psutil.Error):
        return False
    return task.pid != os.getpid() and all(word.startswith("-") for word in arguments)


class Queue:
    """Asks squeue, ever more rarely. submitit would ask sacct, which needs accounting."""

    def __init__(self) -> None:
        self._start = self._next = time.monotonic()
        self._absences: Counter[str] = Counter()

    def refresh(self, jobs: Sequence[str]) -> None:
        if not jobs or (now := time.monotonic()) < self._next:
            return
        self._next = now + min(_QUICKEST + (now - self._start) / 20, _SLOWEST)
        command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
        answer = subprocess.run(command, capture_output=True, text=True)
        if answer.returncode == 0:  # A busy controller says nothing about the jobs.
            self._absences.update(set(jobs) - set(answer.stdout.split()))

    def has_left(self, job: str) -> bool:
        """Missed twice, since a network file system may show the job's last files late."""
        return self._absences[job] >= 2
