"""Every exponent at once: a module x step heat map."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgba
from matplotlib.figure import Figure, FigureBase

from ..coord_check import Report
from ..coord_check.tolerances import GROWTH, VANISHING
from .axes import set_title, size_of
from .canvas import INK, MUTED, VERDICT_COLOURS
from .curves import Lines
from .evidence import choose_quantities, choose_steps, curves_of, labelled, title
from .lettering import scaled, signed, wrap
from .row_names import MOST_ROWS, label_rows, room_for, row_labels, rows_of
from .sheet import Grid, Sheet, UserAxes, open_sheet

_CELL, _PITCH, _LEAST_WIDTH, _SCALE = 0.62, 0.22, 2.4, 0.75
_NO_FIT = "#e4e7eb"
_COLOURS = LinearSegmentedColormap.from_list(
    "exponents", [(0, "#2f74b8"), (0.46, "#f4f4f6"), (0.54, "#f6f4f3"), (1, "#c2412d")]
)


def plot_exponents(
    report: Report,
    *,
    quantities: Sequence[str] | None = None,
    steps: Sequence[int] | None = None,
    statistic: str = "l1",
    ax: UserAxes = None,
    fig: FigureBase | None = None,
    verdict: bool = True,
) -> Figure:
    """Draw each tensor's fitted exponent at each step: red grows, blue shrinks, white is flat.

    In a large model the same module of every block shares a row. Each cell is then sliced by
    block, first to last, and shows the worst slice's number. The options are those of
    ``plot_coordinates``; by default activations and effective updates are drawn, and ``ax`` has
    axes for each.
    """
    (report,) = labelled({"": report}).values()
    chosen = choose_quantities([report], quantities, statistic)
    if quantities is None:
        chosen = chosen[:2]
    maps = {
        quantity: curves
        for quantity in chosen
        if (curves := curves_of(report, quantity, statistic)) is not None
    }
    steps = choose_steps([report], maps.values(), steps)
    shown = {quantity: _worst_rows(curves) for quantity, curves in maps.items()}
    most = max(map(len, shown.values()))
    scale = ScalarMappable(Normalize(-1, 1), _COLOURS)
    with open_sheet(ax, fig) as sheet:
        room = 0.4 * sheet.size[0] / len(maps)
        labels = {q: row_labels(shown[q], maps[q].culprits if verdict else {}, room) for q in maps}
        left, *gaps = map(room_for, labels.values())
        widths = [max(len(steps) * _CELL, _LEAST_WIDTH)] * len(maps)
        margins = {"left": left, "column_gap": max(gaps, default=0), "top": 0.7, "bottom": 0.2}
        (panels,) = sheet.lay_out(Grid(widths=widths, heights=[most * _PITCH + _SCALE], **margins))
        for axes, (quantity, curves) in zip(panels, maps.items(), strict=True):
            count, total = len(shown[quantity]), len(rows_of(curves.names))
            cut = f" (worst {count} of {total})" if count < total else ""
            set_title(axes, title(quantity) + cut, weight="bold", size=10, pad=scaled(20))
            axes.set(xlim=(0, len(steps)), ylim=(most, 0))
            _draw_map(axes, curves, shown[quantity], steps, scale)
            label_rows(axes, labels[quantity], VERDICT_COLOURS[report.verdict])
        caption = f"exponent of {statistic} in {report.axis}; bold is beyond tolerance"
        _draw_scale(sheet, scale, caption)
    return sheet.figure


def _severity(curves: Lines) -> np.ndarray:
    return np.where(curves.diverged.any(axis=1) & curves.judged, np.inf, curves.excess)


def _worst_rows(curves: Lines) -> list[list[str]]:
    rows = rows_of(curves.names)
    worst: dict[str, float] = dict.fromkeys(curves.culprits, np.inf)
    for name, severity in zip(curves.names, _severity(curves), strict=True):
        worst[name] = max(severity, worst.get(name, -np.inf))
    ranked = sorted(range(len(rows)), key=lambda row: -max(worst[name] for name in rows[row]))
    return [rows[row] for row in sorted(ranked[:MOST_ROWS])]


def _draw_map(
    axes: Axes, curves: Lines, rows: list[list[str]], steps: list[int], scale: ScalarMappable
) -> None:
    axes.set_axis_off()
    row_of = {name: index for index, row in enumerate(rows) for name in row}
    cells: dict[tuple[int, int], list[int]] = {}
    for line, (name, step) in enumerate(zip(curves.names, curves.steps, strict=True)):
        if name in row_of and step in steps:
            cells.setdefault((steps.index(step), row_of[name]), []).append(line)

    colours = scale.to_rgba(np.nan_to_num(curves.exponents))
    colours[np.isnan(curves.exponents) | ~curves.judged] = to_rgba(_NO_FIT)
    colours[curves.diverged.any(axis=1)] = to_rgba(INK)
    severity = _severity(curves)
    slices = []
    for (x, y), lines in cells.items():
        edges = np.linspace(x + 0.025, x + 0.975, len(lines) + 1)
        top, bottom = y + 0.06, y + 0.94
        slices += [[(a, top), (b, top), (b, bottom), (a, bottom)] for a, b in pairwise(edges)]
        worst = lines[np.argmax(severity[lines])]
        dark = colours[lines[len(lines) // 3 : len(lines) * 2 // 3 + 1], :3].mean() < 0.55
        weight = "bold" if severity[worst] > 0 else "normal"
        style: dict[str, Any] = {"color": "white" if dark else INK, "weight": weight}
        style["size"] = scaled(7.5)
        axes.text(x + 0.5, y + 0.54, _cell_text(curves, worst), ha="center", va="center", **style)
    order = [line for lines in cells.values() for line in lines]
    axes.add_collection(
        PolyCollection(slices, facecolors=colours[order], linewidths=0, antialiased=False)
    )
    for column, step in enumerate(steps):
        place = (column + 0.5, 1), (0, 4), axes.get_xaxis_transform(), "offset points"
        axes.annotate(f"t={step}", *place, ha="center", color=MUTED, size=scaled(8.5))


def _cell_text(curves: Lines, line: int) -> str:
    if curves.diverged[line].any():
        return "NaN"
    if np.isnan(curves.exponents[line]):
        return "no fit" if (curves.mean[line] > 0).any() else "zero"
    text = signed(curves.exponents[line])
    return f"({text})" if curves.names[line] in curves.exempt else text


def _draw_scale(sheet: Sheet, scale: ScalarMappable, caption: str) -> None:
    """It takes its room from the bottom of the panels."""
    first, last = sheet.panels[0], sheet.panels[-1]
    span = max((last.bbox.x1 - first.bbox.x0) / sheet.host.dpi, size_of(first)[0])
    share, length = min(scaled(_SCALE) / size_of(first)[1], 0.8), min(span, 4.0)
    shape = {"fraction": 0.8 * share, "pad": 0.2 * share, "shrink": length / span}
    bar = sheet.host.colorbar(
        scale, ax=sheet.panels, location="bottom", aspect=length / 0.11, **shape
    )
    ticks = [-1, VANISHING, 0, GROWTH, 1]
    bar.set_ticks(ticks, labels=[f"{tick:+g}" if tick else "0" for tick in ticks])
    bar.ax.tick_params(labelsize=scaled(7.5))
    bar.set_label(wrap(caption, length))
    bar.outline.set_visible(False)
