"""A search's loss against each of its values, and how much each of them matters."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from ..transfer import Range, TuneReport
from ..transfer.grid import label
from .canvas import INK, MUTED, VERDICT_COLOURS, Canvas, house_style, set_title, shorten
from .sweep import write_key

_COLUMNS = 4
_LEFT, _TOP, _WIDTH, _HEIGHT, _GAP, _ROW = 0.8, 1.05, 2.35, 1.9, 0.25, 2.75
_TRIAL: dict[str, Any] = {"marker": "o", "markersize": 3.5, "color": "#3b6ea5", "alpha": 0.65}
_STOPPED: dict[str, Any] = {"marker": "x", "markersize": 4, "color": "#a9b2bd"}
_START: dict[str, Any] = {"marker": "s", "markersize": 6.5, "color": INK, "fillstyle": "none"}
_WINNER: dict[str, Any] = {"marker": "D", "markersize": 7.5, "color": "#e07b00", "mec": "white"}


@house_style()
def plot_search(report: TuneReport) -> Canvas:
    """Draw each trial's loss against each value, the most important first, and then in order."""
    names = sorted(report.space, key=lambda name: -report.importances.get(name, 0))
    columns = min(_COLUMNS, max(len(names) + 1, 3))
    rows, limits = math.ceil((len(names) + 1) / columns), _loss_limits(report)
    figure = Canvas(figsize=(_LEFT + columns * (_WIDTH + _GAP), _TOP + rows * _ROW - 0.1))
    story = report.headline.partition(": ")[2]
    figure.write(_LEFT, 0.32, shorten(story[0].upper() + story[1:], 30 * columns), weight="bold")
    for index, name in enumerate([*names, "trial"]):
        row, column = divmod(index, columns)
        top = _TOP + row * _ROW
        axes = figure.panel(_LEFT + column * (_WIDTH + _GAP), top, _WIDTH, _HEIGHT, ylim=limits)
        _draw_trials(axes, report, _places(axes, report, name))
        _write_title(axes, report, name)
        axes.tick_params(labelleft=column == 0)
        if column == 0:
            figure.write(0.2, top + _HEIGHT / 2, "loss", rotation=90, ha="center", color=MUTED)
    marks = {"trial": _TRIAL, "stopped or higher": _STOPPED, "start": _START, "winner": _WINNER}
    entries = [Line2D([], [], linestyle="", label=text, **mark) for text, mark in marks.items()]
    write_key(figure, _TOP + rows * _ROW - 0.45, entries)
    return figure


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
        axes.set_xticks(range(len(labels)), [shorten(text, 32 // len(labels)) for text in labels])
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


def _write_title(axes: Axes, report: TuneReport, name: str) -> None:
    title = "in the order of the trials" if name == "trial" else shorten(name, 30)
    set_title(axes, title, loc="left", pad=17)
    rise = report.importances.get(name)
    remarks = (
        [] if rise is None else [f"{rise:+.3f} if off" if rise < math.inf else "diverges if off"]
    )
    is_edge = name in report.edges
    colour = VERDICT_COLOURS["inconclusive"] if is_edge else MUTED
    text = ", ".join(remarks + ["on the edge"] * is_edge)
    axes.annotate(text, (0, 1.03), xycoords="axes fraction", color=colour, size=8.5)
