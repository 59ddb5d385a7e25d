"""The evidence of one finding: the very quantity that it cites, as a figure and as numbers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from .._base.names import display, module_of
from ..coord_check import Finding, Report, judge
from .canvas import (
    MUTED,
    VERDICT_COLOURS,
    Canvas,
    house_style,
    set_size_axis,
    set_title,
    set_value_axis,
    shorten,
    signed,
)
from .curves import gather

Points = tuple[tuple[float, float, float, float], ...]
"""Each size, with the least, the mean and the greatest value of its seeds."""

_AGREES = 0.02
_HEADINGS = {
    "twin_init": "Scale at init, relative to muP",
    "twin_step": "Step, relative to muP",
    "twin_lr_floor": "Final learning rate, relative to muP",
    "decay-changes-with-width": "Learning rate x decay",
}
"""By kind of finding, or else by quantity: what is drawn, where its name does not say."""


def cited_points(report: Report, finding: Finding) -> Points:
    """The numbers behind a finding's exponent, or none if it has none."""
    if finding.points or math.isnan(finding.exponent):
        return finding.points
    candidates = _candidates(report, finding)
    return next(
        (points for slope, points in candidates if abs(slope - finding.exponent) < _AGREES), ()
    )


def _candidates(report: Report, finding: Finding) -> Iterator[tuple[float, Points]]:
    """A finding that was stored without its points: the rows that it cites, or what they imply."""
    data = report.data
    rows = data[(data["quantity"] == finding.quantity) & (data["t"] == finding.t)]
    rows = rows[rows["module"].map(module_of).isin(finding.names[:1])]
    if len(rows):
        lines = gather(rows, report.axis, "l1")
        for slope, *columns in zip(lines.exponents, lines.low, lines.mean, lines.high, strict=True):
            table = np.c_[(lines.sizes, *columns)]
            yield slope, tuple(map(tuple, table[np.isfinite(table).all(1)].tolist()))
    with suppress(ValueError):  # The data may have been filtered since.
        again = judge(data, axis=report.axis)
        for other in (*again.findings, *again.warnings):
            if (other.quantity, other.t) == (finding.quantity, finding.t) and other.points:
                yield other.exponent, other.points


@house_style()
def plot_finding(report: Report, finding: Finding) -> Canvas:
    """Draw the quantity that a finding cites against width, beside the flat line of muP.

    Raises:
        ValueError: If the finding cites no exponent, or the report lacks the data behind it.
    """
    points = np.array(cited_points(report, finding)).reshape(-1, 4)
    sizes, low, mean, high = points[points[:, 2] > 0].T
    if not len(sizes):
        raise ValueError(f"The finding {finding.kind!r} cites no numbers that could be drawn.")
    is_fault = report.verdict == "fail" and any(finding is other for other in report.findings)
    colour = VERDICT_COLOURS["fail" if is_fault else "inconclusive"]
    figure = Canvas(figsize=(3.5, 2.3))
    axes = figure.panel(0.55, 0.45, 2.85, 1.4)
    set_size_axis(axes, sizes, base=2, room=0.24)
    least, most = min(low[low > 0], default=mean.min()), high.max()
    slack = max(10 * least / most, 1.7) ** 0.5  # At least a decade, so that flat looks flat.
    set_value_axis(axes, (least / slack, most * slack), base=10)
    axes.grid(axis="y")
    axes.fill_between(sizes, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.plot(sizes[[0, -1]], mean[[0, 0]], color=MUTED, linestyle=(0, (3, 2)), linewidth=1)
    axes.plot(sizes, mean, color=colour, marker="o", markersize=3.5, linewidth=1.6)
    rises = mean[-1] > mean[0]
    labels = [
        (signed(finding.exponent), mean[-1], colour, rises),
        ("flat", mean[0], MUTED, not rises),
    ]
    for text, height, tint, is_above in labels:
        place: dict[str, Any] = {
            "xytext": (5, 4 if is_above else -4),
            "textcoords": "offset points",
        }
        axes.annotate(text, (sizes[-1], height), color=tint, size=8.5, va="center", **place)
    step = "" if finding.t is None else f" at t={finding.t}"
    heading = _HEADINGS.get(finding.kind) or _HEADINGS.get(finding.quantity)
    figure.write(0.55, 0.13, heading or shorten(finding.quantity + step, 36), weight="bold")
    set_title(
        axes,
        shorten(display(next(iter(finding.names), "")), 42),
        loc="left",
        color=MUTED,
        fontsize=8,
    )
    figure.write(1.7, 2.2, report.axis, ha="center", color=MUTED)
    return figure
