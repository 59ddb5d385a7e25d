"""The sizes of an optimizer's gradients, the small ones among them in one launch."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._base.sharding import is_plain
from ..engines.base import PendingUpdate
from .reductions import SMALL, Pending
from .rows import Collector, Piece


class GradientSizes:
    """Gradients are shown one by one, and the optimizer may change them straight afterwards. So
    the first that is shown brings all the others that are ready with it.
    """

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._ready: dict[int, tuple[Tensor, int, Pending]] = {}

    def clear(self) -> None:
        self._ready = {}

    def of(self, update: PendingUpdate, gradient: Tensor) -> Piece:
        if gradient is update.parameter.grad and _is_small(gradient):
            if id(gradient) not in self._ready:
                self._measure_all(update)
            _, version, size = self._ready.pop(id(gradient), (None, None, None))
            if version == gradient._version:
                return Piece(gradient.numel(), {"l1": [size]})
        return self._collector.measure("gradient", gradient)

    def _measure_all(self, update: PendingUpdate) -> None:
        groups = getattr(update.optimizer, "param_groups", [update.group])
        gradients = [p.grad for group in groups for p in group["params"] if p.grad is not None]
        reducer = self._collector.reducer
        with torch.no_grad():
            self._ready = {
                id(g): (g, g._version, reducer.later(g)) for g in gradients if _is_small(g)
            }
            reducer.flush()


def _is_small(gradient: Tensor) -> bool:
    return is_plain(gradient) and 0 < gradient.numel() <= SMALL
