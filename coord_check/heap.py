"""Reusing freed memory from one run to the next, where the C library is glibc.

glibc hands large blocks back to the kernel as soon as they are freed. Each step's gradients and
each run's weights are then paged in afresh, which takes a third of a check's time on a CPU.
"""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc cannot be asked for its settings. These are the ones that it drifts to under large tensors.
_USUAL = {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20}


@contextmanager
def reused_memory() -> Iterator[None]:
    """Keep freed memory until the block ends, unless the user has tuned the allocator."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    try:
        for option, value in _KEEPING.items():
            libc.mallopt(option, value)
        yield
    finally:
        for option, value in _USUAL.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
