"""The minimum of a curve of loss against position on the grid, and how well it is known."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from ..coord_check.fitting.fit import CONFIDENCE, Array

_CLIFF = 8
_POLISHES = 20
_LEAST_WRECK = 0.05
# On a parabola, two steps up one side rise at most three times as much as two up the other.
_UNEVEN = 4
# A skew moves the vertex of five points 3.4 times as far as that of three, so by 1.4 times their
# gap. The biases of two sizes add, where their margins are summed in squares: 1.4 x sqrt(2).
_LEAN_TO_BIAS = 2


@dataclass(frozen=True)
class LossCurve:
    """One size's losses as ``losses[seed, position]``: infinite if diverged, NaN if missing.

    Attributes:
        names: The seeds, which pair the rows of two sizes. Empty where they pair nothing.
    """

    positions: Array
    losses: Array
    names: tuple[str, ...] = ()

    @cached_property
    def filled(self) -> Array:
        """The losses, with each missing one as the sum of its seed's and its position's effects.

        A seed may raise all its losses alike. A plain mean would turn its absence into a dip.
        """
        is_missing = np.isnan(self.losses)
        if not is_missing.any():
            return self.losses
        known = np.where(np.isfinite(self.losses), self.losses, np.nan)
        known[:, np.isnan(known).all(0)] = 0  # These columns diverged, and say nothing of seeds.
        offsets = np.zeros((len(known), 1))
        is_shared = (np.isfinite(self.losses).sum(0) > 1) & np.isfinite(self.losses)
        # Tukey's median polish, so that a run that nearly diverged does not count as an offset.
        for _ in range(_POLISHES if self.names else 0):
            rest = np.ma.array(known - np.nanmedian(known - offsets, 0), mask=~is_shared)
            offsets = np.ma.median(rest, 1, keepdims=True).filled(0)
        return np.where(is_missing, np.nanmean(known - offsets, 0) + offsets, self.losses)

    @cached_property
    def mean(self) -> Array:
        """A value at which any seed diverged is not one to use, so its mean is infinite too."""
        return self.filled.mean(0)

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

    @cached_property
    def window(self) -> slice | None:
        """The points that the parabola is fitted to.

        Five give an optimum half as noisy as three do, but only where they lie on an even bowl.
        """
        x, y, best = self.positions, self.mean, self.best
        if self.bracket is None or not 2 <= best < len(x) - 2:
            return self.bracket
        five, (lower, higher) = slice(best - 2, best + 3), sorted(y[[best - 2, best + 2]] - y[best])
        is_bowl = y[best - 2] > y[best - 1] and y[best + 2] > y[best + 1]
        is_even = is_bowl and higher <= _UNEVEN * lower
        is_near = is_even and x[best - 1] < _vertex(x[five], y[five]) < x[best + 1]
        return five if is_near else self.bracket

    @cached_property
    def optimum(self) -> float:
        if self.window is None:
            return float(self.positions[self.best])
        return _vertex(self.positions[self.window], self.mean[self.window])

    def at(self, position: float) -> float:
        """The loss between grid points: on the parabola near the optimum, else on a line.

        A parabola dives beside a steep side, so it is cut off at the best run, less the noise.
        """
        x, y, window = self.positions, self.mean, self.window
        if window and x[self.best - 1] < position < x[self.best + 1]:
            fitted = np.polyfit(x[window] - position, y[window], 2)[-1]
            return float(max(fitted, np.nanmin(self.losses) - self.noise))
        if position in x:
            return float(y[x == position][0])
        if not x[0] < position < x[-1]:
            return math.nan
        right = int(np.searchsorted(x, position))
        pair = slice(right - 1, right + 1)
        return float(np.interp(position, x[pair], y[pair]) if y[pair].max() < math.inf else np.inf)

    @cached_property
    def noise(self) -> float:
        """The standard deviation of a run near the best position, or 0 without repeats."""
        near = self.losses[:, max(self.best - 1, 0) : self.best + 2].T
        repeats = [runs[np.isfinite(runs)] for runs in near]
        return float(np.median([runs.std(ddof=1) for runs in repeats if len(runs) > 1] or [0]))

    @cached_property
    def seeds(self) -> list[LossCurve]:
        """The curve of each seed that lacks at most one of the runs around the optimum."""
        near = self.window or slice(max(self.best - 1, 0), self.best + 2)
        gaps = np.isnan(self.losses[:, near]).sum(1)
        rows = self.filled[gaps <= 1] if (gaps <= 1).any() else self.mean[None]
        return [LossCurve(self.positions, losses[None]) for losses in rows]

    def is_paired_with(self, other: LossCurve) -> bool:
        is_whole = len(self.seeds) == len(self.losses) == len(other.seeds) == len(other.losses)
        return is_whole and bool(self.names) and self.names == other.names


@dataclass(frozen=True)
class Estimate:
    """A position, and how far below and above it the truth may lie."""

    position: float
    below: float
    above: float

    @property
    def margin(self) -> float:
        return max(self.below, self.above)


def estimate(curves: Sequence[LossCurve], *, relative: bool = False) -> list[Estimate]:
    """Each size's optimum with a 95% interval.

    The interval is the wider of two. One comes from the scatter of the seeds' own optima. The other
    takes the curve's departure from a parabola for noise, and so also exists for one seed. Either
    has few degrees of freedom at one size, so both are pooled over the sizes.

    Args:
        relative: The intervals are for comparing the sizes. A seed's batches, or a skew that
            all the curves share, move the optima together, which is no error in their distances.
    """
    rough = [found for curve in curves if (found := _roughness(curve)) is not None]
    t = quantile(sum(freedom for *_, freedom in rough))
    from_shape = [t * _rms([error for _, error, _ in rough])] if rough else []
    noise, estimates = least_difference(curves), []
    leans = np.array([_lean(curve) for curve in curves])
    for curve, from_seeds, lean in zip(curves, _seed_margins(curves, relative), leans, strict=True):
        known = from_shape if from_seeds is None else [from_seeds, *from_shape]
        margin = max(known) + (0 if relative else abs(lean)) if known else None
        own = _bounded(curve, margin, noise)
        # Only a skew that the others lack is an error, and the truth lies to one side of it.
        bias = float(_LEAN_TO_BIAS * (lean - leans.mean())) if relative else 0.0
        below, above = own.below + max(bias, 0), own.above + max(-bias, 0)
        estimates.append(Estimate(own.position, below, above))
    return estimates


def _seed_margins(curves: Sequence[LossCurve], relative: bool) -> list[float | None]:
    optima = [np.array([one.optimum for one in curve.seeds]) for curve in curves]
    regular = [own for own, curve in zip(optima, curves, strict=True) if curve.bracket]
    freedom = sum(len(own) - 1 for own in regular)
    are_paired = all(curve.is_paired_with(curves[0]) for curve in curves)
    if relative and len(regular) == len(curves) > 1 and are_paired:
        shift, count = np.mean(optima, axis=0), len(curves)
        regular = optima = [(own - shift) * math.sqrt(count / (count - 1)) for own in optima]
        freedom -= len(shift) - 1
    pooled = _rms(list(map(_scatter, regular)))
    return [quantile(freedom) * max(pooled, _scatter(own)) if freedom else None for own in optima]


def least_difference(curves: Sequence[LossCurve]) -> float:
    """The gap between two losses that the roughness of the curves cannot account for."""
    rough = [found for curve in curves if (found := _roughness(curve)) is not None]
    if not rough:
        return 0.0
    freedom = sum(own for *_, own in rough)
    return quantile(freedom) * math.sqrt(2) * _rms([noise for noise, *_ in rough])


def drift(curves: Sequence[LossCurve]) -> tuple[float, float, float]:
    """The distance between the optima that are furthest apart, and its least and greatest value."""
    distances, lows, highs = [], [0.0], []
    for left, right in itertools.permutations(estimate(curves, relative=True), 2):
        distances.append(right.position - left.position)
        lows.append(distances[-1] - math.hypot(right.below, left.above))
        highs.append(distances[-1] + math.hypot(right.above, left.below))
    return max(distances), max(lows), max(highs)


def plain_cost(base: LossCurve, other: LossCurve, curves: Sequence[LossCurve]) -> float:
    """What the base's best value loses on the other curve, or 0 if the noise leaves any doubt.

    It rests on the losses alone, and so holds where a cliff or the grid's edge hides an optimum.
    """
    place, own = base.positions[base.best], other.positions[other.best]
    least = other.mean[other.best]
    cost = LossCurve(other.positions, other.filled.min(0, keepdims=True)).at(place) - least
    rough = [found[0] for curve in curves if (found := _roughness(curve)) is not None]
    noise = max(float(np.median(rough or [0])), base.noise, other.noise)
    limit = _CLIFF * noise if rough or noise else _LEAST_WRECK * abs(least)
    # If the base does as well at the other's best, the two may yet share an optimum.
    gain = base.at(own) - base.mean[base.best]
    is_tied = gain <= 2 * base.noise * math.sqrt(2 / len(base.losses))
    return float(cost) if cost > limit and not is_tied else 0.0


def wrecks(base: LossCurve, other: LossCurve, curves: Sequence[LossCurve]) -> bool:
    """Whether the base's best value lies past a cliff of a larger model, which loses there."""
    cost, least = plain_cost(base, other, curves), other.mean[other.best]
    return bool(cost > _LEAST_WRECK * abs(least) and least + cost > base.mean[base.best])


