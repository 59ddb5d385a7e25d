"""One step's measurements: kept on the device, fetched once, pooled over pieces and ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.tensors import widened
from ..schema.quantities import MEASURED
from .reductions import Factor, Pending, Reducer, Slot, fetch
from .sampling import values_of
from .statistics import L1, Statistic

Rows = list[dict[str, Any]]


class Key(NamedTuple):
    quantity: str
    module: str
    call: int = 0


@dataclass
class Piece:
    """Part of one row: a micro-batch, a rank's shard, or the whole tensor."""

    count: int
    moments: dict[str, list[Any]]
    tensor: Tensor | None = None


class Difference(NamedTuple):
    """The first of some private tensors less the others, computed only when it is reduced.

    It broadcasts to ``shape``, and is a sample that stands for ``count`` entries.
    """

    terms: tuple[Tensor, ...]
    shape: tuple[int, ...]
    count: int  # type: ignore[assignment]

    def evaluate(self) -> Tensor:
        return reduce(torch.sub, self.terms[1:], widened(self.terms[0]))


class Collector:
    """Collects the rows of a step.

    Args:
        statistics: The columns of each quantity. Other quantities have ``l1`` alone.
        in_pieces: Whether a row's tensor may arrive in several pieces.
    """

    def __init__(self, statistics: Mapping[str, Mapping[str, Statistic]], in_pieces: bool) -> None:
        self.reducer = Reducer()
        self._statistics = statistics
        self._in_pieces = in_pieces
        self._pieces: dict[Key, list[Piece]] = defaultdict(list)

    @property
    def may_sample(self) -> bool:
        """Whether a sample of tokens can estimate every statistic of the forward pass."""
        chosen = (s for quantity in MEASURED for s in self._statistics.get(quantity, L1).values())
        return all(statistic.pool and not statistic.needs_all for statistic in chosen)

    def is_l1(self, quantity: str) -> bool:
        return self._statistics.get(quantity, L1) == L1

    def measure(self, quantity: str, tensor: Tensor) -> Piece:
        """Measure now, before anything can change the tensor in place."""
        values = values_of(tensor)
        piece = Piece(values.numel(), {})
        if not piece.count:
            return piece
        if self.is_l1(quantity):
            return Piece(piece.count, {"l1": [self.reducer.now(values)]})
        values = widened(values)
        for column, statistic in self._statistics[quantity].items():
            if statistic.pool is None and self._in_pieces:
                piece.tensor = values.clone()
            else:
                piece.moments[column] = [_pending(column, m) for m in statistic.measure(values)]
        return piece

    def add_difference(self, key: Key, difference: Difference, factor: Factor = 1.0) -> None:
        """Add the row of a difference times a positive factor."""
        if not difference.count:
            return
        if self.is_l1(key.quantity):
            moments = {"l1": [self.reducer.later(*difference.terms) * factor]}
            piece = Piece(difference.count, moments)
        else:
            scalar = factor.evaluate() if isinstance(factor, Pending) else factor
            with torch.autocast(difference.terms[0].device.type, enabled=False):
                values = (difference.evaluate() * scalar).expand(difference.shape)
                piece = self.measure(key.quantity, values)
            piece.count = difference.count
        self.add(key, piece)

    def add(self, key: Key, value: Tensor | Piece | Factor) -> None:
        if isinstance(value, Tensor):
            value = self.measure(key.quantity, value)
        elif not isinstance(value, Piece):
            value = Piece(1, {"l1": [value]})
        if value.count:
            self._pieces[key].append(value)

    def drop(self, quantity: str) -> None:
        for key in [key for key in self._pieces if key.quantity == quantity]:
            del self._pieces[key]

    def clear(self) -> None:
        self._pieces = defaultdict(list)

    def rows(self, gather: Callable[[Any], list[Any]]) -> Iterator[dict[str, Any]]:
        """Fetch, pool across ranks and empty the collector. Every rank must call this."""
        self.fetch()
        pooled: dict[Key, list[Piece]] = defaultdict(list)
        for pieces_of_rank in gather(self._pieces):
            for key, pieces in pieces_of_rank.items():
                pooled[key] += pieces
        self.clear()
        for key, pieces in pooled.items():
            statistics = self._statistics.get(key.quantity, L1)
            yield key._asdict() | {name: _pool(name, s, pieces) for name, s in statistics.items()}

    def fetch(self) -> None:
        """Bring all numbers to the host."""
        self.reducer.flush()
        pieces = [piece for of_key in self._pieces.values() for piece in of_key]
        lists = [moments for piece in pieces for moments in piece.moments.values()]
        pending = [moment for moments in lists for moment in moments if isinstance(moment, Pending)]
        fetch(slot for moment in pending for slot in moment.above + moment.below)
        for moments in lists:
            moments[:] = [m.evaluate() if isinstance(m, Pending) else m for m in moments]
        for piece in pieces:
            if piece.tensor is not None:
                piece.tensor = piece.tensor.cpu()


def _pending(column: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.numel() != 1:
        raise ValueError(
            f"The statistic {column!r} returned shape {tuple(value.shape)}, not one number."
        )
    return Pending((Slot(value.reshape(()) if value.ndim else value),))


def _pool(column: str, statistic: Statistic, pieces: list[Piece]) -> float:
    if statistic.pool is not None:
        return statistic.pool([(piece.count, piece.moments[column]) for piece in pieces])
    tensors = [torch.atleast_1d(piece.tensor) for piece in pieces if piece.tensor is not None]
    if not tensors:
        return sum(float(piece.moments[column][0]) for piece in pieces) / len(pieces)
    if len({tensor.shape[1:] for tensor in tensors}) > 1:
        tensors = [tensor.flatten(end_dim=-2) for tensor in tensors]
    return float(statistic.measure(torch.cat(tensors))[0])
