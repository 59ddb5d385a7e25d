"""A sweep's finished runs, by cell, and the checkpoints that they make needless."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._base.storage.fingerprints import fingerprint
from .._base.storage.finished_runs import FinishedRuns
from .._base.storage.json_files import to_float
from .grid import Cell, Outcome

if TYPE_CHECKING:
    from ..coord_check.engines import Engine

CHECKPOINTS = "checkpoints"


class SweepFolder(FinishedRuns):
    """The finished runs that this machine has."""

    _verified: frozenset[tuple[Path, int]] = frozenset()

    @classmethod
    def open(
        cls, path: Path, kind: str, settings: Mapping[str, Any], files: Iterable[Path], team: Engine
    ) -> SweepFolder:
        """Rank 0 goes first, so that nothing is written unless it has the lock and agrees."""
        folder = cls(path, kind, settings, None, files) if team.rank == 0 else None
        identity = team.gather(folder.identity if folder else None)[0]
        return folder or cls(path, kind, settings, identity, files)

    def outcomes(self) -> dict[Cell, Outcome]:
        return dict(filter(None, (self.get(name, _parse) for name in self.names())))

    def add(self, cell: Cell, outcome: Outcome) -> None:
        self.put(cell.name, {"cell": cell, "outcome": outcome})
        for checkpoint in self.path.glob(f"{CHECKPOINTS}/{cell.name}.*"):
            checkpoint.unlink(missing_ok=True)

    def add_sources(self, files: Iterable[Path]) -> Path | None:
        """Note what a run in another process rests on. Returns a file that has changed, if any."""
        for name, (_, digest) in self._sources.items():
            file = Path(name)
            version = (file, file.stat().st_ctime_ns) if file.is_file() else None
            if version not in self._verified:
                if version is None or fingerprint(file) != digest:
                    return file
                self._verified |= {version}
        self._note(dict.fromkeys(files, Path.cwd()), False)
        return None

    def checkpointed(self) -> set[str]:
        """The names of the cells that have been begun."""
        return {path.name.partition(".")[0] for path in self.path.glob(f"{CHECKPOINTS}/*.pt")}

    def tidy(self) -> None:
        with suppress(OSError):
            (self.path / CHECKPOINTS).rmdir()


def _parse(document: dict[str, Any]) -> tuple[Cell, Outcome]:
    outcome = document["outcome"]
    log = [
        {key: v if key in ("step", "split") else to_float(v) for key, v in row.items()}
        for row in outcome["log"]
    ]
    return Cell(**document["cell"]), Outcome(
        **outcome | {"loss": float(outcome["loss"]), "log": log}
    )
