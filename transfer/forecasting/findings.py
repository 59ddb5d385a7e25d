"""What stands in the way of a forecast, and what its reader should know."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...coord_check import Finding
from ..grid import spell_count
from ..run_table import Runs, flag_for, lookalikes
from .back_tests import LOSS
from .curves import Progress
from .report import Forecast
from .trends import Trend

_WIDEST_USEFUL = 4.0
"""The ratio of an interval's ends beyond which it says nothing."""


def obstacles(trend: Trend, forecasts: Sequence[Forecast]) -> Iterator[Finding]:
    names = list(forecasts[0].at)
    if trend.tested is None or not trend.tested.tests:
        against = " and ".join(names[column] for column in trend.free) or names[0]
        least = LOSS.least_runs(max(len(trend.free), 1)) + 1
        each = f", and {LOSS.levels} values of each" if len(trend.free) > 1 else ""
        lacking = "a fit" if trend.tested is None else "a back-test, and so for an interval"
        yield Finding(
            kind="too-few-sizes",
            summary=f"There are too few sizes for {lacking}: {len(trend.values)}.",
            advice=f"Add sizes. A tested law of {against} needs at least {least}{each}.",
        )
    for one in forecasts:
        target = np.array(list(one.at.values()))
        if len(trend.values) > 2 and (tie := trend.broken_tie(target)):
            name, expected = names[tie.column], spell_count(tie.expected(target[None])[0])
            yield Finding(
                kind="off-the-ladder",
                summary=f"The runs do not vary {name} on its own. They lead to {name}={expected}, "
                f"and cannot tell the loss at {one.title}.",
                advice=f"Ask for {name}={expected}, or add runs that differ only in {name}.",
            )
        if one.interval and one.interval[1] > _WIDEST_USEFUL * one.interval[0]:
            yield Finding(
                kind="wide-interval",
                summary=f"At {one.title}, the back-tests allow almost any loss.",
                advice="Add larger sizes, and see the figure for runs that lie off the law.",
            )


def departures(progress: Progress, forecast: Forecast) -> Iterator[Finding]:
    band = {point.fraction: point.interval for point in forecast.curve}
    if progress.left_at in progress.outside:
        loss, (low, high) = progress.losses[progress.left_at], band[progress.left_at]
        yield Finding(
            kind="left-the-band",
            summary=f"At {progress.left_at:.0%} of training, the large run's loss is {loss:#.5g}, "
            f"{'above' if loss > high else 'below'} its band of {low:#.5g} to {high:#.5g}. It is "
            f"outside at {len(progress.outside)} of the {len(progress.losses)} points so far.",
            advice="Look for what changed there, and run `mupcheck script` on its trainer."
            if loss > high
            else "See that it has the small runs' data and schedule, and repeats no data.",
        )
    if progress.diverged:
        yield Finding(
            kind="diverged",
            summary=f"The large run's loss is not finite at {progress.reached:.0%} of training.",
            advice="Resume from an earlier checkpoint, with a lower learning rate or clipping.",
        )


def doubts(progress: Progress, forecast: Forecast) -> Iterator[Finding]:
    """Why a log that has not left its band is no pass."""
    if not progress.losses:
        yield Finding(
            kind="log-not-compared",
            summary=f"The log, up to {progress.reached:.1%} of training, meets no point of a band.",
            advice=f"The band starts at {forecast.curve[0].fraction:.0%}. Log at each tenth."
            if forecast.curve
            else "A band needs the curves of enough sizes for a back-test.",
        )
    elif max(progress.losses) in progress.outside:
        yield Finding(
            kind="outside-the-band",
            summary=f"At {max(progress.losses):.0%} of training, its latest point, the run is "
            "outside its band. One point alone may be a spike.",
            advice="Look again after the next twentieth of the run.",
        )


def distance(trend: Trend, forecasts: Sequence[Forecast]) -> Iterator[Finding]:
    if trend.tested is None or not trend.tested.tests:
        return
    scales = trend.sizes.prod(1)
    tested = scales.max() / scales[trend.tested.tests[0].known].max()
    asked = {one.title: math.prod(one.at.values()) / scales.max() for one in forecasts if one.loss}
    if asked and (furthest := max(asked.values())) > tested:
        yield Finding(
            kind="beyond-back-tests",
            summary=f"{max(asked, key=asked.__getitem__)} is {furthest:.3g}x the largest run, and "
            f"the back-tests reach {tested:.3g}x. Past that, the interval's growth is assumed.",
            advice="One run between the ladder and the target would test it.",
        )


def unsettled(name: str, trend: Trend | None, on_edge: int) -> Iterator[Finding]:
    if on_edge:
        yield Finding(
            kind="optimum-on-edge",
            summary=f"The best {name} lies at an end of its grid at {on_edge} of the sizes, which "
            "are left out of its fit. Their losses may be too high.",
            advice=f"Extend the grid of {name} there.",
        )
    if trend and (trend.tested is None or not trend.tested.tests):
        yield Finding(
            kind="too-few-sizes",
            summary=f"Too few sizes have a best {name} for an interval: {len(trend.values)}.",
            advice=f"Sweep {name} at more sizes.",
        )


def other_counts(runs: Runs) -> Iterator[Finding]:
    """Laws differ much with whether embeddings count."""
    free = [name for name in runs.found if name not in runs.origins.values()]
    if others := lookalikes("params", free):
        yield Finding(
            kind="parameter-count",
            summary=f"Parameters are counted as in `{runs.origins['params']}`, and not as in "
            f"`{others[0]}`.",
            advice=f"Count the target's in the same way, or add {flag_for('params', others[0])}.",
        )
