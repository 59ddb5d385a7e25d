"""Comparing one tensor's gradient and update with those of its narrow original.

Both have the narrow size by now, and lie on the host.
"""

from __future__ import annotations

import numpy as np
from numpy.linalg import norm
from torch import Tensor

from ..fitting.fit import Array
from ..tolerances import MOST, NORM_ROUNDING, SAME_DIRECTION, SIDEWAYS, SUMMED, Precision

_RUN = 8
"""A vector's entries are taken this many at a time."""


def as_real(tensor: Tensor) -> Array:
    values = tensor.numpy(force=True)
    parts = np.stack([values.real, values.imag], -1) if tensor.is_complex() else values
    return np.atleast_1d(parts).astype(np.float64)


def _rows_and_columns(values: Array) -> list[Array]:
    """The norms of a tensor's slices. A fault may touch only the queries of a fused layer."""
    squares = np.square(values).squeeze()
    if squares.ndim < 2:
        return [np.sqrt(np.add.reduceat(squares.ravel(), range(0, squares.size, _RUN)))]
    axes = set(range(squares.ndim))
    return [np.sqrt(squares.sum(tuple(axes - {at}))) for at in {0, 1, squares.ndim - 1}]


def _high(values: Array) -> float:
    return float(np.quantile(values, MOST, method="higher"))


def _rms(values: Array) -> float:
    return float(norm(values)) / values.size**0.5


def _is_near(wide: Array, narrow: Array, tolerance: float) -> bool:
    """So near as a whole that its rows need no look."""
    return bool(norm(wide - narrow) <= tolerance * norm(narrow))


def _projection(wide: Array, narrow: Array, onto: Array) -> float:
    return float(np.vdot(wide, onto)) / float(np.vdot(narrow, onto))


class GradientScale:
    """The size of a step's gradients, against which rounding is told from a real gradient."""

    def __init__(self, gradients: list[Array], precision: Precision) -> None:
        sums = [(float(abs(gradient).sum()), max(gradient.size, 1)) for gradient in gradients]
        self._entry = precision.noise * max((total / count for total, count in sums), default=0)
        self._sum = precision.noise * max((total for total, _ in sums), default=0) / SUMMED
        self._precision = precision

    def is_negligible(self, gradient: Array) -> bool:
        return float(abs(gradient).sum()) < max(self._entry * gradient.size, self._sum)

    def fit(self, wide: Array, narrow: Array) -> tuple[float, bool]:
        """The multiple of the narrow gradient that is nearest, and whether it fits row by row."""
        ratio = _projection(wide, narrow, narrow)
        misfit, floor = self._precision.misfit, self._precision.floor
        if not 0 < ratio < np.inf:
            return ratio, False
        if _is_near(wide / ratio, narrow, self._precision.whole_misfit):
            return ratio, True
        # Some entries of a real gradient may be pure rounding, as of channels that a norm reads.
        rounding = 0.0 if self.is_negligible(narrow) else self._entry / SUMMED
        errors, sizes = _rows_and_columns(wide / ratio - narrow), _rows_and_columns(narrow)
        for error, size in zip(errors, sizes, strict=True):
            allowed = misfit * (size + floor * _rms(size))
            if _high(error / (allowed + rounding * (narrow.size / len(size)) ** 0.5)) > 1:
                return ratio, False
        return ratio, True


def update_fit(
    wide: Array, narrow: Array, gradient: Array | None, precision: Precision
) -> tuple[float, float]:
    """How many times as far the wide update moves the loss, and by what factor rows depart from it.

    Going by the loss leaves out what an optimizer makes of directions with no gradient.
    """
    if _is_near(wide, narrow * (ratio := _projection(wide, narrow, narrow)), SAME_DIRECTION):
        return ratio, 1.0
    onto = narrow if gradient is None else gradient
    if abs(np.vdot(onto, narrow)) <= SIDEWAYS * norm(onto) * norm(narrow):
        onto = abs(onto) * narrow  # Momentum has turned the update sideways.
    ratio = _projection(wide, narrow, onto)
    if not ratio > 0:
        return ratio, 1.0
    spread = 1.0
    if gradient is not None:  # Adam makes a full step of a gradient that is only rounding.
        is_real = abs(gradient) > precision.floor * _rms(gradient)
        wide, narrow = np.where(is_real, wide, 0.0), np.where(is_real, narrow, 0.0)
    weights = _rows_and_columns(narrow if gradient is None else gradient)
    slices = zip(_rows_and_columns(wide), _rows_and_columns(narrow), weights, strict=True)
    for own, theirs, weight in slices:
        counts = (weight > precision.update_floor * _rms(weight)) & (theirs > 0)
        if counts.any():
            factors = (own[counts] / (ratio * theirs[counts])).clip(1e-9)
            spread = max(spread, _high(np.maximum(factors, 1 / factors)))
    return ratio, spread


def own_decay(wide: Array, narrow: Array, weight: Array) -> int:
    """1 or -1 if the wide update shrinks the weight by more or less, as decay in a loop may."""
    if abs(norm(weight + narrow) - norm(weight)) < NORM_ROUNDING * norm(weight):
        return 0  # It is put back on a sphere, which is no decay.
    rest, along = (x - narrow * _projection(x, narrow, narrow) for x in (wide, weight))
    overlap = float(np.vdot(rest, along))
    return -int(np.sign(overlap)) if abs(overlap) > MOST * norm(rest) * norm(along) else 0


def epsilon_factor(gradient: Array, eps: float) -> float:
    """The share of its first step that Adam's epsilon leaves, by the effect on the loss."""
    size = abs(gradient)
    return float((size * size / (size + eps)).sum() / size.sum()) if eps else 1.0
