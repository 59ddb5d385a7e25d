"""Two or more checks side by side, made to be read at a glance."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D

from ..coord_check import Report
from ..coord_check.fitting.fit import Array
from ..coord_check.tolerances import GROWTH, VANISHING
from .axes import leave_blank, set_size_axis, set_title, set_value_axis, set_xlabel
from .canvas import TOLERATED
from .curves import Lines
from .evidence import choose_quantities, curves_of, hides_fault, labelled, title
from .findings import FAULT_HEIGHT, draw_fault
from .headings import Heading, write_headings
from .lettering import after_steps, badge
from .palette import Palette, by_layer
from .panel import draw_curves, mark_entries, value_limits
from .sheet import Grid, UserAxes, open_sheet

_WIDTH, _HEIGHT = 4.5, 2.35


@dataclass(frozen=True)
class _Row:
    """One quantity, with each check's lines, or None where that did not record it."""

    title: str
    checks: Sequence[Lines | None]
    is_relative: bool = False

    @property
    def drawn(self) -> list[Lines]:
        return [curves for curves in self.checks if curves]


def plot_comparison(
    reports: Mapping[str, Report],
    *,
    ax: UserAxes = None,
    fig: FigureBase | None = None,
    verdict: bool = True,
) -> Figure:
    """Draw checks beside each other on shared axes, each under its label and verdict.

    The first row has the activations at the last step that all share. The second has the
    effective updates on which a verdict rests, each at its first step and as a multiple of its
    value in the smallest model, over the wedge of tolerated exponents. If a failed check's first
    fault shows in neither, its own evidence stands above them.

    Args:
        ax: Your own axes: those two rows, with a column for each check.
        fig: Your own figure or subfigure.
        verdict: Whether to write the verdicts, and the findings' numbers.
    """
    named = labelled(reports)
    checks = list(named.values())
    rows = _choose_rows(checks)
    drawn = [curves for row in rows for curves in row.drawn]
    palette = by_layer(name for curves in drawn for name in curves.names)
    sizes = np.unique(np.concatenate([curves.sizes for curves in drawn]))
    hidden = [
        hides_fault(report, filter(None, (row.checks[column] for row in rows)))
        for column, report in enumerate(checks)
    ]
    has_faults = any(hidden) and ax is None
    with open_sheet(ax, fig) as sheet:
        panels = sheet.lay_out(_grid(len(rows), len(checks), has_faults))
        if has_faults:
            _draw_faults(panels[0], checks, hidden, verdict)
        for own, row in zip(panels[-len(rows) :], rows, strict=True):
            _draw_row(own, row, sizes, palette, verdict)
        for axes in panels[-1]:
            set_xlabel(axes, checks[0].axis)
        headings = [_heading(name, report, verdict) for name, report in named.items()]
        write_headings(sheet, panels[0], headings)
        entries = palette.entries + mark_entries(sheet.panels, drawn)
        if rows[-1].is_relative:
            entries.append(Line2D([], [], color=TOLERATED, linewidth=8, label="within tolerance"))
        sheet.add_key(entries)
    return sheet.figure


def _choose_rows(reports: list[Report]) -> list[_Row]:
    first, *others = choose_quantities(reports, None, "l1")
    levels = [curves_of(report, first) for report in reports]
    last = min(int(curves.steps.max()) for curves in levels if curves)
    heading = f"{title(first)} (l1) {after_steps(last)}"
    if first == "activation":
        heading += ": none should rise"
    rows = [_Row(heading, [curves and curves.at(last) for curves in levels])]
    if "update" in others:
        updates = [curves_of(report, "update") for report in reports]
        moves = [curves and curves.first_moves().relative() for curves in updates]
        heading = "First effective updates, relative to the smallest model"
        rows.append(_Row(heading, moves, is_relative=True))
    return rows


def _grid(rows: int, columns: int, has_faults: bool) -> Grid:
    widths, heights = [_WIDTH] * columns, [_HEIGHT] * rows
    if has_faults:  # Each has a y axis of its own, whose numbers need a wider gap.
        return Grid(widths=widths, heights=[FAULT_HEIGHT, *heights], column_gap=0.65, row_gap=0.8)
    return Grid(widths=widths, heights=heights, left=0.6)


def _draw_faults(row: list[Axes], checks: list[Report], hidden: list[bool], verdict: bool) -> None:
    for axes, report, is_hidden in zip(row, checks, hidden, strict=True):
        if is_hidden:
            draw_fault(axes, report, verdict=verdict)
        else:
            axes.set_axis_off()


def _draw_row(panels: list[Axes], row: _Row, sizes: Array, palette: Palette, verdict: bool) -> None:
    limits = value_limits(row.drawn, also=_wedge(sizes) if row.is_relative else ())
    for axes, curves in zip(panels, row.checks, strict=True):
        set_title(axes, row.title, size=10)
        if curves is None:
            leave_blank(axes, "not recorded")
            continue
        set_size_axis(axes, sizes)
        set_value_axis(axes, limits, unit="x" if row.is_relative else "")
        axes.tick_params(labelleft=curves is row.drawn[0])
        if row.is_relative:
            edges = _wedge(curves.sizes)
            axes.fill_between(curves.sizes, *edges, color=TOLERATED, linewidth=0, zorder=0)
        draw_curves(axes, curves, palette, weight=1.15, numbered=verdict)


def _wedge(sizes: Array) -> Array:
    return (sizes / sizes[0]) ** np.array([[VANISHING], [GROWTH]])


def _heading(name: str, report: Report, verdict: bool) -> Heading:
    if not verdict:
        return Heading(name)
    if report.findings:
        return Heading(name, report.verdict, f"{badge(1)} {report.findings[0].summary}")
    has_updates = (report.data["quantity"] == "update").any()
    found = "No fault found" if has_updates else "No fault found in the activations alone"
    return Heading(name, report.verdict, f"{found}: {report.headline.partition(': ')[2]}.")
