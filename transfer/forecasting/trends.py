"""One quantity along a ladder: its fit, its back-tests, and its value at a target."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ...coord_check.fitting.fit import Array
from ..grid import Scale
from ..loss_curves import estimate
from ..loss_table import LEAST_VALUES, curves_of, merged_values
from .back_tests import LOSS, SETTING, Method, Tested
from .ladder import Ladder
from .laws import Fit, fit_setting

NORMAL_95 = 1.96
_ON_THE_LINE = 0.15
"""In log units. A size that stays this near to a power of the others shows no effect of its own."""
_SAME_SIZE = 0.025


@dataclass(frozen=True, kw_only=True)
class Tie:
    """A size that is fixed in the runs, or follows the earlier ones, as tokens = 20 x params does.

    Attributes:
        column: Its place among the sizes.
        inputs: The places of those that it follows.
        slack: How far a target may depart from that, in log units.
    """

    column: int
    inputs: list[int]
    fit: Fit
    slack: float

    def expected(self, sizes: Array) -> Array:
        return self.fit(sizes[:, self.inputs])

    def holds(self, target: Array) -> bool:
        return bool(abs(np.log(self.expected(target[None])[0] / target[self.column])) <= self.slack)


@dataclass(frozen=True, kw_only=True)
class Trend:
    """A quantity's best value at each size, and the law through those.

    Attributes:
        free: The places of the sizes that vary on their own, which the law is fitted against.
        tested: None if the sizes are too few for a fit.
        margin: The 95% error of one value, in log units, as far as back-tests cannot see it.
    """

    sizes: Array
    values: Array
    free: list[int]
    ties: list[Tie]
    tested: Tested | None
    margin: float

    @classmethod
    def of(cls, method: Method, sizes: Array, values: Array, margin: float) -> Trend:
        free: list[int] = []
        ties = []
        for column, own in enumerate(sizes.T):
            fit = fit_setting(sizes[:, free], own)
            misfit = np.abs(np.log(fit(sizes[:, free]) / own)).max()
            if misfit > (_ON_THE_LINE if free else _SAME_SIZE):
                free.append(column)
            else:
                slack = 2 * max(misfit, _SAME_SIZE)
                ties.append(Tie(column=column, inputs=list(free), fit=fit, slack=slack))
        tested = Tested.of(method, sizes[:, free], values) if free else None
        return cls(sizes=sizes, values=values, free=free, ties=ties, tested=tested, margin=margin)

    def broken_tie(self, target: Array) -> Tie | None:
        return next((tie for tie in self.ties if not tie.holds(target)), None)

    def band(self, sizes: Array) -> tuple[Array, Array | None]:
        """The forecasts at some sizes, and their 95% intervals if there is a back-test."""
        if self.tested is None:
            raise ValueError("There are too few sizes for a fit.")
        own = sizes[:, self.free]
        return self.tested.fit(own), self.tested.interval(own, self.margin)

    def at(self, target: Array) -> tuple[float | None, tuple[float, float] | None]:
        """The forecast and its interval, as far as the runs can tell them."""
        if self.tested is None or self.broken_tie(target):
            return None, None
        values, intervals = self.band(target[None])
        if intervals is None:
            return float(values[0]), None
        return float(values[0]), (float(intervals[0, 0]), float(intervals[0, 1]))


def loss_trend(ladder: Ladder) -> Trend:
    """The target is one run, so it has the noise that the means over seeds have lost."""
    losses = ladder.best["loss"].to_numpy()
    return Trend.of(LOSS, ladder.sizes, losses, NORMAL_95 * ladder.noise)


def setting_trend(ladder: Ladder, name: str) -> tuple[Trend | None, int]:
    """The optima of a setting, found as a sweep finds them, with the others at their best.

    Returns:
        None unless some size has an optimum inside its grid, and the count of sizes that swept the
        setting but have none.
    """
    if name not in ladder.settings or ladder.finals[name].dtype.kind not in "if":
        return None, 0
    runs = _profiles(ladder, name)
    if runs.empty:
        return None, 0
    curves = curves_of(runs, "size", name, Scale("octaves", ()))
    inside = {size: c for size, c in curves.items() if not c.edge and not c.is_flat}
    if not inside:
        return None, len(curves)
    optima = estimate(list(inside.values()))
    values = 2.0 ** np.array([optimum.position for optimum in optima])
    # A coarse grid can put all optima at one value, which no back-test would then miss.
    margins = np.array([optimum.margin for optimum in optima])
    margin = np.log(2) * float(np.median(margins[np.isfinite(margins)]))
    trend = Trend.of(SETTING, ladder.sizes[list(map(int, inside))], values, margin)
    return trend, len(curves) - len(inside)


def _profiles(ladder: Ladder, name: str) -> pd.DataFrame:
    """By size and value, the runs at the best of the other settings."""
    runs = ladder.finals[ladder.finals[name] > 0]
    runs = runs.merge(ladder.best[ladder.names].reset_index(names="size"))
    runs = runs[runs.groupby("size")[name].transform("nunique") >= LEAST_VALUES]
    if runs.empty:
        return runs
    cell = runs.groupby(["size", *ladder.settings], dropna=False).ngroup()
    runs = runs.assign(**{name: runs.groupby("size")[name].transform(merged_values)})
    means = runs["loss"].groupby(cell).transform("mean")
    runs = runs[means == means.groupby([runs["size"], runs[name]]).transform("min")]
    if "seed" not in runs:
        runs = runs.assign(seed=runs.groupby(["size", name]).cumcount())
    return runs
