"""Optional logging to Weights & Biases: a group for the sweep, and a run for each cell."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .._base.storage.fingerprints import fingerprint
from .grid import Cell

Log = Callable[[dict[str, Any]], None]


def require_wandb() -> None:
    if find_spec("wandb") is None:
        raise ValueError("Logging to Weights & Biases needs its client: pip install wandb")


@dataclass(frozen=True)
class Tracker:
    """Where a sweep logs to. ``identity`` is stored with it, so a resumed cell finds its run."""

    project: str
    identity: str
    folder: Path | None

    @contextmanager
    def run(self, cell: Cell, config: Mapping[str, Any]) -> Iterator[tuple[Log, Any]]:
        """A function that logs a row, and the run's summary."""
        import wandb

        entity, _, project = self.project.rpartition("/")
        with wandb.init(
            entity=entity or None,
            project=project,
            group=f"sweep-{self.identity}",
            name=cell.name.rpartition("-")[0],
            id=fingerprint(self.identity, cell.name),
            resume="allow",
            reinit="create_new",
            config=dict(config),
            dir=self.folder,
            settings=wandb.Settings(console="off", silent=True),
        ) as run:

            def log(row: dict[str, Any]) -> None:
                numbers = {key: v for key, v in row.items() if key not in ("step", "split")}
                run.log({f"{row['split']}/{key}": v for key, v in numbers.items()}, row["step"])

            yield log, run.summary
