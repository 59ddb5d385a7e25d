"""A program that runs a protected command, and kills all of its processes once its input closes.

The pipe closes however the parent ends, even by SIGKILL. Its first line is the command and its
environment, as JSON.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from . import landlock, overlay
from .linux import call, lineage
from .notes import Notes
from .programs import unseen_program
from .protection import KINDS

_PR_SET_CHILD_SUBREAPER = 36
_NOT_FOUND = 127
_ROUNDS = 10
_SRUN_SECONDS = 10
_UNSEEN = (
    "Without an overlay or Landlock, mupcheck cannot see what {0} writes. Give the Python command "
    "itself, or trust that program with --allow {0}."
)


def main(folder: str) -> None:
    if sys.platform == "linux":  # Orphans become our children, so that none is lost from sight.
        call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm sends it to every process of a job.
    notes, parent = Notes(Path(folder)), os.getppid()
    plan = json.loads(notes.read("plan"))
    command, environment = json.loads(sys.stdin.readline())
    try:
        if process := _start(command, environment, plan, notes):
            threading.Thread(target=_note_status, args=(process, notes), daemon=True).start()
    except OSError as error:
        print(error, flush=True)
        notes.leave("status", str(_NOT_FOUND))
    sys.stdin.read()
    _end_slurm_steps()
    _kill_all()
    if os.getppid() != parent:  # It was killed. Workers on other nodes end when the folder goes.
        remove(plan["session"])
        remove(folder)


def remove(folder: str | Path) -> None:
    """Delete a folder of ours, also if it holds closed ones, as an overlay's does."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _start(
    command: list[str], environment: dict[str, str], plan: dict[str, Any], notes: Notes
) -> subprocess.Popen[bytes] | None:
    """Start it under the strongest protection that works. Each is tried in a fresh process."""
    name = next(lineage(), "supervisor")
    ours, theirs = socket.socketpair()

    def protect(kind: str) -> None:
        if kind == "overlay":
            overlay.enter(Path(plan["stage"]), plan["writable"], plan["places"], plan["staged"])
            view = [os.open("/", os.O_PATH), os.open("/proc/self/ns/mnt", os.O_RDONLY)]
            socket.send_fds(theirs, [b"view"], view)
        elif kind == "landlock":
            landlock.enter(plan["writable"])
        notes.leave(f"guard-{name}", kind)

    for kind in KINDS[KINDS.index(plan["protection"]) :]:
        if kind == "audit" and (program := unseen_program(command, plan["writable"])):
            notes.leave("stopped", _UNSEEN.format(program))
            break
        temporary = {} if kind == "overlay" else {"TMPDIR": plan["temporary"]}
        with suppress(subprocess.SubprocessError):
            process = subprocess.Popen(
                command,
                env=environment | temporary,
                stdin=subprocess.DEVNULL,
                preexec_fn=partial(protect, kind),
            )
            if kind == "overlay":  # Held open, its files can be read after the script has exited.
                root, _ = socket.recv_fds(ours, 4, 2)[1]
                notes.leave("view", f"/proc/{os.getpid()}/fd/{root}")
            return process
    return None


def _note_status(process: subprocess.Popen[bytes], notes: Notes) -> None:
    with suppress(FileNotFoundError):  # Its other processes must be killed all the same.
        (notes.folder / "status").write_text(str(process.wait()))


def _end_slurm_steps() -> None:
    """On SIGTERM, srun kills its tasks and frees their allocation. Killed itself, it cannot."""
    launchers = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.name() != "srun":
                process.suspend()  # A shell must not go on to its next line.
            elif process.parent().name() != "srun":
                launchers.append(process)
    for process in launchers:
        with suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + _SRUN_SECONDS
    for process in launchers:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.02)


def _kill_all() -> None:
    for _ in range(_ROUNDS):
        if not (family := psutil.Process().children(recursive=True)):
            break
        # Not SIGTERM, on which trainers save. All stop first, so that none sees another die.
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in family:
                with suppress(psutil.Error):
                    end(process)
        psutil.wait_procs(family, timeout=1)
