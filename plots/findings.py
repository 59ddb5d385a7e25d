"""The evidence of one finding: the very quantity that it cites, as a figure and as numbers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase

from .._base.names import abbreviate, display, module_of
from ..coord_check import Finding, Report, judge
from ..coord_check.diagnosis import kinds
from ..coord_check.fitting.fit import Array
from ..coord_check.schema.meanings import MEANINGS, Meaning
from .axes import leave_blank, set_size_axis, set_title, set_value_axis, set_xlabel, size_of
from .canvas import INK, MUTED, VERDICT_COLOURS
from .curves import gather
from .headings import write_headline
from .lettering import badge, fit, scaled, signed
from .sheet import Grid, Sheet, UserAxes, open_sheet

FAULT_HEIGHT = 1.5

Points = tuple[tuple[float, float, float, float], ...]
"""Each size, with the least, the mean and the greatest value of its seeds."""

_AGREES = 0.02
_MEANINGS_BY_KIND = {
    (kinds.ATTENTION_SCALE.label, "twin_init"): Meaning("attention scale", "", is_relative=True),
    (kinds.SCHEDULE_DEPARTS.label, "lr"): Meaning("learning rate", "", is_relative=True),
}
"""Where a finding's kind says more of its curve than the quantity does."""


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


def plot_finding(
    report: Report,
    finding: Finding,
    *,
    ax: UserAxes = None,
    fig: FigureBase | None = None,
    verdict: bool = True,
) -> Figure:
    """Draw the quantity that a finding cites against the model's size, beside a flat line.

    Args:
        ax: Your own axes.
        fig: Your own figure or subfigure.
        verdict: Whether the line has the colour of a fault or of a warning.

    Raises:
        ValueError: If the finding cites no exponent, or the report lacks the data behind it.
    """
    if not len(points := _drawable_points(report, finding)):
        raise ValueError(f"The finding {finding.kind!r} cites no numbers that could be drawn.")
    is_fault = report.verdict == "fail" and any(finding is other for other in report.findings)
    colour = VERDICT_COLOURS["fail" if is_fault else "inconclusive"]
    with open_sheet(ax, fig) as sheet:
        grid = Grid(widths=[2.85], heights=[1.5], left=0.55, right=0.1, top=0.4, bottom=0.5)
        ((axes,),) = sheet.lay_out(grid)
        _draw_points(axes, points, finding, colour if verdict else INK)
        set_title(axes, _heading(finding), weight="bold", size=9)
        set_xlabel(axes, report.axis)
    return sheet.figure


def draw_fault(axes: Axes, report: Report, *, verdict: bool, label: str = "") -> None:
    """A failed check's first finding, as a panel of a figure whose other panels do not show it."""
    finding = report.findings[0]
    if len(points := _drawable_points(report, finding)):
        _draw_points(axes, points, finding, VERDICT_COLOURS["fail"] if verdict else INK)
        set_xlabel(axes, report.axis)
        heading = _heading(finding)
    else:
        leave_blank(axes, f"{finding.kind}: {abbreviate(finding.names, 3)}. {finding.advice}")
        heading = "A fault that has no curve"
    if verdict:
        heading = f"{badge(1)} {heading}"
    set_title(axes, f"{label}: {heading}" if label else heading, weight="bold", size=9)


def write_verdicts(sheet: Sheet, reports: Mapping[str, Report]) -> None:
    """Above a figure: one check's headline and first finding, or the verdicts of several."""
    (label, report), *others = reports.items()
    if others or label:
        line = ". ".join(f"{name}: {own.verdict.upper()}" for name, own in reports.items())
        write_headline(sheet, [line], brief=line, colour=INK)
        return
    sentences = [report.headline]
    if report.findings:
        sentences.append(f"{badge(1)} {report.findings[0].summary}")
    brief, colour = report.verdict.upper(), VERDICT_COLOURS[report.verdict]
    write_headline(sheet, sentences, brief=brief, colour=colour)


def _drawable_points(report: Report, finding: Finding) -> Array:
    points = np.array(cited_points(report, finding)).reshape(-1, 4)
    return points[points[:, 2] > 0]


def _heading(finding: Finding) -> str:
    meaning = _MEANINGS_BY_KIND.get((finding.kind, finding.quantity))
    meaning = meaning or MEANINGS.get(finding.quantity, Meaning(finding.quantity, ""))
    words = meaning.named().removeprefix("the ")
    return words[:1].upper() + words[1:]


def _draw_points(axes: Axes, points: Array, finding: Finding, colour: str) -> None:
    sizes, low, mean, high = points.T
    set_size_axis(axes, sizes)
    least, most = min(low[low > 0], default=mean.min()), high.max()
    slack = max(10 * least / most, 1.7) ** 0.5  # At least a decade, so that flat looks flat.
    headroom = (most / least * slack**2) ** 0.15  # For the name.
    set_value_axis(axes, (least / slack, most * slack * headroom))
    axes.grid(axis="y")
    axes.fill_between(sizes, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.plot(sizes[[0, -1]], mean[[0, 0]], color=MUTED, linestyle=(0, (3, 2)), linewidth=1)
    axes.plot(sizes, mean, color=colour, marker="o", markersize=3.5, linewidth=1.6)
    lift = 4 if mean[-1] > mean[0] else -4
    labels = [(signed(finding.exponent), mean[-1], colour, lift), ("flat", mean[0], MUTED, -lift)]
    for text, height, tint, offset in labels:
        place = (sizes[-1], height), (4, offset), "data", "offset points"
        axes.annotate(text, *place, color=tint, size=scaled(7.5), va="center")
    where = [display(name) for name in finding.names[:1]]
    if finding.t is not None:
        where.append(f"t={finding.t}")
    text = fit(", ".join(where), 0.96 * size_of(axes)[0], 7.5)
    axes.text(0.02, 0.975, text, va="top", size=scaled(7.5), transform=axes.transAxes)
