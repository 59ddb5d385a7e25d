"""An output folder: never a stranger's, one writer at a time, and no file half written."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from filelock import FileLock, Timeout

from .json_files import read_document

_MARKER = ".mupcheck"
_writers: dict[Path, int] = {}


def kind_of(folder: Path) -> str | None:
    """What a folder holds, finished or begun: a "check", a "sweep", a "search", or None."""
    # Format 1 began with a check's report and a sweep's settings, neither of which names its kind.
    unnamed = {"report.json": "check", "comparison.json": "check", "settings.json": "sweep"}
    for name, kind in unnamed.items():
        with suppress(OSError, ValueError):
            return str(read_document(folder / name).get("kind", kind))
    return "sweep" if (folder / "sweep.csv").is_file() else None


def claim(folder: str | PathLike[str], kind: str | None = None) -> Path:
    """Make the folder ours to write in, or refuse one that holds anything but this ``kind``."""
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file. Choose a folder for the results.")
    if path.is_dir() and any(path.iterdir()) and not _is_ours(path):
        raise FileExistsError(
            f"{path} is not empty and holds no mupcheck results. Choose a new or empty folder."
        )
    if kind and (found := kind_of(path)) not in (None, kind):
        raise FileExistsError(f"{path} holds a {found}. Choose another folder for the {kind}.")
    path.mkdir(parents=True, exist_ok=True)
    (path / _MARKER).touch()
    return path


def _is_ours(folder: Path) -> bool:
    try:  # Copies and archives often lose hidden files.
        is_marked = (folder / _MARKER).exists()
        return is_marked or "mupcheck" in read_document(folder / "report.json")["versions"]
    except (OSError, ValueError, KeyError, TypeError):
        return False


@contextmanager
def locked(folder: str | PathLike[str], kind: str, *, reenter: bool = False) -> Iterator[Path]:
    """Be the folder's only writer. The system frees the lock of a process that is killed.

    Args:
        reenter: Go ahead if this thread is the writer already, as when a job saves its result.
    """
    path = claim(folder, kind)
    if reenter and _writers.get(path.resolve()) == threading.get_ident():
        yield path
        return
    try:
        lock = FileLock(path / ".lock").acquire(blocking=False)
    except Timeout:
        raise BlockingIOError(
            f"Another {kind} is writing to {path}. Wait for it to end, or choose another folder."
        ) from None
    with lock:
        _writers[place := path.resolve()] = threading.get_ident()
        try:
            for half_written in path.glob(".staging-*"):
                shutil.rmtree(half_written, ignore_errors=True)
            yield path
        finally:
            del _writers[place]


@contextmanager
def staged(folder: str | PathLike[str]) -> Iterator[Path]:
    """Give a scratch folder whose files move into ``folder`` once all of them are written.

    A full disk or an exception leaves the earlier files as they were.
    """
    target = claim(folder)
    stage = Path(tempfile.mkdtemp(prefix=".staging-", dir=target))
    try:
        yield stage
        files = [path for path in stage.rglob("*") if path.is_file()]
        for path in files:
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        # A document comes after the tables that it describes, and a page after both.
        for path in sorted(files, key=lambda path: (path.suffix == ".html", path.suffix != ".csv")):
            destination = target / path.relative_to(stage)
            destination.parent.mkdir(parents=True, exist_ok=True)
            path.replace(destination)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
