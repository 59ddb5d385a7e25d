"""Making one wide tensor from a narrow one, and reading a narrow one back from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import chdtri
from torch import Tensor

from ..schema.twin import exponent
from ..tolerances import CLEAR_MEAN, IDENTICAL, SAME_PART, TRACE, UNLUCKY_DRAW
from .layout import Integers, Layout
from .moments import moments, real, rounded

_POWER_ITERATIONS = 5
# Cut so finely, a matrix that fuses two, three or four layers has pieces of each alone.
_PARTS = 12


class InitScale(NamedTuple):
    """Powers of k.

    Attributes:
        power: By how much the wide init is larger. Of a fused matrix, its largest part is meant.
        sampling_error: How far the chance of the draw may have moved that.
        smaller_part: By how much the smallest part falls short of it.
    """

    power: float
    sampling_error: float
    smaller_part: float


class Copies:
    """How a tensor is widened, such that its layer gives copies of the narrow layer's output.

    Args:
        layouts: One for each axis.
        summed: The growing axis that the layer sums over, whose copies share an entry's value.
    """

    def __init__(self, layouts: Sequence[Layout], summed: int | None = None) -> None:
        self._rank = len(layouts)
        self.axes = {at: axis for at, axis in enumerate(layouts) if axis.copies.max(initial=1) > 1}
        self.summed = summed

    def _along(self, at: int, values: Integers, like: Tensor) -> Tensor:
        shape = [-1 if axis == at else 1 for axis in range(self._rank)]
        return torch.as_tensor(values, device=like.device).view(shape)

    def _select(self, tensor: Tensor, at: int, places: Integers) -> Tensor:
        return tensor.index_select(at, torch.as_tensor(places, device=tensor.device))

    @cached_property
    def _across(self) -> int | None:
        """The other growing axis of a hidden matrix."""
        others = [at for at in self.axes if at != self.summed]
        return None if self.summed is None or not others else others[0]

    def plain(self, narrow: Tensor) -> Tensor:
        """W ⊗ 11ᵀ / k: the form that a gradient, and so an update, takes in the wide model."""
        if self.summed is not None:
            narrow = narrow / self._along(self.summed, self.axes[self.summed].copies, narrow)
        for at, axis in self.axes.items():
            narrow = self._select(narrow, at, axis.source)
        return narrow

    def twin(self, narrow: Tensor) -> Tensor:
        """W ⊗ I: the same function as plain copies, with the norm of a real wide matrix."""
        wide = self.plain(narrow)
        if self.summed is None or self._across is None:
            return wide
        # Copies share out their unit like intervals of a line, and a row reads those it overlaps.
        (a, rows), (b, columns) = (self._intervals(at, wide) for at in (self._across, self.summed))
        if all(axis.is_even for axis in self.axes.values()) and rows.max() == columns.max():
            return wide.mul_(columns).mul_(a == b)
        overlap = torch.minimum((a + 1) * columns, (b + 1) * rows)
        return wide.mul_(overlap.sub_(torch.maximum(a * columns, b * rows)).clamp_(min=0))

    def _intervals(self, at: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """For each wide entry along an axis, which copy it is, and of how many."""
        axis = self.axes[at]
        copy, count = (self._along(at, own, like) for own in (axis.copy, axis.copies[axis.source]))
        return copy.int(), count.int()

    def norm_shortfall(self, k: float) -> float:
        """The power of k by which a twin's norm is below that of a real wide matrix."""
        if self.summed is None or self._across is None:
            return 0.0
        rows, columns = (max(round(self.growth(at)), 1) for at in (self._across, self.summed))
        ends = np.union1d(np.arange(rows + 1) * columns, np.arange(columns + 1) * rows)
        return exponent(rows, float(np.square(np.diff(ends) / columns).sum()), k) / 2

    def one_copy(self, wide: Tensor) -> Tensor:
        for at, axis in self.axes.items():
            wide = self._select(wide, at, axis.last)
        return wide

    def gradient(self, wide: Tensor) -> Tensor:
        """The narrow gradient that a twin's stands for. Each copy of a unit has a share of it."""
        narrow = self.one_copy(wide)
        for at in self.axes.keys() - {self.summed}:
            narrow = narrow * self._along(at, self.axes[at].copies, narrow)
        return narrow

    def effect(self, wide: Tensor) -> Tensor:
        """The narrow tensor that does to an input what this one does to its copies."""
        for at in self.axes.keys() - {self.summed}:
            wide = self._select(wide, at, self.axes[at].last)
        if self.summed is None:
            return wide
        axis, shape = self.axes[self.summed], list(wide.shape)
        shape[self.summed] = len(axis.copies)
        source = torch.as_tensor(axis.source, device=wide.device)
        return wide.new_zeros(shape).index_add_(self.summed, source, wide)

    def growth(self, at: int | None) -> float:
        return 1.0 if at is None else self.axes[at].ratio

    @property
    def sharers(self) -> float:
        """Among how many copies an entry's gradient is shared, on average."""
        return math.prod(axis.copies.mean() for at, axis in self.axes.items() if at != self.summed)

    @property
    def unevenness(self) -> float:
        """The factor by which a unit's number of copies may depart from the mean."""
        counts = [axis.copies[axis.grows] / axis.ratio for axis in self.axes.values()]
        return math.prod(max(own.max(initial=1), 1 / own.min(initial=1)) for own in counts)

    def scale(self, wide: Tensor, narrow: Tensor, k: float) -> InitScale:
        """How a real init compares with what muP makes of the narrow one."""
        wide, narrow = real(wide), real(narrow)
        for at, axis in self.axes.items():
            if not axis.grows.all():  # Of a fused layer, the part that grows is measured.
                narrow = self._select(narrow, at, np.flatnonzero(axis.grows))
                wide = self._select(wide, at, np.flatnonzero(axis.grows[axis.source]))
        # Independent entries add up in quadrature, and a readout's, which align, in full.
        offset = math.log(self.growth(self.summed), k) / (1 if self._across is None else 2)
        rows = [_row_moments(tensor, self._across) for tensor in (wide, narrow)]
        power, sampling_error = _rms_power(rows[0], rows[1], narrow.numel(), wide.numel(), k)
        if len(rows[1]) < _PARTS:
            return InitScale(power + offset, sampling_error, 0.0)
        counts = narrow.numel() // _PARTS, wide.numel() // _PARTS
        pieces = zip(*(np.array_split(own, _PARTS) for own in rows), strict=True)
        parts = [_rms_power(w, n, *counts, k) for w, n in pieces if n.any()]
        (smallest, _), (largest, allowed) = min(parts), max(parts)
        top = [part for part, _ in parts if part >= largest - SAME_PART * max(allowed, TRACE)]
        if len(top) == len(parts):
            return InitScale(power + offset, sampling_error, 0.0)
        return InitScale(fmean(top) + offset, sampling_error, smallest - fmean(top))

    def spectral_scale(self, wide: Tensor, narrow: Tensor, k: float) -> float | None:
        """The same by the largest singular value, which entries of one sign or a low rank raise."""
        if self.summed is None or self._across is None:
            return None
        if not all(axis.is_even for axis in self.axes.values()):
            return None
        real_norm, narrow_norm = (_spectral_norm(real(x), self.summed) for x in (wide, narrow))
        own, theirs, columns = moments(wide), moments(narrow), narrow.shape[self.summed]
        # A small matrix may fall well short of what independent entries give in the limit.
        usual = theirs.rms * (math.sqrt(columns) + math.sqrt(narrow.numel() / columns))
        shape = math.sqrt(self.growth(self._across) / self.growth(self.summed))
        power = exponent(real_norm, max(narrow_norm, usual) * shape, k)
        # A small mean adds a singular value of its own, which these widths may not yet show.
        if abs(own.mean) > CLEAR_MEAN * own.rms / math.sqrt(wide.numel()):
            mean = max(abs(theirs.mean), theirs.rms / math.sqrt(narrow.numel()))
            power = max(power, exponent(abs(own.mean) * self.growth(self.summed), mean, k))
        return power


