"""Workers on this machine, and the GPUs and cores that each one gets."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import subprocess
import sys

import psutil

from .attempts import Attempt

GPUS = "CUDA_VISIBLE_DEVICES"


def start(attempt: Attempt) -> subprocess.Popen[bytes]:
    """The worker inherits a lock, which the system frees however the worker ends."""
    # The working folder leaves the path, since the user's modules could hide those of Python.
    code = f"import sys; sys.path[0] = sys.argv[1]; from {__package__}.worker import work; "
    with (attempt.folder / "worker").open("ab") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        return subprocess.Popen(
            [sys.executable, "-c", f"{code}work(sys.argv[1])", str(attempt.folder)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def is_running(attempt: Attempt) -> bool:
    with (attempt.folder / "worker").open("ab") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def gpus() -> list[str]:
    """Those that this process may use, as ``CUDA_VISIBLE_DEVICES`` names them."""
    if (visible := os.environ.get(GPUS)) is not None:
        return [name.strip() for name in visible.split(",") if _is_gpu(name)]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return re.findall(r"UUID: (MIG-[^)]+)", listing) or re.findall(r"UUID: ([^)]+)", listing)


def _is_gpu(name: str) -> bool:
    return bool(re.match(r"\s*(\d|GPU-|MIG-)", name))


def threads(jobs: int) -> dict[str, str]:
    """Left alone, the torch of each run would start a thread for every core."""
    if jobs == 1 or "OMP_NUM_THREADS" in os.environ:
        return {}
    cores = psutil.cpu_count(logical=False) or 1
    if sys.platform == "linux":
        cores = min(cores, len(os.sched_getaffinity(0)))
    return {"OMP_NUM_THREADS": str(max(1, cores // jobs))}
