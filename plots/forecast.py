"""A forecast beside its back-tests, and the target's curve in its band."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import FigureBase
from matplotlib.ticker import (
    FuncFormatter,
    LogLocator,
    MaxNLocator,
    NullFormatter,
    PercentFormatter,
)

from ..coord_check.fitting.fit import Array
from ..transfer.grid import spell, spell_count
from .canvas import INK, MUTED, RULE, VERDICT_COLOURS, Canvas, house_style, set_title, shorten

if TYPE_CHECKING:  # Its fits import scipy's optimizers, which other figures need not wait for.
    from ..transfer.forecasting.report import Forecast, ForecastReport

_LEFT, _TOP, _WIDTH, _HEIGHT, _GAP = 0.85, 0.8, 4.6, 3.1, 0.95
_BLUE, _RED = "#2674d9", "#d6336c"
_TITLES = {"loss": "loss", "lr": "best learning rate", "batch_size": "best batch size"}
_TARGET: dict[str, Any] = {"fmt": "D", "color": _RED, "markersize": 5.5, "capsize": 3, "zorder": 4}
_BAND: dict[str, Any] = {"color": _BLUE, "alpha": 0.15, "linewidth": 0, "label": "95%"}
_KEY: dict[str, Any] = {"frameon": True, "edgecolor": RULE, "borderpad": 0.4, "borderaxespad": 0.2}
_BELOW: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.17), "ncols": 3}
_MOST_VECTOR_DOTS = 2000


def plot_forecast(
    report: ForecastReport,
    quantity: str = "loss",
    *,
    ax: Axes | None = None,
    fig: FigureBase | None = None,
    verdict: bool = True,
) -> FigureBase:
    """Draw the runs, the fit and the targets, with the back-tests beside them.

    Args:
        quantity: "loss", or "lr" or "batch_size" where the runs sweep those.
        ax: Your own axes, for the fit alone. ``plot_back_tests`` draws the other panel.
        fig: Your own figure or subfigure, for both panels.
        verdict: Whether to write the verdict above them.
    """
    _require(report, quantity)
    if ax is not None and fig is not None:
        raise ValueError("Give ax or fig, not both.")
    if ax is not None:
        _draw_fit(ax, report, quantity)
        _title(ax, report, verdict)
        return ax.figure
    if fig is not None:
        left, right = fig.add_subplot(1, 2, 1), fig.add_subplot(1, 2, 2)
        plot_forecast(report, quantity, ax=left, verdict=verdict)
        plot_back_tests(report, quantity, ax=right)
        return fig
    with house_style():
        canvas, (left, right) = _canvas(report, 2, verdict)
        _draw_fit(left, report, quantity)
        plot_back_tests(report, quantity, ax=right)
        for axes in (left, right):
            if axes.get_legend():
                axes.legend(**_BELOW)
        set_title(left, "Fit", loc="left")
        set_title(right, "Back-tests", loc="left")
    return canvas


def plot_back_tests(
    report: ForecastReport, quantity: str = "loss", *, ax: Axes | None = None
) -> FigureBase:
    """Draw the error of each held-out size against its distance, and the targets' intervals."""
    _require(report, quantity)
    if ax is None:
        with house_style():
            return plot_back_tests(report, quantity, ax=_canvas(report, 1, False)[1][0])
    tests = report.back_tests.query("quantity == @quantity")
    if tests.empty:
        ax.text(0.5, 0.5, "Too few sizes for a back-test", ha="center", transform=ax.transAxes)
        ax.set(xticks=[], yticks=[])
        return ax.figure
    ax.axhline(0, color=MUTED, linewidth=0.8)
    errors = tests["measured"] / tests["predicted"] - 1
    _dots(ax, tests["distance"].to_numpy(), errors.to_numpy(), color=_BLUE, label="held out")
    largest = report.trends[quantity].sizes.prod(1).max()
    for index, one in enumerate(report.forecasts):
        value, interval = _told(one, quantity)
        if value and interval:
            bar = np.abs(np.array(interval)[:, None] / value - 1)
            label = None if index else "target, 95%"
            ax.errorbar(math.prod(one.at.values()) / largest, 0, bar, label=label, **_TARGET)
    _log_axis(ax, "x", lambda ratio: f"{spell_count(ratio)}x")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set_xlabel(f"{_scale_name(report)}, over the largest that was fitted")
    ax.set_ylabel(f"{_TITLES[quantity]}, above the forecast")
    ax.grid(axis="y")
    ax.legend(**_KEY)
    return ax.figure


def plot_forecast_curve(
    report: ForecastReport, *, ax: Axes | None = None, verdict: bool = True
) -> FigureBase:
    """Draw the first target's band over training, with the large run's log if there is one."""
    if not report.forecasts[0].curve:
        raise ValueError("This forecast has no curve. That needs the curves of four sizes or more.")
    if ax is None:
        with house_style():
            canvas, (whole, close) = _canvas(report, 2, verdict)
            _draw_curve(whole, report, relative=False)
            _draw_curve(close, report, relative=True)
            whole.legend(**_BELOW)
            set_title(whole, shorten(report.forecasts[0].title, 60), loc="left")
            set_title(close, "The same, against the forecast", loc="left")
        return canvas
    _draw_curve(ax, report, relative=False)
    _title(ax, report, verdict)
    return ax.figure


def _require(report: ForecastReport, quantity: str) -> None:
    if quantity not in report.trends:
        raise ValueError(f"This forecast has {', '.join(report.trends)}, and no {quantity!r}.")


def _canvas(report: ForecastReport, panels: int, verdict: bool) -> tuple[Canvas, list[Axes]]:
    top = _TOP if verdict else _TOP / 2
    canvas = Canvas(figsize=(_LEFT + panels * (_WIDTH + _GAP) - _GAP + 0.3, top + _HEIGHT + 1))
    if verdict:
        text, colour = shorten(report.headline, 125), VERDICT_COLOURS[report.verdict]
        canvas.write(_LEFT, 0.27, text, size=10, weight="bold", color=colour)
    lefts = _LEFT + np.arange(panels) * (_WIDTH + _GAP)
    return canvas, [canvas.panel(left, top, _WIDTH, _HEIGHT) for left in lefts]


def _title(axes: Axes, report: ForecastReport, verdict: bool) -> None:
    if verdict:
        axes.set_title(report.verdict.upper(), loc="left", color=VERDICT_COLOURS[report.verdict])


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
    if decades < 0.7:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    else:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1,), numticks=8))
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
            label = None if told else "target"
            axes.errorbar(math.prod(one.at.values()), value, bar, label=label, **_TARGET)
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
    axes.set(xlabel=_scale_name(report), ylabel=_TITLES[quantity])
    axes.grid(axis="y")
    axes.legend(**_KEY)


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
    name = shorten(f"{report.split or ''} loss".strip(), 30).replace("$", "")
    axes.set(xlim=(0, 1.02), xlabel="fraction of training", ylabel=name)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")
    if relative:
        axes.set_ylabel(f"{name}, above the forecast")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.legend(**_KEY)
