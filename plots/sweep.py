"""Loss against the swept value at each size, with the optima marked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ..transfer import SweepReport, Transfer
from ..transfer.grid import Scale, spell, spell_sizes
from .canvas import (
    INK,
    MUTED,
    RULE,
    VERDICT_COLOURS,
    Canvas,
    house_style,
    set_title,
    shorten,
    signed,
)
from .palette import Colour

LEFT, WIDTH, GAP = 0.8, 4.4, 0.35
_TOP, _HEIGHT, _STRIP_ROW = 0.95, 2.9, 0.19
_TOLERATED = "#e2f3e7"
_OPTIMUM: dict[str, Any] = {"marker": "D", "markersize": 6.5, "markeredgecolor": "white"}
_DIVERGED: dict[str, Any] = {"marker": "x", "markersize": 5.5, "linestyle": ""}
_PREDICTED: dict[str, Any] = {"marker": "o", "markersize": 9, "fillstyle": "none", "color": INK}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@house_style()
def plot_sweep(report: SweepReport) -> Canvas:
    """Draw each parametrization's losses, and below them each size's optimum with its interval."""
    colours, scale, count = size_colours(report), report.scale, len(report.transfers)
    strip_top, strip = _TOP + _HEIGHT + 0.38, _STRIP_ROW * len(colours) + 0.08
    bottom = strip_top + strip
    figure = Canvas(figsize=(LEFT + count * (WIDTH + GAP), bottom + 0.85 + 0.2 * (count == 1)))
    limits, axis_name = _loss_limits(report), report.axis.replace("_", " ")
    for column, transfer in enumerate(report.transfers.values()):
        left = LEFT + column * (WIDTH + GAP)
        runs = report.judged[report.judged["parametrization"] == transfer.name]
        _write_heading(figure, left, report, transfer)
        losses = figure.panel(left, _TOP, WIDTH, _HEIGHT, ylim=limits)
        optima = figure.panel(left, strip_top, WIDTH, strip)
        _draw_losses(losses, runs, report, transfer, colours)
        _draw_optima(optima, report, transfer, colours)
        for axes in (losses, optima):
            _set_value_axis(axes, scale)
            axes.tick_params(labelleft=column == 0, labelbottom=axes is optima)
        name = "learning rate" if report.key == "lr" else shorten(report.key, 60)
        figure.write(left + WIDTH / 2, bottom + 0.36, name, ha="center", color=MUTED)
    figure.write(0.2, _TOP + _HEIGHT / 2, loss_name(report), rotation=90, ha="center", color=MUTED)
    figure.write(0.2, strip_top + strip / 2, axis_name, rotation=90, ha="center", color=MUTED)
    write_key(figure, bottom + 0.56, size_entries(report) + _mark_entries(report))
    return figure


def size_colours(report: SweepReport) -> dict[float, Colour]:
    """Light for the smallest model and dark for the largest."""
    sizes = sorted({best.size for one in report.transfers.values() for best in one.optima})
    shades = matplotlib.colormaps["plasma"](np.linspace(0.8, 0.05, len(sizes)))
    return {size: tuple(shade[:3]) for size, shade in zip(sizes, shades, strict=True)}


def size_entries(report: SweepReport) -> list[Line2D]:
    return [
        Line2D([], [], color=colour, linewidth=1.8, label=spell_sizes(report.axis, [size]))
        for size, colour in size_colours(report).items()
    ]


def write_key(figure: Canvas, top: float, entries: Sequence[Line2D]) -> None:
    columns = int((figure.get_figwidth() - 0.3) / 1.2)
    options = {"ncols": columns, "handlelength": 1.4, "columnspacing": 1.5, "labelspacing": 0.15}
    figure.key(figure.get_figwidth() / 2, top, entries, loc="upper center", **options)


def loss_name(report: SweepReport) -> str:
    if report.curves.empty:
        return "loss"
    is_validated = (report.curves["split"] == "validation").any()
    return "validation loss" if is_validated else "final training loss"


def _loss_limits(report: SweepReport) -> tuple[float, float]:
    """Runs that nearly diverged leave the panel, or they would flatten all the others."""
    means = report.judged.groupby(["parametrization", report.axis, report.key])["loss"].mean()
    finite = means[np.isfinite(means)]
    if finite.empty:
        return 0.0, 1.0
    optima = [best.loss for one in report.transfers.values() for best in one.optima]
    low, worst = min(optima), max(filter(math.isfinite, optima))
    high = min(finite.max(), max(low + 3 * (finite.median() - low), 2 * worst - low))
    span = high - low or abs(low) or 1.0
    return low - 0.07 * span, high + 0.1 * span


def _draw_losses(
    axes: Axes,
    runs: pd.DataFrame,
    report: SweepReport,
    transfer: Transfer,
    colours: dict[float, Colour],
) -> None:
    scale = report.scale
    placed = runs.assign(**{report.key: scale.positions(runs[report.key].tolist())})
    for row, best in enumerate(transfer.optima):
        losses = placed[placed[report.axis] == best.size].groupby(report.key)["loss"]
        table, colour = losses.agg(["mean", "min", "max"]), colours[best.size]
        x, diverged = table.index.to_numpy(), ~np.isfinite(table["max"].to_numpy())
        mean, least, most = np.where(diverged, np.nan, table.to_numpy().T)
        axes.fill_between(x, least, most, color=colour, alpha=0.13, linewidth=0)
        axes.plot(x, mean, color=colour, linewidth=1.6, marker="o", markersize=3)
        heights = np.full(diverged.sum(), 0.975 - 0.032 * row)
        top = axes.get_xaxis_transform()
        axes.plot(x[diverged], heights, color=colour, transform=top, **_DIVERGED)
        if best.value is not None:
            axes.plot(_place(scale, best.value), best.loss, color=colour, zorder=4, **_OPTIMUM)
    axes.grid(axis="y")


def _draw_optima(
    axes: Axes, report: SweepReport, transfer: Transfer, colours: dict[float, Colour]
) -> None:
    scale, rows = report.scale, {size: row for row, size in enumerate(colours)}
    found = [best for best in transfer.optima if best.value is not None]
    places = [_place(scale, best.value) for best in found]
    axes.plot(places, [rows[best.size] for best in found], color=RULE, linewidth=1)
    for best, place in zip(found, places, strict=True):
        row, colour = rows[best.size], colours[best.size]
        if best.interval:
            ends = [_place(scale, end) for end in best.interval]
            axes.plot(ends, [row, row], color=colour, linewidth=1.6, solid_capstyle="butt")
        axes.plot(place, row, color=colour, **_OPTIMUM)
        if best.size == transfer.base and scale.unit != "choices":
            band = place - report.tolerance, place + report.tolerance
            axes.axvspan(*band, color=_TOLERATED, linewidth=0, zorder=0)
    if test := transfer.held_out:
        axes.plot(_place(scale, test.value), rows[test.size], zorder=4, **_PREDICTED)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_yticks(list(rows.values()), list(map(spell, rows)))
    title = "The optimum" + ", with its 95% interval" * (scale.unit != "choices")
    if not math.isnan(transfer.exponent):
        title += f". Exponent {signed(transfer.exponent)}"
    set_title(axes, title, loc="left", color=MUTED, fontsize=8.5, pad=3)


def _place(scale: Scale, value: Any) -> float:
    """A value's position. An interval without an end runs off the panel."""
    grid = scale.positions(scale.values)
    if scale.unit == "choices":
        return float(scale.values.index(value))
    if scale.unit == "octaves":
        return float(np.clip(math.log2(value) if value else -math.inf, grid[0] - 9, grid[-1] + 9))
    return float(np.interp(value, scale.values, grid, left=-1, right=len(grid)))


