"""Keeping memory management from taking a third of a check's time."""

from __future__ import annotations

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc cannot be asked for its settings. These are the ones that it drifts to under large tensors.
_USUAL = {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20}


@contextmanager
def reused_memory() -> Iterator[None]:
    """Encloses many runs. Whatever the user has tuned is left alone."""
    with _kept_by_malloc(), _frozen_collector():
        yield


@contextmanager
def _frozen_collector() -> Iterator[None]:
    """A full collection then walks our own objects, and not the million that imports made."""
    with ExitStack() as stack:
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield


@contextmanager
def _kept_by_malloc() -> Iterator[None]:
    """glibc returns large blocks to the kernel at once, so each gradient is paged in afresh."""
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
