"""The user's data: drawn once, so that every width sees the same batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from ..._base.random_state import seeded
from ..._base.tensors import map_batch
from .base import Engine

_DATA_SEED = 2**30


class Batches:
    """Batch number ``i`` of an iterable, which starts over when it runs out."""

    def __init__(self, data: Iterable[Any], engine: Engine) -> None:
        require_batches(data)
        self._source = _cycle(data)
        self._draw, self._device = engine.draw, engine.device
        self._drawn: list[Any] = []

    def __getitem__(self, index: int) -> Any:
        while len(self._drawn) <= index:
            # A loader may draw on the global generator, and must not repeat an init's numbers.
            with seeded(_DATA_SEED + len(self._drawn), self._device):
                self._drawn.append(self._draw(self._source))
        return self._drawn[index]


def require_batches(data: Any) -> None:
    is_pair = isinstance(data, tuple) and len(data) == 2 and isinstance(data[0], Tensor)
    if is_pair or isinstance(data, Tensor | Mapping | str) or not _is_iterable(data):
        raise TypeError(
            f"`data` must be an iterable of batches, not a {type(data).__name__}. "
            "For a single batch, pass [batch]."
        )
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise TypeError("A Dataset gives single examples. Pass DataLoader(data, batch_size=32).")


def _is_iterable(data: Any) -> bool:
    return hasattr(data, "__iter__") or hasattr(data, "__getitem__")


def _cycle(data: Iterable[Any]) -> Iterator[Any]:
    seen = []
    for batch in data:
        seen.append(kept(batch))
        if any(tensor.isnan().any() for tensor in tensors_in(seen[-1])):
            raise ValueError(f"Batch {len(seen)} of the data holds NaN. Mask or replace it.")
        yield seen[-1]
    if not seen:
        raise ValueError("The data has no batches. If it is a generator, it may have been used up.")
    while True:
        yield from seen


def kept(batch: Any) -> Any:
    """A copy of the batch, since some loaders refill the same tensors."""
    parts = batch.values() if isinstance(batch, Mapping) else batch
    if isinstance(batch, Mapping | tuple | list) and all(isinstance(p, np.ndarray) for p in parts):
        raise TypeError("The batches hold NumPy arrays. Convert them with torch.from_numpy.")
    return map_batch(lambda tensor: tensor.detach().clone(), batch)


def tensors_in(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_batch(lambda tensor: found.append(tensor) or tensor, batch)  # type: ignore[func-returns-value]
    return found


def split_batch(batch: Any, parts: int) -> list[Any]:
    """Cut a batch into equal parts along its first axis. Tensors without that axis go to each."""
    if parts == 1:
        return [batch]
    lengths = [len(tensor) for tensor in tensors_in(batch) if tensor.ndim]
    if not lengths or lengths[0] % parts:
        raise ValueError(
            f"A batch of {lengths[0] if lengths else 0} examples cannot be split into {parts} "
            f"equal parts (ranks x accumulation). Use a batch size that is a multiple of {parts}."
        )

    def part(index: int) -> Any:
        return map_batch(
            lambda x: x.chunk(parts)[index] if x.shape[:1] == (lengths[0],) else x, batch
        )

    return [part(index) for index in range(parts)]
