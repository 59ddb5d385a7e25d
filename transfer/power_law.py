"""The optimum as a power of the size: its exponent, and a test of it on a size held out."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from ..coord_check.fitting.fit import Array
from .loss_curves import Estimate, quantile

_MANY = 10**6


def exponent(optima: Mapping[float, Estimate]) -> tuple[float, float]:
    """The least-squares slope of the optima, in octaves for each doubling, and its 95% margin."""
    _, slope = _weights(optima, 1.0)
    return float(slope @ _positions(optima)), float(np.linalg.norm(slope * _margins(optima)))


def predict(optima: Mapping[float, Estimate], size: float) -> tuple[float, float]:
    """Where the line through the optima lies at another size, and the 95% margin of that."""
    height, _ = _weights(optima, size)
    return float(height @ _positions(optima)), float(np.linalg.norm(height * _margins(optima)))


def _weights(optima: Mapping[float, Estimate], size: float) -> Array:
    """Both the line's height at a size and its slope are weighted sums of the optima."""
    design = np.vander(np.log2(list(optima)) - math.log2(size), 2, increasing=True)
    return np.linalg.pinv(design).astype(float)


def _positions(optima: Mapping[float, Estimate]) -> Array:
    return np.array([optimum.position for optimum in optima.values()])


def _margins(optima: Mapping[float, Estimate]) -> Array:
    """Each optimum's own, or their scatter about the line where no power law fits them."""
    x, y = np.log2(list(optima)), _positions(optima)
    misfit = np.linalg.norm(y - np.polyval(np.polyfit(x, y, 1), x))
    scatter = quantile(_MANY) * misfit / math.sqrt(max(len(x) - 2, 1))
    return np.array([max(optimum.margin, scatter) for optimum in optima.values()])