def _spectral_norm(tensor: Tensor, summed: int) -> float:
    matrix = tensor.movedim(summed, -1).flatten(end_dim=-2)
    generator = torch.Generator().manual_seed(0)
    vector = torch.randn(matrix.shape[1], generator=generator, device="cpu").to(matrix)
    size = float(matrix.norm())
    matrix, vector = matrix / size, vector[:, None]
    transposed = matrix.T
    for _ in range(_POWER_ITERATIONS):  # Too few to underflow.
        vector = transposed.mm(matrix.mm(vector))
    return size * float(matrix.mm(vector).double().norm() / vector.double().norm())


def _row_moments(tensor: Tensor, axis: int | None) -> NDArray[np.float64]:
    """The mean square and the mean fourth power of each slice along an axis, or of the whole."""
    rows = tensor.reshape(1, -1) if axis is None else tensor.movedim(axis, 0).flatten(1)
    sums = [torch.linalg.vector_norm(rows, power, 1).cpu().double() ** power for power in (2, 4)]
    return torch.stack(sums, 1).numpy() / rows.shape[1]


def _rms_power(
    wide: NDArray[np.float64], narrow: NDArray[np.float64], few: int, many: int, k: float
) -> tuple[float, float]:
    """The power of k between two tensors' RMS, and how far chance may have moved it."""
    square, fourth = narrow.mean(0)
    power = exponent(wide[:, 0].mean(), square, k) / 2
    if abs(power - rounded(power, 0.25)) < IDENTICAL:  # They were not drawn at random.
        return power, 0.0
    of_normal = -math.log(chdtri(few, 1 - UNLUCKY_DRAW) / few) / 2 * math.sqrt(1 + few / many)
    return power, of_normal * math.sqrt(max((fourth / square**2 - 1) / 2, 1.0)) / math.log(k)
