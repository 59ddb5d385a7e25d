"""Sizes of tensors, with few kernel launches and no wait for the device.

A step measures thousands of small tensors. They are queued and reduced together, and all
arithmetic on the resulting numbers is done on the host, once they have been fetched.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._base.tensors import is_half
from . import host

SMALL = 2**18
"""Up to this many entries, launching a kernel costs more than running it."""
_AT_ONCE, _QUEUED, _SHORT_ROW = 2**16, 2**22, 16


@dataclass(eq=False)
class Slot:
    """One number: None while it is queued, then a tensor, and a float once it is fetched."""

    value: Any = None


@dataclass(frozen=True, eq=False)
class Pending:
    """``constant`` times the slots in ``above``, over those in ``below``.

    ``otherwise`` stands in for the result of a division by zero.
    """

    above: tuple[Slot, ...]
    below: tuple[Slot, ...] = ()
    constant: float = 1.0
    otherwise: float = math.inf

    def __mul__(self, other: Factor) -> Pending:
        if not isinstance(other, Pending):
            return Pending(self.above, self.below, self.constant * other)
        constant = self.constant * other.constant
        return Pending(self.above + other.above, self.below + other.below, constant)

    __rmul__ = __mul__

    def __rtruediv__(self, other: float) -> Pending:
        return Pending(self.below, self.above, other / self.constant)

    def over(self, other: Pending, otherwise: float) -> Pending:
        return replace(self * (1 / other), otherwise=otherwise)

    def evaluate(self) -> Any:
        """A float once the slots are fetched, and a tensor before."""
        above, below = (math.prod(slot.value for slot in part) for part in (self.above, self.below))
        if not isinstance(below, Tensor) and below == 0:
            return self.otherwise
        return self.constant * above / below


Factor = float | Pending


def constant_part(factor: Factor) -> float:
    """The product of the plain numbers in a factor, without what was read from a tensor."""
    return factor.constant if isinstance(factor, Pending) else factor


def norm(x: Tensor, order: float) -> Pending:
    """A vector norm in one launch, accumulated in at least fp32."""
    x = _inexact(x)
    return Pending((Slot(torch.linalg.vector_norm(x, order, dtype=_accumulator(x))),))


def _inexact(x: Tensor) -> Tensor:
    return x if x.element_size() > 1 and (x.is_floating_point() or x.is_complex()) else x.float()


def _accumulator(x: Tensor) -> torch.dtype | None:
    """A CPU adds a norm's terms one by one, and in fp32 would lose digits."""
    if x.is_cpu and x.is_floating_point():
        return torch.float64
    return torch.float32 if is_half(x) else None


def _can_be_fused(terms: tuple[Tensor, ...]) -> bool:
    """One tensor with gaps or another layout would make CUDA loop over the whole list."""
    first = terms[0]
    if not first.is_contiguous():
        axes = zip(first.shape, first.stride(), strict=True)
        if 1 + sum((size - 1) * step for size, step in axes) != first.numel():
            return False
    layout = (first.dtype, first.shape, first.stride())
    return all((term.dtype, term.shape, term.stride()) == layout for term in terms[1:])


def fetch(slots: Iterable[Slot]) -> None:
    """Bring the slots' numbers to the host, in one transfer for each device."""
    by_device: dict[torch.device, list[Slot]] = defaultdict(list)
    for slot in dict.fromkeys(slots):
        if isinstance(slot.value, Tensor):
            by_device[slot.value.device].append(slot)
    for group in by_device.values():
        numbers = torch.stack([slot.value for slot in group]).tolist()
        for slot, number in zip(group, numbers, strict=True):
            slot.value = number


class Reducer:
    """Mean absolute values of plain tensors that need no gradient."""

    def __init__(self) -> None:
        self._queue: dict[Any, list[tuple[Slot, tuple[Tensor, ...], float]]] = defaultdict(list)
        self._queued = 0

    def now(self, x: Tensor) -> Pending:
        """For a tensor that may be changed or freed afterwards. Nothing of its size is kept."""
        x, count = _inexact(x), x.numel()
        if host.is_on_host(x):
            return Pending((Slot(host.mean_abs_on_host(x)),))
        if count <= _AT_ONCE or count < 2 * x.shape[-1] or x.shape[-1] > SMALL:
            return norm(x, 1) * (1 / count)
        axes = [-1]
        while math.prod(x.shape[axes[-1] :]) < _SHORT_ROW:
            axes.append(axes[-1] - 1)
        sums = torch.linalg.vector_norm(x, 1, axes, dtype=torch.float32 if is_half(x) else None)
        return self.later(sums) * (sums.numel() / count)

    def later(self, x: Tensor, *less: Tensor, times: float = 1.0) -> Pending:
        """Of ``x - times * sum(less)``, for tensors that stay as they are until ``flush``."""
        terms, count = (x, *less), x.numel()
        if host.is_on_host(x) or count > SMALL or x.element_size() == 1 or not _can_be_fused(terms):
            for term in less:
                x = torch.sub(x, term, alpha=times)
            return self.now(x)
        slot, kind = Slot(), (x.device, x.dtype, times != 1, len(less))
        self._queue[kind].append((slot, terms, times))
        self._queued += count * len(terms)
        if self._queued > _QUEUED:
            self.flush()
        return Pending((slot,), constant=1 / count)

    def flush(self) -> None:
        queue, self._queue, self._queued = self._queue, defaultdict(list), 0
        for (_, _, is_scaled, _), entries in queue.items():
            slots, terms, times = zip(*entries, strict=True)
            values, *subtracted = zip(*terms, strict=True)
            for less in subtracted:
                scaled = torch._foreach_mul(less, times) if is_scaled else less
                values = torch._foreach_sub(values, scaled)
            totals = torch._foreach_norm(values, 1, _accumulator(values[0]))
            for slot, total in zip(slots, totals, strict=True):
                slot.value = total
