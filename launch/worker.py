"""The process that makes one attempt, here or in a Slurm job. It needs no executor to finish."""

from __future__ import annotations

import math
import os
import shutil
import signal
import threading
import time
from importlib import import_module
from pathlib import Path
from typing import Any

from .attempts import Attempt, Ending
from .launching import Request, Session
from .supervisor import remove

_POLL_SECONDS = 0.2
_INTERRUPTED = "The run was cancelled or preempted, or it reached Slurm's time limit."


class _Interrupted(BaseException):
    pass


def work(folder: str, slurm_job: str = "") -> None:
    attempt = Attempt(Path(folder))
    if "claim" in attempt:  # Slurm has requeued the job. The executor decides on another attempt.
        if "ending" not in attempt:
            attempt.end(Ending(problem=_INTERRUPTED))
        return
    attempt.leave("claim", slurm_job)
    if "withdrawn" not in attempt:
        attempt.end(_Work(attempt).run())
    if attempt.order["owner"] not in (None, os.getppid()):
        remove(attempt.folder.parents[1])


class _Work:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._order = attempt, attempt.order
        self._protection: Any = None

    def run(self) -> Ending:
        start, job, problem = time.monotonic(), self._order["job"], ""
        os.environ.update(self._order["variables"])
        try:
            # Slurm signals the script as well, which may then exit with 0 in mid-run.
            signal.signal(signal.SIGTERM, _interrupt)
            threading.Thread(target=self._watch, daemon=True).start()
            if "function" in job:
                module, _, name = job["function"].partition(":")
                getattr(import_module(module), name)(**job["arguments"])
            else:
                self._launch(Request(**job))
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        except _Interrupted:
            problem = _INTERRUPTED
        except (OSError, ValueError) as error:
            problem = str(error)
        seconds = time.monotonic() - start
        return Ending(problem=problem, seconds=seconds, protection=self._protection)

    def _launch(self, request: Request) -> None:
        order, folder = self._order, self._attempt.folder
        caches = Path(order["caches"]) if order["caches"] else None
        with (
            Session(folder, order["allow"], order["protection"], caches) as session,
            session.prepared(request, record=folder) as launch,
        ):
            try:
                launch.run(order["timeout"] or math.inf)
            finally:
                self._protection = launch.protection
                for pattern in request.wanted:
                    for note in launch.folder.glob(pattern):
                        shutil.move(note, folder / note.name)

    def _watch(self) -> None:
        owner = self._order["owner"]
        while "withdrawn" not in self._attempt and owner in (None, os.getppid()):
            time.sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)


def _interrupt(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Interrupted
