"""The target's whole curve, and whether its log stays in the band.

At each fraction of training, the loss lies above the final one by a linear function of the law's
terms. With one term, that is the collapse of normalized curves, and no floor has to be known.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.ndimage import uniform_filter1d

from ..._base.storage.csv_files import column_names
from ...coord_check.fitting.fit import Array
from ..loss_curves import quantile
from ..run_table import Source, header_schema, read_runs
from .back_tests import Mask, around, spread
from .ladder import MODEL_SIZES, Ladder
from .laws import Fit
from .trends import NORMAL_95, Trend

FRACTIONS = np.arange(1, 21) / 20
_LONGEST_GAP = 0.11
"""Between two logged points that are further apart, the curve is not known."""
_POOLED = 5
"""Neighbouring fractions share their back-tests, so that the band is not narrow by luck at one."""
_LOG_NEEDS = "The large run's log needs loss, and one of fraction, step and tokens."


@dataclass(frozen=True, kw_only=True)
class Point:
    """The loss at one fraction of training, with its 95% interval."""

    fraction: float
    loss: float
    interval: tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Curves:
    """The curves of the best runs, as ``losses[size, fraction]``. A size may have only NaN.

    Attributes:
        split: None if the table names none.
        noise: At each fraction, the standard deviation of the log loss between seeds.
    """

    split: str | None
    fractions: Array
    losses: Array
    noise: Array

    @classmethod
    def of(cls, ladder: Ladder) -> list[Curves]:
        """Those of each split that has any, with the most finely logged first."""
        if "fraction" not in ladder.rows:
            return []
        place = [*ladder.names, *ladder.settings]
        ended = ladder.finals[np.isfinite(ladder.finals["loss"])]
        best = ladder.best[place].reset_index(names="size")
        best = best.merge(ended[[*place, *{"seed"} & {*ended}]].drop_duplicates())
        rows = ladder.rows[np.isfinite(ladder.rows["loss"])].merge(best)
        splits = rows.groupby("split") if "split" in rows else [(None, rows)]
        found = [cls._resampled(own, split, len(ladder.best)) for split, own in splits]
        found = [curves for curves in found if len(curves.fractions) > 1]
        return sorted(found, key=lambda own: (-len(own.fractions), own.split != "validation"))

    @classmethod
    def _resampled(cls, rows: pd.DataFrame, split: str | None, count: int) -> Curves:
        runs = resampled(rows, ["size", *{"seed"} & {*rows}])
        runs = runs[runs.notna().sum(axis=1) > 1]
        means = runs.groupby("size").mean().dropna(axis=1) if len(runs) else runs.iloc[:, :0]
        scatter = np.log(runs[means.columns]).groupby("size").var()
        return cls(
            split=split,
            fractions=means.columns.to_numpy(float),
            losses=means.reindex(range(count)).to_numpy() if len(runs) else np.empty((count, 0)),
            noise=np.sqrt(scatter.mean().fillna(0).to_numpy(float)),
        )

    def band(self, trend: Trend, target: Array) -> list[Point]:
        """Back-tested as the final loss is, on the same cuts. Empty if none of them can be made."""
        if (tested := trend.tested) is None or trend.broken_tie(target):
            return []
        sizes, squares = trend.sizes[:, trend.free], []
        for test in tested.tests:
            predicted = self._predict(test.fit, trend, test.known, sizes[~test.known])
            errors = np.log(predicted / self.losses[~test.known]) / test.spreads[:, None]
            if len(errors := errors[np.isfinite(errors).all(1)]):
                squares.append(np.mean(errors**2, axis=0))
        if not squares:
            return []
        own, pooled = np.mean(squares, axis=0), uniform_filter1d(np.mean(squares, axis=0), _POOLED)
        units = np.maximum(quantile(len(squares)) * np.sqrt(np.maximum(own, pooled)), tested.unit)
        point = target[None, trend.free]
        margins = np.hypot(units * spread(tested.fit, point), NORMAL_95 * self.noise)
        losses = self._predict(tested.fit, trend, np.ones(len(sizes), bool), point)[0]
        ends = around(losses, margins)
        return [
            Point(fraction=float(x), loss=float(loss), interval=(float(low), float(high)))
            for x, loss, (low, high) in zip(self.fractions, losses, ends, strict=True)
            if math.isfinite(loss)
        ]

    def _predict(self, fit: Fit, trend: Trend, known: Mask, sizes: Array) -> Array:
        """Curves at some sizes, from the known sizes that the fit was made on."""
        gaps = self.losses[known] - trend.values[known, None]
        has_curve = np.isfinite(gaps).all(1)

        def design(own: Array) -> Array:
            terms = (own / fit.sizes.max(0)) ** -fit.laws[0].exponents
            return np.column_stack([np.ones(len(own)), terms])

        if has_curve.sum() <= sizes.shape[1]:
            return np.full((len(sizes), len(self.fractions)), np.nan)
        roots = np.sqrt(fit.weights[has_curve, None])
        weighted = design(fit.sizes[has_curve]) * roots, gaps[has_curve] * roots
        solved = np.linalg.lstsq(*weighted, rcond=None)
        losses = fit(sizes)[:, None] + design(sizes) @ solved[0]
        return np.where(losses > 0, losses, np.nan)


def resampled(rows: pd.DataFrame, run: list[str]) -> pd.DataFrame:
    """A row for each run and a column for each of ``FRACTIONS``, NaN where its log does not tell.

    A dense log gives its median around each fraction, which a short spike does not move.
    Interpolation is in logarithms, in which a loss curve is nearly straight.
    """
    rows = rows[(rows["fraction"] > 0) & (rows["loss"] > 0)]
    # The end of a run has no rows on its other side, and stands alone.
    last = rows.groupby(run, dropna=False)["fraction"].transform("max")
    is_end = (rows["fraction"] == last) & (last >= 0.99)
    nearest = (rows["fraction"] * len(FRACTIONS)).round().mask(is_end, np.inf).rename("nearest")
    logs = np.log(rows[["fraction", "loss"]])
    medians = logs.groupby([*(rows[name] for name in run), nearest], dropna=False).median()
    curves = {
        key: _interpolated(*own.to_numpy().T)
        for key, own in medians.droplevel("nearest").groupby(run, dropna=False)
    }
    index = pd.MultiIndex.from_tuples(list(curves), names=run)
    return pd.DataFrame(list(curves.values()), index, FRACTIONS, float)


def _interpolated(log_fractions: Array, log_losses: Array) -> Array:
    logged = np.exp(log_fractions)
    distances = np.abs(logged[:, None] - FRACTIONS).min(0)
    walls = np.concatenate([[-np.inf], logged, [np.inf]])
    gaps = np.diff(walls)[np.searchsorted(logged, FRACTIONS)]
    is_known = (gaps <= _LONGEST_GAP) | (distances < 0.01 * FRACTIONS)
    values = np.exp(np.interp(np.log(FRACTIONS), log_fractions, log_losses))
    return np.where(is_known, values, np.nan)


def read_log(
    source: Source, columns: Mapping[str, str], steps: int | None, tokens: float | None
) -> pd.DataFrame:
    """The large run's ``fraction`` and ``loss``, with its ``split`` if it names any.

    Args:
        columns: Those of the small runs' table. The ones that the log lacks are passed over.
        steps, tokens: The length of the whole run, if it is known.
    """
    own = {k: v for k, v in columns.items() if k in ("loss", "fraction", "step", "tokens", "split")}
    if isinstance(source, pd.DataFrame):
        found = list(source.columns)
    else:
        found = column_names(Path(source).expanduser(), header_schema(own))
    runs = read_runs(source, _LOG_NEEDS, {k: v for k, v in own.items() if v in found})
    frame = runs.frame
    for name in (*MODEL_SIZES, "seed"):
        if name in frame and frame[name].nunique() > 1:
            raise ValueError(f"{runs.title} has several values of {name}. Keep one run's rows.")
    if steps is not None:
        if "step" not in frame:
            raise runs.lacks("step", "--steps gives the length of a log by its steps.")
        fraction = frame["step"] / steps
    elif "fraction" in frame:
        fraction = frame["fraction"]
    elif tokens and "tokens" in frame and (len(frame) == 1 or frame["tokens"].nunique() > 1):
        fraction = frame["tokens"] / tokens
    elif "step" in frame:
        raise ValueError(f"{runs.title} counts steps. Give those of the whole run with --steps.")
    else:
        raise runs.lacks("step", _LOG_NEEDS)
    if fraction.max() > 1.01:
        raise ValueError(
            f"{runs.title} reaches {fraction.max():.3g} times the length of the run. Correct "
            "--steps, the tokens of --at, or its fractions."
        )
    log = frame[["loss", *{"split"} & {*frame}]].assign(fraction=fraction)
    return log.dropna(subset=["fraction", "loss"]).sort_values("fraction")


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The large run's log against the band.

    Attributes:
        reached: The fraction of training that it has done.
        losses: Its loss at the fractions of the band that it has passed.
        outside: Those at which that lies outside the band.
        left_at: The first of two in a row on one side, or where it diverged. None if it stays.
        diverged: Its last loss is not finite.
    """

    reached: float
    losses: dict[float, float]
    outside: list[float]
    left_at: float | None
    diverged: bool

    @classmethod
    def of(cls, log: pd.DataFrame, band: list[Point]) -> Progress:
        finite = log[np.isfinite(log["loss"])]
        curve = resampled(finite.assign(run=0), ["run"]).mean()
        passed = [point for point in band if math.isfinite(curve[point.fraction])]
        losses = {point.fraction: float(curve[point.fraction]) for point in passed}
        sides = np.array([np.searchsorted(p.interval, losses[p.fraction]) - 1 for p in passed])
        fractions = np.array(list(losses))
        departures = fractions[:-1][(sides[:-1] != 0) & (sides[:-1] == sides[1:])].tolist()
        lost = log["fraction"][log["fraction"] > np.max(finite["fraction"].to_numpy(), initial=-1)]
        return cls(
            reached=float(np.max(log["fraction"].to_numpy(), initial=0)),
            losses=losses,
            outside=fractions[sides != 0].tolist(),
            left_at=min([*departures, *lost[:1]], default=None),
            diverged=len(lost) > 0,
        )
