"""The coordinate check's own figure: a row for each quantity, a panel for each step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase

from ..coord_check import Report
from .axes import leave_blank, set_size_axis, set_title, set_value_axis, set_xlabel, set_ylabel
from .canvas import MUTED
from .curves import Lines
from .evidence import choose_quantities, choose_steps, curves_of, hides_fault, labelled, title
from .findings import FAULT_HEIGHT, draw_fault, write_verdicts
from .palette import Palette, by_layer
from .panel import draw_curves, mark_entries, value_limits
from .sheet import Grid, UserAxes, open_sheet

_WIDTH, _HEIGHT = 2.6, 2.2

Rows = Mapping[tuple[str, str], Lines]
"""By quantity and by the label of a report."""


def plot_coordinates(
    reports: Report | Mapping[str, Report],
    *,
    quantities: Sequence[str] | None = None,
    steps: Sequence[int] | None = None,
    statistic: str = "l1",
    ax: UserAxes = None,
    fig: FigureBase | None = None,
    verdict: bool = True,
) -> Figure:
    """Draw each recorded tensor against the size of the model, log-log. Under muP none rises.

    Args:
        reports: A report, or several by label, whose rows then share their axes.
        quantities: One row each. By default activations, effective updates, attention logits,
            probes, and whatever else a finding cites. If a failed check's first fault shows in
            none of those, its own evidence stands above them.
        steps: One column each. By default all, or six of a longer run.
        statistic: The column of ``report.data`` to draw.
        ax: Your own axes, one for each quantity and step.
        fig: Your own figure or subfigure.
        verdict: Whether to write the verdict, and the findings' numbers.
    """
    named = labelled(reports)
    rows = {
        (quantity, name): curves
        for quantity in choose_quantities(named.values(), quantities, statistic)
        for name, report in named.items()
        if (curves := curves_of(report, quantity, statistic)) is not None
    }
    steps = choose_steps(named.values(), rows.values(), steps)
    palette = by_layer(name for curves in rows.values() for name in curves.names)
    faulty = _with_hidden_faults(named, rows, steps) if quantities is None and ax is None else []
    heights = [FAULT_HEIGHT] * len(faulty) + [_HEIGHT] * len(rows)
    widths = [max(_WIDTH, 4.5 / len(steps))] * len(steps)
    with open_sheet(ax, fig) as sheet:
        panels = sheet.lay_out(Grid(widths=widths, heights=heights, column_gap=0.14, row_gap=0.8))
        for name, (first, *others) in zip(faulty, panels, strict=False):
            draw_fault(first, named[name], verdict=verdict, label=name)
            for axes in others:
                axes.set_axis_off()
        _draw_rows(panels[len(faulty) :], rows, steps, palette, statistic, verdict)
        for axes in panels[-1]:
            if axes.get_frame_on():
                set_xlabel(axes, next(iter(named.values())).axis)
        if verdict:
            write_verdicts(sheet, named)
        sheet.add_key(palette.entries + mark_entries(sheet.panels, rows.values()))
    return sheet.figure


def _with_hidden_faults(reports: Mapping[str, Report], rows: Rows, steps: list[int]) -> list[str]:
    def drawn(label: str) -> list[Lines]:
        return [curves.at(t) for (_, name), curves in rows.items() if name == label for t in steps]

    return [label for label, report in reports.items() if hides_fault(report, drawn(label))]


def _draw_rows(
    panels: list[list[Axes]],
    rows: Rows,
    steps: list[int],
    palette: Palette,
    statistic: str,
    verdict: bool,
) -> None:
    sizes = np.unique(np.concatenate([curves.sizes for curves in rows.values()]))
    for row, ((quantity, name), curves) in zip(panels, rows.items(), strict=True):
        peers = [peer.at(t) for (kind, _), peer in rows.items() if kind == quantity for t in steps]
        limits, recorded = value_limits(peers), [t for t in steps if t in curves.steps]
        for axes, step in zip(row, steps, strict=True):
            if step not in recorded:
                leave_blank(axes, "nothing has moved yet" if step == 1 else "not recorded")
                continue
            set_size_axis(axes, sizes)
            set_value_axis(axes, limits)
            set_title(axes, "t=1 (before training)" if step == 1 else f"t={step}", colour=MUTED)
            axes.tick_params(labelleft=step == recorded[0])
            draw_curves(axes, curves.at(step), palette, numbered=verdict)
        heading = f"{title(quantity)} ({statistic})"
        set_ylabel(row[0], f"{name}: {heading}" if name else heading)
