"""What the runs of a sweep logged, step by step."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ..transfer import SweepReport, Transfer
from ..transfer.grid import spell
from .axes import set_title, set_value_axis, set_xlabel
from .canvas import RULE
from .headings import Heading, write_headings
from .sheet import Grid, UserAxes, open_sheet
from .sweep import WIDTH, size_colours, size_entries

_HEIGHT = 1.45
_MOST_ROWS = 8
_TITLES = {
    "loss": "Training loss",
    "gradient_norm": "Gradient norm",
    "rate": "Highest learning rate",
}
_LOGARITHMIC = ("gradient_norm",)


def plot_training(
    report: SweepReport, *, ax: UserAxes = None, fig: FigureBase | None = None
) -> Figure:
    """Draw the runs at the value that is best at the base size, as a user would transfer it.

    The other runs' losses lie behind them in grey.

    Args:
        ax: Your own axes: a row for each logged quantity, and a column for each parametrization.
        fig: Your own figure or subfigure.
    """
    if report.curves.empty:
        raise ValueError("This sweep has no training curves. They are in its training.csv.")
    rows = _rows(report)
    chosen = {name: _chosen(report, transfer) for name, transfer in report.transfers.items()}
    with open_sheet(ax, fig) as sheet:
        grid = Grid(widths=[WIDTH] * len(chosen), heights=[_HEIGHT] * len(rows), row_gap=0.58)
        panels = sheet.lay_out(grid)
        for row, (split, name, title) in zip(panels, rows, strict=True):
            logged = report.curves[report.curves["split"] == split]
            is_chosen = logged[report.key] == logged["parametrization"].map(chosen)
            for axes, (scheme, value) in zip(row, chosen.items(), strict=True):
                _set_limits(axes, logged.loc[is_chosen, name], name)
                _draw(axes, logged[logged["parametrization"] == scheme], report, name, value)
                set_title(axes, title)
                axes.tick_params(labelleft=axes is row[0])
        for axes in panels[-1]:
            set_xlabel(axes, "step")
        headings = [
            Heading(f"{report.transfers[scheme].title} at {report.key} {spell(value)}")
            for scheme, value in chosen.items()
        ]
        write_headings(sheet, panels[0], headings)
        others = Line2D([], [], color=RULE, linewidth=1, label="other values")
        sheet.add_key([*size_entries(report), others])
    return sheet.figure


def _rows(report: SweepReport) -> list[tuple[str, str, str]]:
    """The split, the column and the title of each row of panels."""
    curves = report.curves
    if (curves["split"] == "metric").all():
        return [("metric", "loss", "The script's metric")]
    left_out = {*report.data.columns, "step", "split", "perplexity", "cross_entropy"}
    names = [name for name in curves.columns if name not in left_out]
    rows = [("train", name, _TITLES.get(name, name)) for name in ["loss", *names]]
    if curves.loc[curves["split"] == "validation", "step"].nunique() > 1:
        rows.insert(1, ("validation", "loss", "Validation loss"))
    return rows[:_MOST_ROWS]


def _chosen(report: SweepReport, transfer: Transfer) -> Any:
    data = report.data
    runs = data[(data["parametrization"] == transfer.name) & (data[report.axis] == transfer.base)]
    return runs.groupby(report.key, sort=False)["loss"].mean().idxmin()


def _set_limits(axes: Axes, values: pd.Series, name: str) -> None:
    """The same for all parametrizations, and blind to the heights that a diverging run reaches."""
    finite = values[np.isfinite(values) & ((values > 0) | (name not in _LOGARITHMIC))]
    if finite.empty:
        return
    low, high = finite.min(), finite.max()
    if name in _LOGARITHMIC:
        set_value_axis(axes, (low / 1.5, min(high, 1e4 * finite.median()) * 1.5))
        return
    high = min(high, low + 3 * (finite.quantile(0.9) - low) + abs(low))
    span = high - low or abs(low) or 1.0
    axes.set_ylim(low - 0.06 * span, high + 0.06 * span)


def _draw(axes: Axes, logged: pd.DataFrame, report: SweepReport, name: str, value: Any) -> None:
    colours = size_colours(report)
    for (size, at), runs in logged.groupby([report.axis, report.key], sort=False):
        mean = runs.groupby("step")[name].mean().replace([np.inf, -np.inf], np.nan)
        if at == value:
            axes.plot(mean.index, mean.to_numpy(), color=colours[size], linewidth=1.4, zorder=3)
        elif name == "loss":
            axes.plot(mean.index, mean.to_numpy(), color=RULE, linewidth=0.5, alpha=0.7)
    axes.set_xlim(0, report.curves["step"].max())
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")
