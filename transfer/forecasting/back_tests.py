"""Intervals from back-tests: the same forecast, made within the runs that are known.

A bootstrap measures only how noise moves the fit. Most of a forecast's error comes from a law that
is slightly wrong, and that shows only on larger runs which the fit has not seen.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from ...coord_check.fitting.fit import Array
from ..loss_curves import quantile
from .laws import Fit, fit_loss, fit_setting

Mask: TypeAlias = NDArray[np.bool_]

_MOST_CUTS = 8
_LEAST_ERROR = 5e-5
"""Losses are seldom given to more digits."""
_WIDEST = 50.0


@dataclass(frozen=True)
class Method:
    """A way to fit, with the distinct values that it needs of each size."""

    fit: Callable[[Array, Array], Fit]
    levels: int

    def least_runs(self, axes: int) -> int:
        """As many as the law has numbers. Two terms of a loss also have a coupling."""
        return self.levels * axes if self.levels > 2 else axes + 1

    def can_fit(self, sizes: Array) -> bool:
        if len(sizes) < self.least_runs(sizes.shape[1]):
            return False
        logs = np.log(sizes)
        is_spread = np.linalg.matrix_rank(logs - logs.mean(0), tol=0.05) == sizes.shape[1]
        return is_spread and all(len(np.unique(own.round(2))) >= self.levels for own in logs.T)


LOSS, SETTING = Method(fit_loss, 3), Method(fit_setting, 2)


@dataclass(frozen=True, kw_only=True)
class BackTest:
    """The larger runs, as forecast from the smaller ones.

    Attributes:
        known: Which runs are the smaller ones.
        spreads: How large each error should be, beside the others.
    """

    known: Mask
    fit: Fit
    measured: Array
    predicted: Array
    spreads: Array

    @property
    def errors(self) -> Array:
        return np.log(self.predicted / self.measured)


@dataclass(frozen=True)
class Tested:
    """A fit to all the runs, with its back-tests."""

    fit: Fit
    tests: list[BackTest]

    @classmethod
    def of(cls, method: Method, sizes: Array, values: Array) -> Tested | None:
        """None if the runs are too few for a fit."""
        if not method.can_fit(sizes):
            return None
        tests = []
        for known in _cuts(sizes, method):
            fit, rest = method.fit(sizes[known], values[known]), sizes[~known]
            tests.append(
                BackTest(
                    known=known,
                    fit=fit,
                    measured=values[~known],
                    predicted=fit(rest),
                    spreads=spread(fit, rest),
                )
            )
        return cls(method.fit(sizes, values), tests)

    @cached_property
    def unit(self) -> float:
        """The 95% error at a spread of 1.

        The errors of one back-test share its fit, so together they count as one observation.
        """
        squares = [np.mean((test.errors / test.spreads) ** 2) for test in self.tests]
        return quantile(len(squares)) * max(float(np.sqrt(np.mean(squares))), _LEAST_ERROR)

    def interval(self, sizes: Array, unseen: float = 0.0) -> Array | None:
        """The 95% interval for a run at each size, as rows of two. None without a back-test.

        Args:
            unseen: The margin of a further error, in log units, that no back-test shows.
        """
        if not self.tests:
            return None
        return around(self.fit(sizes), np.hypot(self.unit * spread(self.fit, sizes), unseen))


def around(values: Array, margins: Array) -> Array:
    """Intervals, as rows of two, from their margins in log units."""
    return values[:, None] * np.exp(np.outer(np.minimum(margins, _WIDEST), [-1, 1]))


def _cuts(sizes: Array, method: Method) -> list[Mask]:
    """Masks of the runs below some size. Each keeps half of them, to resemble the whole fit."""
    scale = np.log(sizes).sum(1).round(2)
    limits = np.unique(np.sort(scale)[len(scale) // 2 :])
    possible = (i for i, limit in enumerate(limits) if method.can_fit(sizes[scale < limit]))
    if (first := next(possible, None)) is None:
        return []
    chosen = np.unique(np.linspace(first, len(limits) - 1, _MOST_CUTS).round().astype(int))
    return [scale < limit for limit in limits[chosen]]


def spread(fit: Fit, sizes: Array) -> Array:
    """An error has three parts: the run's noise, the fit's, and the truth's drift from the law.

    A law that is slightly wrong has a wrong slope, so the drift grows with each doubling away from
    the nearest run.
    """
    doublings = KDTree(np.log2(fit.sizes)).query(np.log2(sizes))[0]
    return np.sqrt(1 + fit.leverage(sizes) + doublings**2)
