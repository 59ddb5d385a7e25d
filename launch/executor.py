"""The one executor of runs: a queue in front of local workers or of Slurm, kept in a folder."""

from __future__ import annotations

import json
import operator
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from .._base.arguments import require_count
from . import local, slurm
from .attempts import SLURM_LOGS, Attempt, Call
from .launching import Request, Session
from .protection import KINDS, Protection
from .supervisor import remove

_POLL_SECONDS, _SLURM_POLL_SECONDS = 0.02, 0.5
_LONGEST_STOP = 30.0


@dataclass(frozen=True, kw_only=True)
class Resources:
    """Where runs are made, and within which limits.

    Attributes:
        jobs: How many run at once. By default one here, and on Slurm as many as it starts.
        gpus: How many each local run gets to itself. By default one if there are several jobs
            and any GPUs. With 0, and by default with one job, a run sees all of them.
        slurm: Long options of sbatch, such as ``{"partition": "gpu"}``. Each run is then a job.
        retries: How often a run that crashed, timed out or was preempted is tried again.
        timeout: The seconds that one run may take.
        allow: Folders that the script may really change.
        protection: The strongest to try, of ``"overlay"``, ``"landlock"`` and ``"audit"``.
    """

    jobs: int | None = None
    gpus: int | None = None
    slurm: Mapping[str, Any] | None = None
    retries: int = 2
    timeout: float | None = None
    allow: Sequence[str | Path] = ()
    protection: str = KINDS[0]

    def __post_init__(self) -> None:
        require_count("jobs", 1 if self.jobs is None else self.jobs, 1)
        require_count("gpus", self.gpus or 0, 0)
        require_count("retries", self.retries, 0)
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"`timeout` must be a positive number of seconds, not {self.timeout}.")
        self.allowed()
        if self.slurm is None:
            self.slots()
        elif self.gpus is not None:
            raise ValueError("`gpus` is for runs on this machine. Give Slurm gpus-per-node=N.")
        else:
            slurm.require_usable(self.slurm)

    def allowed(self) -> tuple[str, ...]:
        return Session(None, self.allow, self.protection).allowed

    def slots(self) -> list[list[str]]:
        """The GPUs of each local run. Without any, it sees what this process sees."""
        jobs = self.jobs or 1
        found = local.gpus() if self.gpus or (self.gpus is None and jobs > 1) else []
        each = self.gpus or min(len(found), 1)
        if jobs * each > len(found):
            raise ValueError(
                f"{jobs} jobs at once need {jobs * each} GPUs, and there are {len(found)}. "
                "Run fewer, or set `gpus` to 0 to let them share."
            )
        return [found[slot * each : (slot + 1) * each] for slot in range(jobs)]


