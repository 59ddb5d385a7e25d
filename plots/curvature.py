"""The whole model's curvature against its size, with several checks in the same panel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D

from ..coord_check import Report
from .axes import set_size_axis, set_title, set_value_axis, set_xlabel
from .curves import Lines
from .evidence import curves_of, labelled, title
from .lettering import after_steps, scaled, shorten, signed
from .palette import COLOURS, MARKERS
from .panel import legible, value_limits
from .sheet import Grid, UserAxes, open_sheet

_QUANTITIES = ("sharpness", "scaled_sharpness", "hessian_trace", "scaled_trace")
_WIDTH, _HEIGHT = 3.9, 2.6

_Looks = Mapping[str, tuple[str, str]]
"""Each check's colour and marker."""


def curvatures_in(reports: Iterable[Report]) -> list[str]:
    present = {quantity for report in reports for quantity in report.data["quantity"].unique()}
    return [quantity for quantity in _QUANTITIES if quantity in present]


def plot_curvature(
    reports: Report | Mapping[str, Report], *, ax: UserAxes = None, fig: FigureBase | None = None
) -> Figure:
    """Draw sharpness and the Hessian's trace, raw and scaled, at the first and the last step.

    Args:
        ax: Your own axes, one for each of those quantities that was recorded.
        fig: Your own figure or subfigure.
    """
    named = labelled(reports)
    if not (quantities := curvatures_in(named.values())):
        raise ValueError("No curvature was recorded. Check with the probe sharpness or hessian.")
    looks = dict(zip(named, cycle(zip(COLOURS, MARKERS, strict=False)), strict=False))
    rows = 2 if len(quantities) == 4 else 1
    widths = [_WIDTH] * (len(quantities) // rows)
    entries: dict[tuple[str, int], Line2D] = {}
    with open_sheet(ax, fig) as sheet:
        sheet.lay_out(Grid(widths=widths, heights=[_HEIGHT] * rows, column_gap=0.7, row_gap=0.9))
        for axes, quantity in zip(sheet.panels, quantities, strict=True):
            set_title(axes, title(quantity), weight="bold", size=10)
            set_xlabel(axes, next(iter(named.values())).axis)
            found = {name: curves_of(report, quantity) for name, report in named.items()}
            entries |= _draw(axes, {name: own for name, own in found.items() if own}, looks)
        sheet.add_key(list(entries.values()))
    return sheet.figure


def _draw(axes: Axes, checks: Mapping[str, Lines], looks: _Looks) -> dict[tuple[str, int], Line2D]:
    """Returns the lines, by check and step."""
    set_size_axis(axes, np.unique(np.concatenate([curves.sizes for curves in checks.values()])))
    ends = {name: sorted({int(c.steps.min()), int(c.steps.max())}) for name, c in checks.items()}
    shown = {(name, t): checks[name].at(t) for name in checks for t in ends[name]}
    set_value_axis(axes, value_limits(shown.values()))
    axes.grid(axis="y")
    lines = {}
    for (name, t), curves in shown.items():
        label, (colour, marker) = f"{shorten(name, 12)} {after_steps(t)}".strip(), looks[name]
        is_last = t == ends[name][-1]
        style = marker + ("-" if is_last else ":")
        (lines[name, t],) = axes.plot(
            curves.sizes, curves.mean[0], style, c=colour, ms=4, label=label
        )
        band = curves.sizes, curves.low[0], curves.high[0]
        axes.fill_between(*band, color=colour, alpha=0.15 if is_last else 0.07, linewidth=0)
        _mark(axes, curves, colour, with_exponent=is_last)
    return lines


def _mark(axes: Axes, curves: Lines, colour: str, *, with_exponent: bool) -> None:
    """A cross on the top edge where a run diverged, and the slope at the line's end."""
    diverged = curves.sizes[curves.diverged[0]]
    if len(diverged):
        edge = axes.get_xaxis_transform()
        axes.plot(diverged, np.ones(len(diverged)), "x", c=colour, transform=edge, clip_on=False)
    finite = np.flatnonzero(curves.mean[0] > 0)
    if with_exponent and len(finite) > 1:
        end = curves.sizes[finite[-1]], curves.mean[0, finite[-1]]
        place = end, (4, 0), "data", "offset points"
        slope = signed(curves.exponents[0])
        axes.annotate(slope, *place, va="center", color=legible(colour), size=scaled(7.5))
