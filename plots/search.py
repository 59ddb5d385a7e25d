"""A search's loss against each of its values, and how much each of them matters."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from ..transfer import Range, TuneReport
from ..transfer.grid import label
from .axes import TITLE_SIZE, set_title, size_of
from .canvas import INK, MUTED, VERDICT_COLOURS
from .headings import write_headline
from .lettering import fit, scaled, text_width
from .sheet import Grid, UserAxes, open_sheet

_COLUMNS, _WIDTH, _HEIGHT = 4, 2.35, 1.9
_TRIAL: dict[str, Any] = {"marker": "o", "markersize": 3.5, "color": "#3b6ea5", "alpha": 0.65}
_STOPPED: dict[str, Any] = {"marker": "x", "markersize": 4, "color": "#a9b2bd"}
_START: dict[str, Any] = {"marker": "s", "markersize": 6.5, "color": INK, "fillstyle": "none"}
_WINNER: dict[str, Any] = {"marker": "D", "markersize": 7.5, "color": "#e07b00", "mec": "white"}


def plot_search(
    report: TuneReport, *, ax: UserAxes = None, fig: FigureBase | None = None, verdict: bool = True
) -> Figure:
    """Draw each trial's loss against each value, the most important first, and then in order.

    Args:
        ax: Your own axes, one for each value, and one more for the order of the trials.
        fig: Your own figure or subfigure.
        verdict: Whether to write the result above the panels.
    """
    rises, edges = report.importances, report.edges
    names = [*sorted(report.space, key=lambda name: -rises.get(name, 0)), "trial"]
    columns = min(_COLUMNS, len(names)) if ax is None else len(names)
    widths, heights = [_WIDTH] * columns, [_HEIGHT] * math.ceil(len(names) / columns)
    with open_sheet(ax, fig) as sheet:
        rows = sheet.lay_out(
            Grid(widths=widths, heights=heights, row_gap=0.85, top=0.55, bottom=0.35)
        )
        for index, name in enumerate(names):
            axes = sheet.panels[index]
            axes.set_ylim(_loss_limits(report))
            _draw_trials(axes, report, _places(axes, report, name))
            _write_title(axes, name, rises.get(name), is_edge=name in edges)
            axes.tick_params(labelleft=index % columns == 0)
        for axes in sheet.panels[len(names) :]:
            axes.set_axis_off()
        for row in rows:
            row[0].set_ylabel("loss")
        if verdict:
            write_headline(sheet, [report.headline], brief=f"Loss {report.loss:.4f}", colour=INK)
        marks = {"trial": _TRIAL, "stopped or higher": _STOPPED, "start": _START, "winner": _WINNER}
        sheet.add_key(
            [Line2D([], [], linestyle="", label=text, **mark) for text, mark in marks.items()]
        )
    return sheet.figure


def _loss_limits(report: TuneReport) -> tuple[float, float]:
    """The worst trials leave the panel, or they would flatten the others. The start stays."""
    losses = report.trials["loss"][np.isfinite(report.trials["loss"])]
    if losses.empty:
        return 0.0, 1.0
    low, high = losses.min(), max(losses.quantile(0.9), losses.get(0, -math.inf))
    span = high - low or abs(low) or 1.0
    return low - 0.07 * span, high + 0.15 * span


def _places(axes: Axes, report: TuneReport, name: str) -> pd.Series:
    """Set up the x axis, and give each trial's place on it."""
    values, tried = report.space.get(name), report.trials[name]
    if isinstance(values, list):
        labels = [label(choice) for choice in values]
        room = size_of(axes)[0] / len(labels)
        axes.set_xticks(range(len(labels)), [fit(text, room) for text in labels])
        axes.set_xlim(-0.5, len(labels) - 0.5)
        return tried.map(labels.index)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=values is None))
    if isinstance(values, Range):
        if values.is_log and values.high > 8 * values.low:
            axes.set_xscale("log")
            steps = (1, 3) if values.high < 100 * values.low else (1,)
            axes.xaxis.set_major_locator(LogLocator(subs=steps, numticks=6))
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.xaxis.set_minor_locator(NullLocator())
        ends, full_height = [values.low, values.high], axes.get_xaxis_transform()
        axes.vlines(ends, 0, 1, _STOPPED["color"], "dotted", lw=0.7, transform=full_height)
    return tried


def _draw_trials(axes: Axes, report: TuneReport, places: pd.Series) -> None:
    low, high = axes.get_ylim()
    losses, numbers = report.trials["loss"], report.trials["trial"]
    is_shown = losses < high - 0.08 * (high - low)
    heights = losses.where(is_shown, high - 0.03 * (high - low))
    groups = [(is_shown, _TRIAL), (~is_shown, _STOPPED)]
    for chosen, mark in [*groups, (numbers == 0, _START), (numbers == report.winner, _WINNER)]:
        axes.plot(places[chosen], heights[chosen], linestyle="", **mark)
    axes.grid(axis="y")


def _write_title(axes: Axes, name: str, rise: float | None, *, is_edge: bool) -> None:
    width, title = size_of(axes)[0], "in the order of the trials"
    if name != "trial":
        is_short = text_width(name, TITLE_SIZE) <= width
        title = name if is_short else fit(name.split(".", 1)[-1], width, TITLE_SIZE)
    set_title(axes, title, pad=scaled(17))
    remarks, colour = [], MUTED
    if rise is not None:
        remarks.append(f"{rise:+.3f} if off" if rise < math.inf else "diverges if off")
    if is_edge:
        remarks.append("on the edge")
        colour = VERDICT_COLOURS["inconclusive"]
    text = fit(", ".join(remarks), width, 8.5)
    axes.annotate(
        text, (0, 1), (0, 4), "axes fraction", "offset points", c=colour, size=scaled(8.5)
    )
