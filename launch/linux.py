"""System calls that Python lacks, and a process's ancestry."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def call(function: str, *arguments: object) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    result = getattr(ctypes.CDLL(None, use_errno=True), function)(*map(_to_c, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def _to_c(argument: object) -> object:
    if isinstance(argument, (str, Path)):
        return os.fsencode(argument)
    return ctypes.c_long(argument) if isinstance(argument, int) else argument


def lineage() -> Iterator[str]:
    """Names for this process and its ancestors, unique among nodes. Without /proc, none."""
    pid = str(os.getpid())
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        while pid != "0":
            fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].decode().split()
            parent, start_time = fields[1], fields[19]
            yield f"{boot}-{pid}-{start_time}"
            pid = parent
