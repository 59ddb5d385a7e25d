"""The minimum of a curve of loss against position on the grid, and how well it is known."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from ..coord_check.fit import CONFIDENCE, Array

_CLIFF = 8


@dataclass(frozen=True)
class Curve:
    """One size's losses as ``losses[seed, position]``, infinite where a run diverged."""

    positions: Array
    losses: Array

    @cached_property
    def mean(self) -> Array:
        """A value at which any seed diverged is not one to use, so its mean is infinite too."""
        return self.losses.mean(0)

    @property
    def best(self) -> int:
        return int(np.argmin(self.mean))

    @property
    def is_flat(self) -> bool:
        return bool(np.all(self.mean == self.mean[0]))

    @property
    def edge(self) -> str:
        """Which end of the grid the least loss is at: "low", "high", or "" for neither."""
        if self.is_flat:  # Where everything diverges, the way out is down.
            return "low" if math.isinf(self.mean[0]) else ""
        ends = {"low": self.mean[0], "high": self.mean[-1]}
        return next((end for end, loss in ends.items() if loss == self.mean.min()), "")

    @cached_property
    def bracket(self) -> slice | None:
        """The best point and its neighbours, unless one is a cliff that no parabola fits."""
        if self.edge or self.is_flat:
            return None
        rises, best = self.mean - self.mean[self.best], self.best
        gentle, steep = sorted((-1, 1), key=lambda side: rises[best + side])
        further = best + 2 * gentle
        # On a parabola, one step up the steep side rises no more than two up the gentle one.
        limit = _CLIFF * rises[further] if 0 <= further < len(rises) else abs(self.mean[best])
        is_cliff = math.isinf(rises[best + steep]) or rises[best + steep] > limit
        return None if is_cliff else slice(best - 1, best + 2)

    @property
    def optimum(self) -> float:
        if self.bracket is None:
            return float(self.positions[self.best])
        return _vertex(self.positions[self.bracket], self.mean[self.bracket])

    def at(self, position: float) -> float:
        """The loss between grid points: on the parabola near the optimum, else on a line."""
        x, y = self.positions, self.mean
        if position in x:
            return float(y[x == position][0])
        if not x[0] < position < x[-1]:
            return math.nan
        if (near := self.bracket) and x[near][0] < position < x[near][-1]:
            return float(np.polyval(np.polyfit(x[near] - position, y[near], 2), 0))
        right = int(np.searchsorted(x, position))
        pair = slice(right - 1, right + 1)
        return float(np.interp(position, x[pair], y[pair]) if y[pair].max() < math.inf else np.inf)

    def seeds(self) -> list[Curve]:
        return [Curve(self.positions, losses[None]) for losses in self.losses]


@dataclass(frozen=True)
class Estimate:
    """A position, and how far below and above it the truth may lie."""

    position: float
    below: float
    above: float


def estimate(curves: Sequence[Curve], *, relative: bool = False) -> list[Estimate]:
    """Each size's optimum with a 95% interval.

    The standard error is the larger of two. One is the scatter of the seeds' own optima. The other
    takes the curve's departure from a parabola for noise, and so also exists for one seed. Either
    has few degrees of freedom at one size, so both are pooled over the sizes.

    Args:
        relative: The intervals are for comparing the sizes. A seed's batches move all its optima
            together, which is no error in their distances.
    """
    rough = [found for curve in curves if (found := _roughness(curve)) is not None]
    optima = [np.array([one.optimum for one in curve.seeds()]) for curve in curves]
    regular = [own for own, curve in zip(optima, curves, strict=True) if curve.bracket]
    freedom = sum(len(own) - 1 for own in regular)
    if relative and len(regular) == len(curves) > 1 and len({len(own) for own in optima}) == 1:
        shift, count = np.mean(optima, axis=0), len(curves)
        regular = optima = [(own - shift) * math.sqrt(count / (count - 1)) for own in optima]
        freedom -= len(shift) - 1
    scatters, pooled = list(map(_scatter, optima)), _rms(list(map(_scatter, regular)))
    t = quantile(max(len(rough), freedom))
    common = max(_rms([error for _, error in rough]), pooled)
    noise = t * math.sqrt(2) * _rms([noise for noise, _ in rough]) if rough else 0.0
    return [
        _bounded(curve, t * max(common, scatter) if rough or freedom else None, noise)
        for curve, scatter in zip(curves, scatters, strict=True)
    ]


def drift(curves: Sequence[Curve]) -> tuple[float, float, float]:
    """The distance between the optima that are furthest apart, and its least and greatest value."""
    distances, lows, highs = [], [0.0], []
    for left, right in itertools.permutations(estimate(curves, relative=True), 2):
        distances.append(right.position - left.position)
        lows.append(distances[-1] - math.hypot(right.below, left.above))
        highs.append(distances[-1] + math.hypot(right.above, left.below))
    return max(distances), max(lows), max(highs)


def quantile(freedom: int) -> float:
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) if freedom else math.inf


def _bounded(curve: Curve, margin: float | None, noise: float) -> Estimate:
    x, y, best, position = curve.positions, curve.mean, curve.best, curve.optimum
    if curve.is_flat:
        return Estimate(position, math.inf, math.inf)
    walls = np.concatenate([[-math.inf], x, [math.inf]])
    if curve.bracket and margin is not None:
        low, high = position - margin, position + margin
    else:  # All that is known is that the neighbours are worse.
        low, high = walls[best], walls[best + 2]
    # A second dip that is as deep, within the noise, may be the true one.
    padded = np.concatenate([[math.inf], y, [math.inf]])
    dips = (y <= padded[:-2]) & (y <= padded[2:]) & (y <= y[best] + noise)
    reach = [low, high, *x[dips & (x != x[best])]]
    return Estimate(position, position - float(min(reach)), float(max(reach)) - position)


def _vertex(x: Array, y: Array) -> float:
    left, right = np.diff(y) / np.diff(x)
    middles = (x[1:] + x[:-1]) / 2
    return float(middles[0] + (middles[1] - middles[0]) * left / (left - right))


def _roughness(curve: Curve) -> tuple[float, float] | None:
    """The noise that one parabola through four points implies: in the loss, and in the optimum."""
    x, y, near = curve.positions, curve.mean, curve.bracket
    if near is None:
        return None
    further = [i for i in (near.start - 1, near.stop) if 0 <= i < len(x) and y[i] < math.inf]
    if not further:
        return None
    four = [*range(near.start, near.stop), min(further, key=y.__getitem__)]
    centred = x[four] - x[curve.best]
    noise = float(np.linalg.norm(y[four] - np.polyval(np.polyfit(centred, y[four], 2), centred)))
    nudge = 1e-6 * np.ptp(y[near])
    moved = [_vertex(x[near], y[near] + nudge * one) - curve.optimum for one in np.eye(3)]
    return noise, noise * float(np.linalg.norm(moved)) / nudge


def _scatter(optima: Array) -> float:
    return float(np.std(optima, ddof=1)) / math.sqrt(len(optima)) if len(optima) > 1 else 0.0


def _rms(values: Sequence[float]) -> float:
    return math.sqrt(sum(value**2 for value in values) / max(len(values), 1))
