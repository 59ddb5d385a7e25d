"""The ranks of a sweep. They train each run together, or they share out the grid."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from functools import cache
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

from ..coord_check.engines import Engine
from ..coord_check.engines.ranks import RankedEngine, launched_ranks
from .grid import Cell

T = TypeVar("T")


class Sharing(RankedEngine):
    """Ranks that each train runs of their own, and only exchange the results."""

    def start(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("Each rank trains with its recipe's own engine.")

    def join(self) -> ExitStack:
        undo = super().join()
        _patient_group(dist.group.WORLD)  # Making it is a collective, so not once a rank lags.
        return undo

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=_patient_group(dist.group.WORLD))
        return values


@cache
def _patient_group(world: Any) -> Any:
    """A rank that is done waits for whole runs, far longer than the default group would."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=365))


def team_of(engine: Engine) -> Engine:
    """What the ranks talk through: an engine that spans them, or else a ``Sharing``."""
    ranks = dist.get_world_size() if dist.is_initialized() else launched_ranks()
    return Sharing(engine.device) if engine.world_size == 1 < ranks else engine


def share_out(cells: Sequence[Cell], begun: Sequence[set[str]], rank: int) -> list[Cell]:
    """One rank's cells. Every rank gets as many of each size, as far as that is possible.

    Args:
        begun: For each rank, the names of the cells whose checkpoints it can see.
    """
    loads, own = [0.0] * len(begun), set()
    for cell in sorted(cells, key=lambda cell: -cell.size):
        able = [other for other, names in enumerate(begun) if cell.name in names]
        chosen = min(able or range(len(begun)), key=loads.__getitem__)
        loads[chosen] += cell.size
        if chosen == rank:
            own.add(cell)
    return [cell for cell in cells if cell in own]
