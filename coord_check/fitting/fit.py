"""Power-law fits: the exponent of each curve along the scaled axis, with an interval."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from ..schema.frames import normalize

Array = NDArray[np.float64]

CONFIDENCE = 0.95
CURVE = ["quantity", "module", "call", "t"]


@dataclass(frozen=True)
class Fit:
    """An exponent and its interval. All three are NaN where no line could be fitted."""

    exponent: float
    low: float
    high: float


def fit_many(sizes: Array, values: Array) -> tuple[Array, Array]:
    """Fit ``value = c[seed] * size ** exponent`` to ``values[curve, seed, size]``.

    Returns each curve's exponent and the half-width of its interval. Cells that are missing, zero
    or not finite are left out. Each seed has its own constant, because it has its own batch.

    The standard error is the larger of two: that of the regression, which also works for one seed
    and widens when the points bend, and the scatter of the seeds' own slopes.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        y = np.log(values)
        seen = np.isfinite(y)
        counts = seen.sum(-1, keepdims=True)

        def centred(array: Array) -> Array:
            array = np.where(seen, array, 0.0)
            return np.where(seen, array - array.sum(-1, keepdims=True) / counts, 0.0)

        x, y = centred(np.log(sizes)), centred(y)
        sxx, sxy = (x * x).sum(-1), (x * y).sum(-1)
        spread = sxx.sum(-1)
        slope = sxy.sum(-1) / spread
        freedom = np.maximum(counts - 1, 0).sum((-1, -2)) - 1
        residual = ((y - slope[:, None, None] * x) ** 2).sum((-1, -2))
        seeds = (sxx > 0).sum(-1)
        between = np.nansum((sxy - slope[:, None] * sxx) ** 2 / sxx, -1) / np.maximum(seeds - 1, 1)
        error = np.sqrt(np.maximum(residual / freedom, between) / spread)
        margin = stdtrit(np.maximum(freedom, 1), (1 + CONFIDENCE) / 2) * error
    return slope, np.where(freedom > 0, margin, np.where(np.isnan(slope), np.nan, np.inf))


def fit(sizes: Array, values: Array) -> Fit:
    """Fit one curve, given as ``values[seed, size]``."""
    (slope,), (margin,) = fit_many(sizes, values[None])
    return Fit(float(slope), float(slope - margin), float(slope + margin))


def to_grid(
    frame: pd.DataFrame, axis: str = "width", statistic: str = "l1"
) -> tuple[pd.DataFrame, Array, Array]:
    """A frame as its curves (in order of appearance), sizes and ``values[curve, seed, size]``.

    A cell with no row is NaN; a recorded NaN becomes infinity, so that the two stay apart.
    """
    curve = frame.groupby(CURVE, sort=False).ngroup().to_numpy()
    curves = frame[CURVE].drop_duplicates().reset_index(drop=True)
    seeds, seed = np.unique(frame["seed"].to_numpy(), return_inverse=True)
    sizes, size = np.unique(frame[axis].to_numpy(dtype=float), return_inverse=True)
    values = np.full((len(curves), len(seeds), len(sizes)), np.nan)
    recorded = np.abs(frame[statistic].to_numpy(dtype=float))
    values[curve, seed, size] = np.where(np.isnan(recorded), np.inf, recorded)
    return curves, sizes, values


def exponents(frame: pd.DataFrame, axis: str = "width", statistic: str = "l1") -> pd.DataFrame:
    """One row for each curve of recorded data, with its ``exponent``, ``low`` and ``high``."""
    frame, axis = normalize(frame, axis if axis in frame else None)
    curves, sizes, values = to_grid(frame, axis, statistic)
    slope, margin = fit_many(sizes, values)
    return curves.assign(exponent=slope, low=slope - margin, high=slope + margin)
