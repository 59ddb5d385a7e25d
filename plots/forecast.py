"""A forecast beside its back-tests, and the target's curve in its band."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import (
    FuncFormatter,
    LogLocator,
    MaxNLocator,
    NullFormatter,
    PercentFormatter,
)

from ..coord_check.fitting.fit import Array
from ..transfer.grid import spell, spell_count
from .axes import leave_blank, set_title, set_xlabel, set_ylabel, size_of
from .canvas import INK, MUTED, VERDICT_COLOURS
from .headings import write_headline
from .lettering import scaled
from .palette import COLOURS
from .sheet import Grid, Sheet, UserAxes, open_sheet

if TYPE_CHECKING:  # Its fits import scipy's optimizers, which other figures need not wait for.
    from ..transfer.forecasting.report import Forecast, ForecastReport

_WIDTH, _HEIGHT = 4.6, 3.1
_BLUE, _RED = COLOURS[0], COLOURS[3]
_TITLES = {"loss": "loss", "lr": "best learning rate", "batch_size": "best batch size"}
_TARGET: dict[str, Any] = {"fmt": "D", "color": _RED, "markersize": 5.5, "capsize": 3, "zorder": 4}
_TARGET["label"] = "target, 95%"
_BAND: dict[str, Any] = {"color": _BLUE, "alpha": 0.15, "linewidth": 0, "label": "95%"}
_MOST_VECTOR_DOTS = 2000


def plot_forecast(
    report: ForecastReport,
    quantity: str = "loss",
    *,
    ax: UserAxes = None,
    fig: FigureBase | None = None,
    verdict: bool = True,
) -> Figure:
    """Draw the runs, the fit and the targets, with the back-tests beside them.

    Args:
        quantity: "loss", or "lr" or "batch_size" where the runs sweep those.
        ax: Your own axes, for the fit alone. ``plot_back_tests`` draws the other panel.
        fig: Your own figure or subfigure, for both panels.
        verdict: Whether to write the verdict above them.
    """
    _require(report, quantity)
    with open_sheet(ax, fig) as sheet:
        panels = _lay_out(sheet, 2 if sheet.is_whole else 1)
        _draw_fit(panels[0], report, quantity)
        if sheet.is_whole:
            _draw_back_tests(panels[1], report, quantity)
            set_title(panels[0], "Fit")
            set_title(panels[1], "Back-tests")
        _finish(sheet, report, verdict)
    return sheet.figure


def plot_back_tests(
    report: ForecastReport,
    quantity: str = "loss",
    *,
    ax: UserAxes = None,
    fig: FigureBase | None = None,
) -> Figure:
    """Draw the error of each held-out size against its distance, and the targets' intervals."""
    _require(report, quantity)
    with open_sheet(ax, fig) as sheet:
        _draw_back_tests(_lay_out(sheet, 1)[0], report, quantity)
        _finish(sheet, report, verdict=False)
    return sheet.figure


def plot_forecast_curve(
    report: ForecastReport,
    *,
    ax: UserAxes = None,
    fig: FigureBase | None = None,
    verdict: bool = True,
) -> Figure:
    """Draw the first target's band over training, with the large run's log if there is one.

    Beside it stands the same relative to the forecast, unless ``ax`` is given.
    """
    if not report.forecasts[0].curve:
        raise ValueError("This forecast has no curve. That needs the curves of four sizes or more.")
    with open_sheet(ax, fig) as sheet:
        panels = _lay_out(sheet, 2 if sheet.is_whole else 1)
        _draw_curve(panels[0], report, relative=False)
        if sheet.is_whole:
            _draw_curve(panels[1], report, relative=True)
            set_title(panels[0], report.forecasts[0].title)
            set_title(panels[1], "The same, against the forecast")
        _finish(sheet, report, verdict)
    return sheet.figure


def _require(report: ForecastReport, quantity: str) -> None:
    if quantity not in report.trends:
        raise ValueError(f"This forecast has {', '.join(report.trends)}, and no {quantity!r}.")


def _lay_out(sheet: Sheet, panels: int) -> list[Axes]:
    grid = Grid(widths=[_WIDTH] * panels, heights=[_HEIGHT], column_gap=1.0, right=0.3, bottom=0.7)
    return sheet.lay_out(grid)[0]


def _finish(sheet: Sheet, report: ForecastReport, verdict: bool) -> None:
    if verdict:
        colour = VERDICT_COLOURS[report.verdict]
        write_headline(sheet, [report.headline], brief=report.verdict.upper(), colour=colour)
    entries: dict[str, Any] = {}
    for axes in sheet.panels:
        handles, labels = axes.get_legend_handles_labels()
        entries |= zip(labels, handles, strict=True)
    sheet.add_key(list(entries.values()))


def _draw_back_tests(axes: Axes, report: ForecastReport, quantity: str) -> None:
    tests = report.back_tests.query("quantity == @quantity")
    if tests.empty:
        leave_blank(axes, "Too few sizes for a back-test")
        return
    axes.axhline(0, color=MUTED, linewidth=0.8)
    errors = tests["measured"] / tests["predicted"] - 1
    distances = tests["distance"].to_numpy()
    _dots(axes, distances, errors.to_numpy(), color=_BLUE, marker="s", label="held out")
    largest = report.trends[quantity].sizes.prod(1).max()
    for one in report.forecasts:
        value, interval = _told(one, quantity)
        if value and interval:
            bar = np.abs(np.array(interval)[:, None] / value - 1)
            axes.errorbar(math.prod(one.at.values()) / largest, 0, bar, **_TARGET)
    _log_axis(axes, "x", lambda ratio: f"{spell_count(ratio)}x")
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    set_xlabel(axes, f"{_scale_name(report)}, over the largest that was fitted")
    set_ylabel(axes, f"{_TITLES[quantity]}, above the forecast")
    axes.grid(axis="y")