def quantile(freedom: int) -> float:
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) if freedom else math.inf


def _bounded(curve: LossCurve, margin: float | None, noise: float) -> Estimate:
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
    square, linear, _ = np.polyfit(x - x.mean(), y - y.min(), 2)
    return float(x.mean() - linear / (2 * square))


def _roughness(curve: LossCurve) -> tuple[float, float, int] | None:
    """The noise that a parabola's misfit implies in loss and optimum, and its freedom."""
    x, y, window = curve.positions, curve.mean, curve.window
    if window is None:
        return None
    points = list(range(window.start, window.stop))
    if len(points) == 3:  # Any three lie on a parabola.
        further = [i for i in (window.start - 1, window.stop) if 0 <= i < len(x) and y[i] < np.inf]
        if not further:
            return None
        points.append(min(further, key=y.__getitem__))
    centred, freedom = x[points] - x[curve.best], len(points) - 3
    misfit = y[points] - np.polyval(np.polyfit(centred, y[points], 2), centred)
    noise = float(np.linalg.norm(misfit)) / math.sqrt(freedom)
    nudges = 1e-6 * np.ptp(y[window]) * np.eye(window.stop - window.start)
    moved = [_vertex(x[window], y[window] + nudge) - curve.optimum for nudge in nudges]
    return noise, noise * float(np.linalg.norm(moved) / nudges.max()), freedom


def _lean(curve: LossCurve) -> float:
    """How far the outer two of five points pull the optimum, as they do on a skewed bowl."""
    near = curve.bracket
    return curve.optimum - _vertex(curve.positions[near], curve.mean[near]) if near else 0.0


def _scatter(optima: Array) -> float:
    return float(np.std(optima, ddof=1)) / math.sqrt(len(optima)) if len(optima) > 1 else 0.0


def _rms(values: Sequence[float]) -> float:
    return math.sqrt(sum(value**2 for value in values) / max(len(values), 1))
