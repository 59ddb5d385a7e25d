"""Keeping each finished run, so that an interrupted job goes on where it stopped."""

from __future__ import annotations

import shutil
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from .fingerprints import fingerprint, imported_sources
from .folders import claim, locked, staged
from .json_files import read_document, to_json_value, write_document

T = TypeVar("T")

_SETTINGS, _SOURCES, _COMPLETE = "settings.json", "sources.json", "complete"


class FinishedRuns:
    """A file for each finished run, with the settings and the user's files that they all rest on.

    Make one only while the job holds the folder's lock. It refuses a folder whose runs were made
    with other settings, or with a module or one of ``files`` that has been edited since.

    Attributes:
        identity: Tells this job from all others, through any number of resumes.
    """

    def __init__(
        self,
        path: Path,
        kind: str,
        settings: Mapping[str, Any],
        identity: str | None = None,
        files: Iterable[Path] = (),
    ) -> None:
        self.path, self._sources = claim(path, kind), {}
        settings, self.identity = to_json_value(dict(settings)), identity or uuid.uuid4().hex[:12]
        # Until something is stored, a mistake in the settings can be put right in place.
        if (path / _SETTINGS).exists() and any([*path.glob("runs/*"), *path.glob("checkpoints/*")]):
            stored = read_document(path / _SETTINGS)
            require_same(stored.get("settings"), settings, path)
            self.identity = str(stored.get("identity"))
            if (path / _COMPLETE).exists():
                shutil.rmtree(path / "runs")
            else:
                self._sources = _unedited_sources(path)
        else:
            self._write(_SETTINGS, {"kind": kind, "identity": self.identity, "settings": settings})
        (path / _COMPLETE).unlink(missing_ok=True)
        self._modules = set(sys.modules)
        self._note({file.absolute(): Path.cwd() for file in files} | imported_sources(), True)

    def names(self) -> list[str]:
        return sorted(file.stem for file in self.path.glob("runs/*.json"))

    def get(self, name: str, parse: Callable[[dict[str, Any]], T]) -> T | None:
        if not (file := self.path / "runs" / f"{name}.json").exists():
            return None
        try:
            return parse(read_document(file))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{file} is damaged ({error}). Delete it, and that run is made again."
            ) from None

    def put(self, name: str, document: dict[str, Any]) -> None:
        if not (self.path / "runs" / f"{name}.json").exists():
            self.note_sources()
            self._write(f"runs/{name}.json", document)

    def note_sources(self) -> None:
        """Call it before anything is stored, since a run may import modules at any time."""
        new = sys.modules.keys() - self._modules
        self._modules |= new
        self._note(imported_sources(new), False)

    def mark_complete(self) -> None:
        """The job has ended, so that the next call is a new one and trains afresh."""
        (self.path / _COMPLETE).touch()

    def _note(self, files: dict[Path, Path], always: bool) -> None:
        new = {
            str(file): [str(root), fingerprint(file)]
            for file, root in files.items()
            if str(file) not in self._sources
        }
        if new or always:
            self._sources |= new
            self._write(_SOURCES, {"files": self._sources})

    def _write(self, name: str, document: dict[str, Any]) -> None:
        with staged(self.path) as stage:
            (stage / name).parent.mkdir(exist_ok=True)
            write_document(document, stage / name)


def _unedited_sources(folder: Path) -> dict[str, list[str]]:
    """The files that the stored runs rest on, each where this process would find it."""
    listing, found = folder / _SOURCES, {}
    roots = [Path(entry).absolute() for entry in [*sys.path, ""]]
    in_reach = {*roots, *imported_sources().values()}
    if listing.exists():
        for name, (root, digest) in read_document(listing)["files"].items():
            file, home = Path(name), Path(root)
            if home not in in_reach and file.is_relative_to(
                home
            ):  # The project was moved or copied.
                relative = file.relative_to(home)
                home = next((other for other in roots if (other / relative).is_file()), home)
                file = home / relative
            if not file.is_file() or fingerprint(file) != digest:
                raise EditedError(
                    f"{file} has changed since the runs in {folder} were made. Restore it, or "
                    f"choose another folder. If the change affects no run, delete {listing} to "
                    "go on."
                )
            found[str(file)] = [str(home), digest]
    return found


class EditedError(ValueError):
    """A file that stored runs rest on is no longer as it was."""


@contextmanager
def unfinished_checks(
    out: Path, fingerprints: Sequence[str], note: Callable[[str], None]
) -> Iterator[list[Path]]:
    """Lock ``out``, and give each check a ``resume`` folder that lasts until the block ends well.

    Runs of other settings or of edited code are never mixed in, and stop nothing.
    """
    parent = out / "unfinished"
    folders = [parent / name for name in fingerprints]
    with locked(out, "check"):
        is_stale = any(run.parents[1] not in folders for run in parent.glob("*/runs/*"))
        for folder in folders:
            (folder / _COMPLETE).unlink(missing_ok=True)
            try:
                _unedited_sources(folder)
            except EditedError:
                is_stale = True
                shutil.rmtree(folder)
        if is_stale:
            note(f"{parent} holds runs with other settings, code or data. Those are not used.")
        try:
            yield folders
        except BaseException:
            if any(run.parents[1] in folders for run in parent.glob("*/runs/*")):
                note(f"The finished runs are kept in {parent}. The same command goes on from them.")
            raise
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            parent.rmdir()


def require_same(stored: Any, given: Any, path: Path | None) -> None:
    if changes := list(_differences(stored, given)):
        raise ValueError(
            f"{path} holds runs with other settings ({'; '.join(changes)}). "
            "Restore them to go on from those runs, or choose another folder."
        )


def _differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """Each setting that differs, as ``a.b: old -> new``. One that is absent equals an empty one."""
    old, new = (None if value in ({}, []) else value for value in (old, new))
    if isinstance(old, dict | None) and isinstance(new, dict | None):
        old, new = old or {}, new or {}
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}" if path else key)
    elif old != new:
        yield f"{path}: {old!r} -> {new!r}"