def _told(one: Forecast, quantity: str) -> tuple[float | None, tuple[float, float] | None]:
    if quantity == "loss":
        return one.loss, one.interval
    return one.settings[quantity].value, one.settings[quantity].interval


def _scale_name(report: ForecastReport) -> str:
    return " x ".join(report.names)


def _dots(axes: Axes, x: Array, y: Array, **options: Any) -> None:
    area, is_dense = float(np.clip(1500 / len(x), 6, 24)), len(x) > _MOST_VECTOR_DOTS
    axes.scatter(x, y, area, zorder=3, rasterized=is_dense, **{"linewidths": 0, **options})


def _log_axis(axes: Axes, name: Literal["x", "y"], label: Callable[[float], str]) -> None:
    """Logarithmic, with as many plain labels as its span has room for."""
    axes.set(**{f"{name}scale": "log"})
    axis = axes.xaxis if name == "x" else axes.yaxis
    decades = np.ptp(np.log10(axis.get_view_interval()))
    count = int(np.clip(size_of(axes)[0] / scaled(0.55), 2, 8)) if name == "x" else 8
    if decades < 0.7:
        axis.set_major_locator(MaxNLocator(count, steps=[1, 2, 5, 10]))
    else:
        axis.set_major_locator(
            LogLocator(subs=(1, 2, 5) if 3.2 * decades < count else (1,), numticks=count)
        )
    axis.set_major_formatter(FuncFormatter(lambda value, _: label(value)))
    axis.set_minor_formatter(NullFormatter())
    axes.tick_params(axis=name, which="minor", length=0)


def _draw_fit(axes: Axes, report: ForecastReport, quantity: str) -> None:
    trend = report.trends[quantity]
    _draw_runs(axes, report, quantity)
    told: list[Forecast] = []
    for one in report.forecasts:
        value, interval = _told(one, quantity)
        if value:
            bar = np.abs(np.subtract(interval, value))[:, None] if interval else None
            axes.errorbar(math.prod(one.at.values()), value, bar, **_TARGET)
            told.append(one)
    _log_axis(axes, "x", spell_count)
    _log_axis(axes, "y", lambda value: f"{value:.5g}" if quantity == "loss" else spell(value))
    if told:
        # Far from the runs, the line would set the limits and flatten them.
        axes.set_ylim(axes.get_ylim())
        path = _path(report, quantity, told)
        values, intervals = trend.band(path)
        axes.plot(path.prod(1), values, color=_BLUE, linewidth=1.4, label="fit")
        if intervals is not None:
            axes.fill_between(path.prod(1), *intervals.T, **_BAND)
    set_xlabel(axes, _scale_name(report))
    set_ylabel(axes, _TITLES[quantity])
    axes.grid(axis="y")


def _draw_runs(axes: Axes, report: ForecastReport, quantity: str) -> None:
    """Runs of two sizes lie on no one line, so each has a mark at the fit's value for it."""
    trend = report.trends[quantity]
    scales = trend.sizes.prod(1)
    if len(trend.free) < 2 or trend.tested is None:
        _dots(axes, scales, trend.values, color=INK, label="runs")
        return
    shades = ListedColormap(matplotlib.colormaps["plasma"](np.linspace(0.8, 0.05)))
    label = f"runs, darker with more {report.names[0]}"
    _dots(axes, scales, trend.values, c=np.log(trend.sizes[:, 0]), cmap=shades, label=label)
    marks = {"marker": "_", "color": MUTED, "linewidths": 1, "label": "fit at each run"}
    _dots(axes, scales, trend.band(trend.sizes)[0], **marks)


def _path(report: ForecastReport, quantity: str, told: list[Forecast]) -> Array:
    """Sizes on a line through the first target, from the smallest run to the largest target."""
    trend, target = report.trends[quantity], np.array(list(told[0].at.values()))
    direction = np.zeros(len(target))
    direction[trend.free] = 1
    for tie in trend.ties:
        direction[tie.column] = direction[tie.inputs] @ tie.fit.laws[0].exponents
    scales = [*trend.sizes.prod(1), *(math.prod(one.at.values()) for one in told)]
    ratios = np.geomspace(min(scales), max(scales), 80) / target.prod()
    # Along runs of equal compute, the sizes grow and shrink alike, and there is no line to draw.
    if abs(direction.sum()) < 0.5:
        return target[None]
    return target * ratios[:, None] ** (direction / direction.sum())


def _draw_curve(axes: Axes, report: ForecastReport, *, relative: bool) -> None:
    curve, progress = report.forecasts[0].curve, report.progress
    expected = {point.fraction: point.loss for point in curve}

    def shown(fractions: Any, losses: Any) -> Array:
        own = np.array(losses, float)
        return own / [expected[x] for x in fractions] - 1 if relative else own

    fractions, (low, high) = list(expected), np.array([point.interval for point in curve]).T
    axes.fill_between(fractions, shown(fractions, low), shown(fractions, high), **_BAND)
    axes.plot(fractions, shown(fractions, [*expected.values()]), color=_BLUE, label="forecast")
    if progress:
        passed = list(progress.losses)
        losses = shown(passed, [*progress.losses.values()])
        axes.plot(passed, losses, "o-", color=INK, markersize=3.5, linewidth=1, label="large run")
        if progress.left_at is not None:
            red = VERDICT_COLOURS["fail"]
            axes.axvline(progress.left_at, color=red, linestyle=":", label="left the band")
    name = f"{report.split or ''} loss".strip()
    axes.set_xlim(0, 1.02)
    set_xlabel(axes, "fraction of training")
    set_ylabel(axes, f"{name}, above the forecast" if relative else name)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")
    if relative:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
