"""From rows of data to the lines that are drawn."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..coord_check.fitting.fit import Array, fit_many
from ..coord_check.tolerances import GROWTH, VANISHING

Mask = NDArray[np.bool_]


@dataclass(frozen=True, kw_only=True)
class Lines:
    """Lines along one scaled axis. Every array but ``sizes`` has a row for each line.

    Attributes:
        mean, low, high: Over the seeds that stayed finite, at each size; NaN where none did.
        diverged: Where some seed was NaN or infinite.
        two_sided: Whether shrinking is a fault too, as it is for an effective update.
        culprits: The number of the first finding that names a line, in the findings' order.
        exempt: The names that were not judged.
    """

    sizes: Array
    names: NDArray[Any]
    steps: NDArray[Any]
    exponents: Array
    mean: Array
    low: Array
    high: Array
    diverged: Mask
    two_sided: bool = False
    culprits: Mapping[str, int] = field(default_factory=dict)
    exempt: frozenset[str] = frozenset()

    def at(self, step: float) -> Lines:
        return self._select(self.steps == step)

    def first_moves(self) -> Lines:
        """Each name at the first step at which it is not zero, or at its last if there is none."""
        moved = ((self.mean > 0) | self.diverged).any(axis=1)
        steps = pd.Series(np.where(moved, self.steps, self.steps.max()))
        return self._select(self.steps == steps.groupby(self.names).transform("min").to_numpy())

    def _select(self, keep: Mask) -> Lines:
        rows = ("names", "steps", "exponents", "mean", "low", "high", "diverged")
        return replace(self, **{name: getattr(self, name)[keep] for name in rows})

    def relative(self) -> Lines:
        """Each line over its first positive value, without bands, which would pile up."""
        first = self.mean[np.arange(len(self.mean)), np.argmax(self.mean > 0, axis=1)]
        mean = self.mean / np.where(first > 0, first, 1.0)[:, None]
        return replace(self, mean=mean, low=mean, high=mean)

    @property
    def judged(self) -> Mask:
        return np.array([name not in self.exempt for name in self.names], dtype=bool)

    @property
    def excess(self) -> Array:
        """How far each exponent lies beyond its tolerance, in tolerances; -inf without a fit."""
        excess = self.exponents / GROWTH - 1
        if self.two_sided:
            excess = np.maximum(excess, self.exponents / VANISHING - 1)
        return np.where(np.isnan(excess) | ~self.judged, -np.inf, excess)


def gather(frame: pd.DataFrame, x: str, y: str, by: str = "module") -> Lines:
    """One line for each value of ``by``, call and step. Rows that share a point are its seeds."""
    keys = [frame[by], frame["t"]]
    if by == "module" and "call" in frame:
        keys.append(frame["call"])
    line = frame.groupby(keys, sort=False, dropna=False, observed=True).ngroup().to_numpy()
    first = np.unique(line, return_index=True)[1]
    sizes, size = np.unique(frame[x].to_numpy(dtype=float), return_inverse=True)
    seed = _seeds(frame, line * len(sizes) + size)

    recorded = frame[y].to_numpy(dtype=float)
    values = np.full((len(first), seed.max() + 1, len(sizes)), np.nan)
    values[line, seed, size] = np.where(np.isfinite(recorded), recorded, np.inf)
    finite = np.isfinite(values)
    kept = np.where(finite, values, np.nan)
    shares = kept / finite.sum(axis=1, keepdims=True)
    mean = np.where(finite.any(axis=1), np.nansum(shares, axis=1), np.nan)
    return Lines(
        sizes=sizes,
        names=frame[by].to_numpy(dtype=object)[first],
        steps=frame["t"].to_numpy()[first],
        exponents=fit_many(sizes, np.abs(values))[0],
        mean=mean,
        low=np.fmin.reduce(kept, axis=1),
        high=np.fmax.reduce(kept, axis=1),
        diverged=np.isinf(values).sum(axis=1) > 0,
    )


def _seeds(frame: pd.DataFrame, point: NDArray[np.int64]) -> NDArray[np.int64]:
    """Number the rows of each point: by seed where that tells them apart, else as they come."""
    if "seed" in frame:
        seed = pd.factorize(frame["seed"], use_na_sentinel=False)[0]
        if not pd.Series(point * (seed.max() + 1) + seed).duplicated().any():
            return seed
    return pd.Series(point).groupby(point).cumcount().to_numpy()
