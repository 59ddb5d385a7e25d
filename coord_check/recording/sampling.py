"""Fixed samples of large tensors, so that a check costs little at a real batch and vocabulary.

A row is a vector along the last axis, which in a sequence model is one token. The sample depends
only on the number of rows, so it is the same at every step, and a wide model's rows are among a
narrow one's.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ..._base.sharding import is_plain, local, unwrapped_tensor

_WHOLE_ROWS, _WHOLE_ENTRIES = 256, 2**16
"""A tensor within either limit is measured whole."""
_WHOLE_IMAGES = 2**18
_LEAST_ROWS, _LEAST_ENTRIES = 64, 2**14
_WHOLE_LOGITS, _LEAST_QUERIES = 2**18, 16
_WEIGHT_ENTRIES = 2**16


def values_of(tensor: Tensor) -> Tensor:
    """This rank's values as a plain tensor, on which nothing builds a graph."""
    if not is_plain(tensor):
        return local(unwrapped_tensor(tensor, batch_first=True))
    return tensor.detach() if tensor.requires_grad and torch.is_grad_enabled() else tensor


def weight_rows(weight: Tensor) -> Tensor:
    """Evenly spaced rows: enough for an entry's typical size, without reading a large matrix."""
    values = values_of(weight)
    stride = min(values.numel() // _WEIGHT_ENTRIES, len(values) // 16) if values.ndim else 1
    return values[:: stride | 1] if stride > 1 else values


class Sampler:
    """Picks the rows. With ``enabled=False`` every tensor is taken whole."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._indices: dict[tuple[object, ...], tuple[Tensor, ...]] = {}

    def count(self, tensor: Tensor) -> int | None:
        """How many of the tensor's rows are measured; None for all."""
        entries = tensor.numel()
        if not self._enabled or entries <= _WHOLE_ENTRIES or not is_plain(tensor):
            return None
        length = tensor.shape[-1]
        # An image has rows for each channel, so there many rows do not mean a large batch.
        if entries // length <= _WHOLE_ROWS or (tensor.ndim > 3 and entries <= _WHOLE_IMAGES):
            return None
        return max(_LEAST_ROWS, _LEAST_ENTRIES // length)

    def rows(self, tensor: Tensor, count: int | None) -> Tensor:
        """A copy of so many rows, as a matrix; for None, the tensor itself."""
        return tensor if count is None else tensor[self.index(tensor, tensor.shape[:-1], count)]

    def sample(self, tensor: Tensor) -> Tensor:
        values = values_of(tensor)
        return self.rows(values, self.count(values))

    def queries(self, query: Tensor, keys: int) -> Tensor:
        """The positions, along the axis before the last, whose attention logits are measured."""
        if not self._enabled or query.ndim < 2 or not is_plain(query):
            return query
        positions = query.shape[-2]
        logits = math.prod(query.shape[:-1]) * keys
        count = max(_LEAST_QUERIES, _LEAST_ENTRIES * positions // max(logits, 1))
        if logits <= _WHOLE_LOGITS or count >= positions:
            return query
        return query.index_select(-2, *self.index(query, (positions,), count))

    def index(self, tensor: Tensor, shape: tuple[int, ...], count: int) -> tuple[Tensor, ...]:
        key = (shape, count, tensor.device)
        if key not in self._indices:
            # NumPy's generator leaves torch's, and with it the model's dropout, undisturbed.
            chosen = np.sort(np.random.default_rng(0).permutation(math.prod(shape))[:count])
            places = np.stack(np.unravel_index(chosen, shape))
            self._indices[key] = torch.from_numpy(places).to(tensor.device).unbind()
        return self._indices[key]