class Executor:
    """Runs named jobs, and tries a failed one again. Its state is ``folder/NAME/ATTEMPT/``.

    Leaving its block stops what still runs. If this process is killed instead, the workers go on,
    and the next executor on the folder takes them over. Only one at a time may be open on it.

    Args:
        lasting: With False, local workers end if this process is killed, and remove the folder.
        is_final: Whether a failed attempt has given its answer all the same.
    """

    def __init__(
        self,
        folder: Path,
        resources: Resources,
        *,
        lasting: bool = True,
        is_final: Callable[[Attempt], bool] = lambda attempt: False,
    ) -> None:
        self.folder, self._resources, self._is_final = folder.resolve(), resources, is_final
        self._owner = None if lasting or resources.slurm is not None else os.getpid()
        self._slots = resources.slots() if resources.slurm is None else []
        self._jobs: dict[str, dict[str, Any]] = {}
        self._waiting: list[str] = []
        self._running: dict[str, Attempt] = {}
        self._finished: dict[str, Attempt] = {}
        self._workers: list[subprocess.Popen[bytes]] = []
        self._queue = slurm.Queue()

    def __enter__(self) -> Executor:
        for name in self.names():
            if (last := self.attempts(name)[-1]).ending.problem:  # Or it has not ended yet.
                self._running[name] = last
        self._reap()
        return self

    def __exit__(self, *_: object) -> None:
        self._jobs.clear()
        self._withdraw(self._running.values())
        deadline = time.monotonic() + _LONGEST_STOP
        while any(not a.slurm_job for a in self._running.values()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self._reap()
        for worker in self._workers:
            if worker.poll() is None and time.monotonic() < deadline:
                worker.wait()
        remove(self.folder / ".caches")

    def submit(self, jobs: Mapping[str, Request | Call]) -> None:
        """Queue them in this order. One that the folder has, finished or running, is taken over."""
        for name, job in jobs.items():
            if name not in self._jobs:
                self._jobs[name] = json.loads(json.dumps(asdict(job)))
                self._settle(name)

    def withdraw(self, name: str) -> None:
        """Stop the job, and forget its failures. Its logs stay."""
        self._jobs.pop(name, None)
        self._finished.pop(name, None)
        self._waiting = [other for other in self._waiting if other != name]
        self._withdraw(self.attempts(name))

    def discard(self, name: str) -> None:
        """Withdraw the job, and forget its result too."""
        self.withdraw(name)
        for attempt in self.attempts(name):
            attempt.leave("discarded")

    def names(self) -> set[str]:
        """Those of all jobs that the folder has an attempt at."""
        return {order.parents[1].name for order in self.folder.glob("*/*/order")}

    def protection(self) -> Protection | None:
        """That of all attempts in the folder together."""
        endings = [attempt.ending for name in self.names() for attempt in self.attempts(name)]
        found = [ending.protection for ending in endings if ending.protection]
        return reduce(operator.or_, found) if found else None

    def latest(self, name: str) -> Attempt | None:
        """The attempt that is running, or that has finished the job."""
        attempt = self._running.get(name) or self._finished.get(name)
        return attempt if attempt and self._counts(attempt) else None

    def started(self) -> int:
        """How many jobs have left Slurm's queue, or ours, and have not ended."""
        return sum("claim" in attempt for attempt in self._running.values())

    def poll(self) -> Mapping[str, Attempt]:
        """Start what can start, and pause briefly. Returns each finished job's last attempt."""
        self._start()
        time.sleep(_POLL_SECONDS if self._resources.slurm is None else _SLURM_POLL_SECONDS)
        self._reap()
        self._start()
        return self._finished

    def as_completed(self, names: Iterable[str]) -> Iterator[Attempt]:
        """The last attempt of each of these jobs. Others that were submitted run meanwhile."""
        waiting = dict.fromkeys(names)
        while waiting:
            for name in [name for name in waiting if name in self._finished]:
                del waiting[name]
                yield self._finished[name]
            if waiting:
                self.poll()

    def run(self, name: str, job: Request | Call) -> Attempt:
        self.submit({name: job})
        return next(self.as_completed([name]))

    def attempts(self, name: str) -> list[Attempt]:
        """All that the folder has of a job, the earliest first."""
        folders = [order.parent for order in (self.folder / name).glob("*/order")]
        return [Attempt(folder) for folder in sorted(folders, key=lambda folder: int(folder.name))]

    def _counts(self, attempt: Attempt) -> bool:
        """It is of the job as that is now, and did not fail because we withdrew it."""
        if "discarded" in attempt or attempt.order["job"] != self._jobs.get(attempt.name):
            return False
        return not ("withdrawn" in attempt and attempt.ending.problem)

    def _settle(self, name: str) -> None:
        """Decide from the folder whether the job is running, is finished, or must wait."""
        if name in self._running:
            if not self._counts(self._running[name]):
                self._withdraw([self._running[name]])
            return
        made = list(filter(self._counts, self.attempts(name)))
        has_answer = made and (not made[-1].ending.problem or self._is_final(made[-1]))
        if has_answer or len(made) > self._resources.retries:
            self._finished[name] = made[-1]
        else:
            self._waiting.insert(0 if made else len(self._waiting), name)

    def _withdraw(self, attempts: Iterable[Attempt]) -> None:
        attempts = list(attempts)
        for attempt in attempts:
            attempt.leave("withdrawn")
        slurm.cancel([a.slurm_job for a in attempts if a.slurm_job and "ending" not in a])

    def _reap(self) -> None:
        self._workers = [worker for worker in self._workers if worker.poll() is None]
        jobs = {name: attempt.slurm_job for name, attempt in self._running.items()}
        self._queue.refresh(list(filter(None, jobs.values())))
        for name, job in jobs.items():
            attempt = self._running[name]
            is_gone = self._queue.has_left(job) if job else not local.is_running(attempt)
            if not is_gone and "ending" not in attempt:
                continue
            del self._running[name]
            if not job and "claim" not in attempt and not attempt.read("worker"):
                attempt.leave("withdrawn")  # An executor was killed while it started this one.
            if job and attempt.ending.problem:
                slurm.cancel([job])  # Slurm may have requeued it.
            if name in self._jobs:
                self._settle(name)

    def _start(self) -> None:
        jobs, options = self._resources.jobs, self._resources.slurm
        if options is None:
            while self._waiting and (variables := self._free_slot()) is not None:
                self._workers.append(local.start(self._order(self._waiting.pop(0), variables)))
            return
        # Slurm limits each array by itself, so a second one waits until it fits beside the first.
        fits = not jobs or not self._running or len(self._running) + len(self._waiting) <= jobs
        if self._waiting and fits:
            names = self._waiting[: slurm.LARGEST_ARRAY]
            del self._waiting[: slurm.LARGEST_ARRAY]
            attempts = [self._order(name, {}) for name in names]
            slurm.submit(attempts, self.folder / SLURM_LOGS, options, jobs)

    def _free_slot(self) -> dict[str, str] | None:
        """The variables of a slot whose GPUs no run has, not even one of an earlier executor."""
        if len(self._running) >= len(self._slots):
            return None
        given = [attempt.order["variables"].get(local.GPUS) for attempt in self._running.values()]
        busy = {gpu for gpus in given if gpus for gpu in gpus.split(",")}
        for gpus in filter(busy.isdisjoint, self._slots):
            own = {local.GPUS: ",".join(gpus)} if gpus else {}
            return own | local.threads(len(self._slots))
        return None

    def _order(self, name: str, variables: dict[str, str]) -> Attempt:
        earlier, resources = self.attempts(name), self._resources
        number = int(earlier[-1].folder.name) + 1 if earlier else 1
        attempt = self._running[name] = Attempt(self.folder / name / str(number))
        attempt.folder.mkdir(parents=True, exist_ok=True)
        if len(self._slots) != 1 and "PET_MASTER_PORT" not in os.environ:
            # Two runs on one node must not meet at torchrun's default port.
            with socket.create_server(("127.0.0.1", 0)) as listener:
                variables = variables | {"PET_MASTER_PORT": str(listener.getsockname()[1])}
        order = {
            "job": self._jobs[name],
            "variables": variables,
            "timeout": resources.timeout,
            "allow": resources.allowed(),
            "protection": resources.protection,
            # A compiler that was killed may have left its lock in the shared caches.
            "caches": None if earlier else str(self.folder / ".caches"),
            "owner": self._owner,
        }
        attempt.write("order", order)
        return attempt
