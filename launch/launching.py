"""One launch of a command, seen from outside: starting it, waiting for it, and ending it."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from glob import glob
from pathlib import Path
from typing import Any

import psutil

from . import bash, caches
from .collecting import Collector
from .notes import Notes
from .placeholders import Value, fill
from .protection import KINDS, Protection
from .supervisor import remove

_POLL_SECONDS = 0.025
_LOOK_SECONDS = 0.5
_SHOWN_LINES = 25
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
}
_UNREACHED = (
    "runs torch in a process that mupcheck cannot reach, so it was stopped. mupcheck enters "
    "through PYTHONPATH: add to that variable instead of replacing it, and leave out Python's "
    "-E, -I and -S."
)
# How programs word the errors of Landlock, of a read-only mount, and of an overlay's limits.
_COMPLAINT = re.compile(
    "Permission denied|Read-only file system|Invalid cross-device link|Value too large for"
)
_MOST_COMPLAINTS = 20
_COPY = "_mupcheck_launch"
_INITIALIZER = shutil.ignore_patterns("__init__.*")


@dataclass(frozen=True, kw_only=True)
class Request:
    """What to launch.

    Attributes:
        command: Its arguments, with placeholders.
        values: Those of the placeholders, ``scratch`` apart. Errors name the launch by the first.
        attach: A ``module:function``, which each process calls once it has imported torch, with
            the notes, the settings, and a function ``after_import(name, callback)``. The launch
            is then over at the note "done", and otherwise when the command exits.
        settings: JSON values.
        until_exit: Run the command to its end, although something is attached.
        seed: Shifts every seed that the script gives to torch. With 0 they stay.
        given: By name, files that become notes before the start.
        wanted: Patterns of the notes that an executor keeps.
        collect: A file that the script writes, with placeholders and ``*``. It is copied to the
            note "collected" as it grows.
    """

    command: Sequence[str]
    values: Mapping[str, Value]
    attach: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    until_exit: bool = False
    seed: int = 0
    given: Mapping[str, str] = field(default_factory=dict)
    wanted: Sequence[str] = ()
    collect: str = ""

    @property
    def runs_to_end(self) -> bool:
        return self.until_exit or not self.attach


class ScriptError(ChildProcessError):
    """The script gave no usable run. The text says why, and ends with its last output."""


class Session:
    """What several launches share: their protection, and caches that last until it is closed.

    Args:
        folder: Where each launch gets a temporary folder. Ranks on other nodes must see it.
        allow: Paths that the command may really change.
        protection: The strongest one to try.
        caches: A folder for the caches, if they are to be shared with other sessions.
    """

    def __init__(
        self,
        folder: Path | None = None,
        allow: Iterable[str | Path] = (),
        protection: str = KINDS[0],
        caches: Path | None = None,
    ) -> None:
        if protection not in KINDS:
            raise ValueError(f"The protection is one of {', '.join(KINDS)}, not {protection!r}.")
        paths = [allow] if isinstance(allow, str | Path) else allow
        self.allowed = tuple(os.path.realpath(os.path.expanduser(path)) for path in paths)
        for path in self.allowed:
            if not os.path.exists(path):
                raise FileNotFoundError(f"Cannot allow {path}: it does not exist. Create it first.")
        self._folder, self._protection, self._shared = folder, protection, caches

    def __enter__(self) -> Session:
        # On this node, and short: the path of a socket in a temporary folder has 107 bytes.
        self._local = Path(tempfile.mkdtemp(prefix="mupcheck-")).resolve()
        self._caches = self._shared or self._local / "caches"
        self._variables, self._downloads = caches.redirect(self._caches)
        return self

    def __exit__(self, *_: object) -> None:
        remove(self._local)

    @contextmanager
    def prepared(self, request: Request, record: Path | None = None) -> Iterator[Launch]:
        """A launch whose folder lasts for the block. Its removal ends workers on other nodes.

        Args:
            record: A lasting folder for the notes "output" and "collected".
        """
        folder = Path(tempfile.mkdtemp(prefix=".mupcheck-launch-", dir=self._folder)).resolve()
        stage, temporary = (tempfile.mkdtemp(dir=self._local) for _ in range(2))
        cached = str(self._caches)
        plan = {
            "protection": self._protection,
            "writable": [str(folder), temporary, cached, *self._downloads, *self.allowed],
            # Shared memory is in files. A folder beside them holds data that was put there.
            "staged": list(filter(os.path.isdir, glob("/dev/shm/*"))),
            "session": str(self._local),
            "stage": stage,
            "temporary": temporary,
            "caches": cached,
            "variables": self._variables | {"PYTHONDONTWRITEBYTECODE": "1"},
        }
        try:
            yield Launch(request, folder, plan, self.allowed, record or folder)
        finally:
            for path in (folder, stage, temporary):
                remove(path)


class Launch:
    """One run of the command, in a folder of its own."""

    def __init__(
        self,
        request: Request,
        folder: Path,
        plan: dict[str, Any],
        allowed: tuple[str, ...],
        record: Path,
    ) -> None:
        self.folder, self.notes, self.scratch = folder, Notes(folder), folder / "scratch"
        self._request, self._allowed, self._variables = request, allowed, plan["variables"]
        self._values = {**request.values, "scratch": str(self.scratch)}
        self._command = [fill(argument, self._values) for argument in request.command]
        self.scratch.mkdir()
        self._record, self._collector = Notes(record), None
        if request.collect:
            self._collector = Collector(fill(request.collect, self._values), record / "collected")
        for name, source in request.given.items():
            shutil.copyfile(source, folder / name)
        inside: dict[str, Any] = {"attach": request.attach, "settings": dict(request.settings)}
        inside |= {"seed": request.seed, "runs_to_end": request.runs_to_end}
        self.notes.leave("plan", json.dumps(plan | inside | {"places": self._places()}))
        # With its bytecode, which the script's Python may read but never writes.
        shutil.copytree(Path(__file__).parent, folder / _COPY, ignore=_INITIALIZER)
        entry = f"from {_COPY}.startup import start\nstart({str(folder)!a})\n"
        self.notes.leave("sitecustomize.py", entry)
        self.notes.leave("bash", bash.startup_file(folder))

    def run(self, timeout: float) -> None:
        """Return once the launch is over, and all of its processes have ended."""
        code = f"import sys; sys.path[0] = sys.argv[1]; from {_COPY}.supervisor import main; "
        program = [sys.executable, "-B", "-c", f"{code}main(sys.argv[1])", str(self.folder)]
        with (
            (self._record.folder / "output").open("ab") as output,
            # In a session of its own, the script never gets the Ctrl-C on which it might save.
            subprocess.Popen(
                program, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            ) as supervisor,
        ):
            order = json.dumps([self._command, self._environment()])
            os.write(supervisor.stdin.fileno(), f"{order}\n".encode())  # type: ignore[union-attr]
            problem = self._wait(supervisor, timeout)
            self._collect()
        if problem:
            raise self.error(problem)

    @property
    def protection(self) -> Protection:
        """After the run, what was in force."""
        kinds = {self.notes.read(f"guard-{name}") for name in self.notes.names("guard-")}
        named = sorted(self.notes.read(f"refusal-{name}") for name in self.notes.names("refusal-"))
        complaints = dict.fromkeys(
            line.strip()
            for line in self._record.read("output").splitlines()
            if _COMPLAINT.search(line) and not any(path in line for path in named)
        )
        return Protection(
            kind=max(kinds.intersection(KINDS), key=KINDS.index, default=KINDS[-1]),
            is_late="late" in self.notes,
            allowed=self._allowed,
            refused=(*named, *list(complaints)[:_MOST_COMPLAINTS]),
        )

    def error(self, problem: str) -> ScriptError:
        name, value = next(iter(self._values.items()))
        parts = [f"At {name} {value}, the script {problem}"]
        if (protection := self.protection).refused:
            parts.append(str(protection))
        parts.append(f"Command: {shlex.join(self._command)}")
        lines = self._record.read("output").splitlines()[-_SHOWN_LINES:]
        parts.append(
            "\n    ".join(["Its last output:", *lines]) if lines else "It printed nothing."
        )
        return ScriptError("\n".join(parts))

    def _places(self) -> list[str]:
        """The folders in which the command is likely to write: the usual ones, and its own."""
        named = [argument.rpartition("=")[2] for argument in self._command[1:]]
        places = set()
        for name in [".", "~", tempfile.gettempdir(), *named]:
            path = Path(os.path.realpath(os.path.expanduser(name)))
            places.add(str(next(filter(os.path.isdir, [path, *path.parents]))))
        return sorted(places)

    def _environment(self) -> dict[str, str]:
        path = filter(None, [str(self.folder), os.environ.get("PYTHONPATH")])
        return {
            **os.environ,
            **_TRACKERS_OFF,
            **self._variables,
            **{f"MUPCHECK_{name.upper()}": str(value) for name, value in self._values.items()},
            "BASH_ENV": str(self.folder / "bash"),
            "MLFLOW_TRACKING_URI": f"sqlite:///{self.scratch}/mlflow.db",
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONUNBUFFERED": "1",
        }

    def _wait(self, supervisor: subprocess.Popen[bytes], timeout: float) -> str:
        """What went wrong, or "" if nothing did."""
        start, next_look = time.monotonic(), _LOOK_SECONDS
        while True:
            status = self.notes.read("status") or supervisor.poll()
            if "done" in self.notes:
                return ""
            if reason := self.notes.read("stopped"):
                return f"was stopped. {reason}"
            if status == "0":
                return "" if self._request.runs_to_end else f"ended too early: {self._progress()}"
            if status:
                return f"failed with exit status {status}. {self.notes.read('exception')}".strip()
            if (elapsed := time.monotonic() - start) > timeout:
                return (
                    f"timed out after {timeout:g} s: {self._progress()} If it needs longer, raise "
                    "the time-out, or shorten any evaluation before training."
                )
            if elapsed > next_look:
                next_look = elapsed + max(_LOOK_SECONDS, elapsed / 100)
                self._collect()
                if self._request.attach and self._has_unreached_process(supervisor.pid):
                    return _UNREACHED
            time.sleep(min(max(_POLL_SECONDS, elapsed / 1000), _LOOK_SECONDS))

    def _collect(self) -> None:
        if self._collector:
            self._collector.update(self.notes.read("view"))

    def _progress(self) -> str:
        if self._request.runs_to_end:
            return "it was still running."
        if stages := self.notes.names("stage-"):
            return self.notes.read(f"stage-{max(stages, key=int)}")
        if self.notes.names("process-"):
            return "it never imported torch."
        return (
            "it started no Python that mupcheck could enter. That needs PYTHONPATH to be kept "
            f"and, on another node, the folder {self.folder.parent} to be shared."
        )

    def _has_unreached_process(self, supervisor: int) -> bool:
        """Such a process would train, and save, until the time-out. Forks are their parents'."""
        reached = set(self.notes.names("process-"))
        for process in psutil.Process(supervisor).children(recursive=True):
            with suppress(psutil.Error, AttributeError):  # macOS has no memory_maps.
                line = {str(member.pid) for member in (process, *process.parents())}
                mapped = process.memory_maps() if line.isdisjoint(reached) else ()
                if any("libtorch_python" in part.path for part in mapped):
                    return True
        return False
