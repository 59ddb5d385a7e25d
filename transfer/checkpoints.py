"""A run's checkpoints. Each rank writes its own part, so no shared disk is needed."""

from __future__ import annotations

import pickle
import random
import time
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from .._base.storage.folders import staged
from ..coord_check.engines import Engine
from .grid import Cell
from .sweep_folder import CHECKPOINTS, SweepFolder

SECONDS_BETWEEN = 300


class Checkpoints:
    """The checkpoints of one cell.

    Args:
        store: The sweep's folder. With None, nothing is kept.
        every: Steps between checkpoints. With None, there is one every five minutes.
    """

    def __init__(
        self, store: SweepFolder | None, cell: Cell, engine: Engine, every: int | None
    ) -> None:
        self._store, self._engine, self._every = store, engine, every
        self.folder = store.path if store else None
        self._stem = f"{cell.name}.rank{engine.rank}of{engine.world_size}"
        self._last = time.monotonic()

    def is_due(self, step: int, is_logged: bool) -> bool:
        if self.folder is None:
            return False
        if self._every is not None:
            return step % self._every == 0
        # The ranks' clocks differ, and they only exchange values at logged steps.
        return is_logged and self._engine.gather(time.monotonic() - self._last)[0] > SECONDS_BETWEEN

    def save(self, step: int, state: dict[str, Any]) -> None:
        if self._store is None:
            return
        self._store.note_sources()
        with staged(self._store.path) as stage:
            (stage / CHECKPOINTS).mkdir()
            with (stage / CHECKPOINTS / f"{self._stem}.{step}.pt").open("wb") as file:
                _write(state, file)
        self._engine.gather(None)  # The earlier one stays until every rank has the new one.
        for earlier, path in self._paths().items():
            if earlier != step:
                path.unlink()
        self._last = time.monotonic()

    def load(self) -> dict[str, Any] | None:
        """The latest checkpoint that every rank has its part of."""
        paths = self._paths()
        complete = set.intersection(*self._engine.gather(set(paths)))
        if not complete:
            return None
        path = paths[max(complete)]
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
            raise ValueError(
                f"{path} is damaged, or holds more than tensors and plain values. Delete it, and "
                "that run starts over."
            ) from error

    def _paths(self) -> dict[int, Path]:
        found = self.folder.glob(f"{CHECKPOINTS}/{self._stem}.*.pt") if self.folder else ()
        return {int(path.suffixes[-2][1:]): path for path in found}


def _write(state: dict[str, Any], file: IO[bytes]) -> None:
    try:
        torch.save(state, file)
    except RuntimeError as error:  # On a full disk, torch fails again as it closes its archive.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def random_state(device: torch.device) -> dict[str, Any]:
    numpy: Any = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:]),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
