"""Inside a script's Python: an audit hook that sees a write coming, and names the file.

Under the kernel's protections it says what will be refused, which the script may keep to itself.
Without them, it is the protection.
"""

from __future__ import annotations

import errno
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

from .notes import Notes
from .overlay import is_foreign
from .programs import unseen_program
from .protection import REMEDY

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each path that an event changes: its place among the arguments, and that of its dir_fd.
_CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.chflags": [(0, None)],
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.link": [(0, 2), (1, 3)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.removexattr": [(0, None)],
    "os.rename": [(0, 2), (1, 3)],
    "os.rmdir": [(0, 1)],
    "os.setxattr": [(0, None)],
    "os.symlink": [(1, 2)],
    "os.truncate": [(0, None)],
    "os.utime": [(0, 3)],
    "sqlite3.connect": [(0, None)],
}
_OF_THE_LINK = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink"}
_CREATING = {"open", "os.link", "os.mkdir", "os.rename", "os.symlink", "sqlite3.connect"}
# The places of the command's arguments, and of its environment.
_STARTING = {"subprocess.Popen": (1, 3), "os.exec": (1, 2), "os.posix_spawn": (1, 2)}
_WATCHED = frozenset([*_CHANGES, *_STARTING, "os.system"])
_MOST_NAMED = 100


class Guard:
    """The hook, under one of the protections."""

    def __init__(self, notes: Notes, kind: str, plan: dict[str, Any]) -> None:
        self._notes, self._kind = notes, kind
        self._writable, self._staged = plan["writable"], plan["staged"]
        self._named: set[str] = set()

    def hook(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _WATCHED:  # Importing torch raises hundreds of thousands of others.
            return
        if event in _CHANGES:
            for path in self._changed(event, arguments):
                self._before_change(event, path)
        elif event == "os.system":
            self._before_start(["sh", "-c", arguments[0]], None)
        else:
            self._before_start(*(arguments[place] for place in _STARTING[event]))

    def _before_start(self, command: Sequence[Any], environment: Any) -> None:
        if self._kind != "audit":
            return
        path = (os.environ if environment is None else environment).get("PYTHONPATH", "")
        words = list(map(os.fsdecode, command))
        if program := unseen_program(words, self._writable, str(self._notes.folder) in path):
            self._name(f"running {program} (trust it with --allow {program})")
            raise PermissionError(errno.EACCES, "mupcheck cannot see its writes", program)

    def _changed(self, event: str, arguments: tuple[Any, ...]) -> Iterator[str]:
        if event == "open" and not arguments[2] & _WRITING:
            return
        if event == "sqlite3.connect":  # It may only read, which the kernel can tell.
            name = os.fsdecode(arguments[0])
            if self._kind != "audit" or re.search(r"^$|:memory:|mode=(ro|memory)", name):
                return
            arguments = (re.sub(r"^file:|\?.*", "", name),)
        for place, folder in _CHANGES[event]:
            if isinstance(arguments[place], int):  # It has been opened already.
                continue
            path = os.fsdecode(arguments[place])
            if folder is not None and arguments[folder] not in (None, -1):
                path = os.path.join(_path_of(arguments[folder]), path)
            if event in _OF_THE_LINK and os.path.islink(path):
                parent, name = os.path.split(path)
                yield os.path.join(os.path.realpath(parent), name)
            else:
                yield os.path.realpath(path)

    def _before_change(self, event: str, path: str) -> None:
        if _is_beneath(path, self._writable):
            return
        if _is_beneath(path, ["/dev", "/proc"]) and not _is_beneath(path, self._staged):
            return
        exists = os.path.lexists(path)
        if (exists and event == "os.mkdir") or (not exists and event not in _CREATING):
            return  # It fails anyway, with an error that the script may expect.
        if self._kind == "overlay":
            is_copied_up = exists and event not in ("os.remove", "os.rmdir")
            if _is_fixed(path if is_copied_up else os.path.dirname(path)):
                self._name(path)
            return
        if self._kind == "audit" and exists:
            self._notes.stop(f"It was about to change {path}. {REMEDY}")
        self._name(path)
        raise PermissionError(errno.EACCES, "mupcheck keeps the script from writing here", path)

    def _name(self, refusal: str) -> None:
        if len(self._named) < _MOST_NAMED:
            self._named.add(refusal)
            self._notes.leave(
                f"refusal-{hashlib.sha256(os.fsencode(refusal)).hexdigest()}", refusal
            )


def announcing(write: Callable[..., Any], position: int, keyword: str) -> Callable[..., Any]:
    """Have a function that writes from C++ or Rust raise the event that Python's `open` would."""

    @wraps(write)
    def announced(*args: Any, **kwargs: Any) -> Any:
        path = args[position] if len(args) > position else kwargs.get(keyword)
        if isinstance(path, (str, os.PathLike)):
            sys.audit("open", path, "w", os.O_WRONLY)
        return write(*args, **kwargs)

    return announced


def _is_beneath(path: str, folders: Sequence[str]) -> bool:
    return any(Path(path).is_relative_to(folder) for folder in folders)


def _is_fixed(path: str) -> bool:
    """Whether the overlay cannot take a change to it."""
    with suppress(OSError):
        return bool(os.statvfs(path).f_flag & os.ST_RDONLY) or is_foreign(path)
    return False


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")
