"""Loss against the swept value at each size, with the optima marked."""

from __future__ import annotations

import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D

from ..transfer import SweepReport, Transfer
from ..transfer.grid import Scale, spell, spell_sizes
from .axes import set_title, set_xlabel, set_ylabel, spaced
from .canvas import INK, MUTED, RULE, TOLERATED
from .headings import Heading, write_headings
from .lettering import shorten, signed, superscript
from .palette import Colour
from .sheet import Grid, UserAxes, open_sheet

WIDTH = 4.4
_HEIGHT, _STRIP_ROW = 2.9, 0.19
_OPTIMUM: dict[str, Any] = {"marker": "D", "markersize": 6.5, "markeredgecolor": "white"}
_DIVERGED: dict[str, Any] = {"marker": "x", "markersize": 5.5, "linestyle": ""}
_PREDICTED: dict[str, Any] = {"marker": "o", "markersize": 9, "fillstyle": "none", "color": INK}


def plot_sweep(
    report: SweepReport, *, ax: UserAxes = None, fig: FigureBase | None = None, verdict: bool = True
) -> Figure:
    """Draw each parametrization's losses, and below them each size's optimum with its interval.

    Args:
        ax: Your own axes, one for each parametrization, for the losses alone.
        fig: Your own figure or subfigure.
        verdict: Whether to write each verdict, with its drift and the value to use.
    """
    colours, transfers = size_colours(report), list(report.transfers.values())
    limits, heights = _loss_limits(report), [_HEIGHT]
    if ax is None:
        heights.append(_STRIP_ROW * max(len(colours), 3) + 0.08)
    with open_sheet(ax, fig) as sheet:
        grid = Grid(widths=[WIDTH] * len(transfers), heights=heights, row_gap=0.42, top=0.15)
        rows = sheet.lay_out(grid)
        for transfer, *column in zip(transfers, *rows, strict=True):
            column[0].set_ylim(limits)
            _draw_losses(column[0], report, transfer, colours)
            if sheet.is_whole:
                _draw_optima(column[1], report, transfer, colours)
            for axes in column:
                _set_value_axis(axes, report.scale)
                axes.tick_params(labelleft=transfer is transfers[0], labelbottom=axes is column[-1])
            set_xlabel(column[-1], "learning rate" if report.key == "lr" else report.key)
        for row, name in zip(
            rows, [loss_name(report), report.axis.replace("_", " ")], strict=False
        ):
            set_ylabel(row[0], name)
        write_headings(sheet, rows[0], [_heading(report, own, verdict) for own in transfers])
        sheet.add_key(size_entries(report) + _mark_entries(report, has_optima=sheet.is_whole))
    return sheet.figure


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


def loss_name(report: SweepReport) -> str:
    if report.curves.empty:
        return "loss"
    is_validated = (report.curves["split"] == "validation").any()
    return "validation loss" if is_validated else "final loss"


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
    report: SweepReport,
    transfer: Transfer,
    colours: dict[float, Colour],
) -> None:
    scale, runs = report.scale, report.judged[report.judged["parametrization"] == transfer.name]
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
            axes.axvspan(*band, color=TOLERATED, linewidth=0, zorder=0)
    if test := transfer.held_out:
        axes.plot(_place(scale, test.value), rows[test.size], zorder=4, **_PREDICTED)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_yticks(list(rows.values()), list(map(spell, rows)))
    title = "The optimum" if scale.unit == "choices" else "The optimum, with its 95% interval"
    if not math.isnan(transfer.exponent):
        title += f". Exponent {signed(transfer.exponent)}"
    set_title(axes, title, colour=MUTED, size=8.5, pad=3)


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
    if is_powers and np.allclose(places, places.round()):
        labels = ["2" + superscript(round(place)) for place in places]
    else:
        labels = [shorten(spell(value), max(60 // len(places), 8)) for value in scale.values]
    ticks = spaced(axes, places, places[-1] - places[0] + 2 * room, max(labels, key=len))
    axes.set_xticks(places[ticks], [labels[index] for index in ticks])


def _heading(report: SweepReport, transfer: Transfer, verdict: bool) -> Heading:
    if not verdict:
        return Heading(transfer.title)
    story = report.drift_of(transfer)
    if transfer.recommended is not None:
        story += f". Use {report.key}={spell(transfer.recommended)}"
        if base := report.config.get(f"base_{report.axis}"):
            story += f" (base {base})"
    return Heading(transfer.title, transfer.verdict, f"{story[0].upper()}{story[1:]}.")


def _mark_entries(report: SweepReport, *, has_optima: bool) -> list[Line2D]:
    entries = [Line2D([], [], color=INK, linestyle="", label="optimum", **_OPTIMUM)]
    if len(report.diverged):
        entries.append(Line2D([], [], color=INK, label="diverged", **_DIVERGED))
    if has_optima and any(transfer.held_out for transfer in report.transfers.values()):
        entries.append(Line2D([], [], linestyle="", label="predicted", **_PREDICTED))
    if has_optima and report.scale.unit != "choices":
        entries.append(Line2D([], [], color=TOLERATED, linewidth=8, label="tolerance"))
    return entries