def _set_value_axis(axes: Axes, scale: Scale) -> None:
    places = scale.positions(scale.values)
    room = 0.05 * (places[-1] - places[0]) or 0.5
    axes.set_xlim(places[0] - room, places[-1] + room)
    is_powers = scale.unit == "octaves" and max(scale.values) <= 4
    ticks = [0]
    for index, place in enumerate(places):
        if place - places[ticks[-1]] > (places[-1] - places[0]) / 9.5:
            ticks.append(index)
    if is_powers and np.allclose(places[ticks], places[ticks].round()):
        labels = ["2" + str(round(place)).translate(_SUPERSCRIPTS) for place in places[ticks]]
    else:
        labels = [shorten(spell(scale.values[index]), 60 // len(ticks) + 1) for index in ticks]
    axes.set_xticks(places[ticks], labels)


def _write_heading(figure: Canvas, left: float, report: SweepReport, transfer: Transfer) -> None:
    colour = VERDICT_COLOURS[transfer.verdict]
    figure.write(left, 0.33, shorten(transfer.title, 16), size=17, weight="bold")
    after = left + figure.texts[-1].get_window_extent().width / figure.dpi + 0.2
    pill = {"boxstyle": "round,pad=0.35,rounding_size=0.8", "facecolor": colour, "linewidth": 0}
    text = f" {transfer.verdict.upper()} "
    figure.write(after, 0.32, text, color="white", weight="bold", size=10, bbox=pill)
    story = report.drift_of(transfer)
    if transfer.recommended is not None:
        story += f". Use {report.key}={spell(transfer.recommended)}"
        if base := report.config.get(f"base_{report.axis}"):
            story += f" (base {base})"
    story = shorten(f"{story[0].upper()}{story[1:]}.", 68)
    figure.write(left, 0.66, story, color=colour, size=9.5)


def _mark_entries(report: SweepReport) -> list[Line2D]:
    entries = [Line2D([], [], color=INK, linestyle="", label="optimum", **_OPTIMUM)]
    if any(transfer.held_out for transfer in report.transfers.values()):
        entries.append(Line2D([], [], linestyle="", label="predicted", **_PREDICTED))
    if len(report.diverged):
        entries.append(Line2D([], [], color=INK, label="diverged", **_DIVERGED))
    if report.scale.unit != "choices":
        entries.append(Line2D([], [], color=_TOLERATED, linewidth=8, label="tolerance"))
    return entries
