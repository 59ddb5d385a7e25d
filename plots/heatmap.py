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

from .._base.names import family
from ..coord_check import Report
from ..coord_check.tolerances import GROWTH, VANISHING
from .canvas import INK, MUTED, VERDICT_COLOURS, Canvas, house_style, shorten, signed
from .curves import Lines
from .evidence import choose_quantities, choose_steps, curves_of, labelled, title
from .palette import group_label
from .panel import badge

_FOLD_ABOVE, _MAX_ROWS, _MAX_LETTERS = 24, 60, 44
_CELL, _PITCH, _TOP, _FOOT = 0.62, 0.22, 0.7, 0.95
_NO_FIT = "#e4e7eb"
_COLOURS = LinearSegmentedColormap.from_list(
    "exponents", [(0, "#2f74b8"), (0.46, "#f4f4f6"), (0.54, "#f6f4f3"), (1, "#c2412d")]
)


@house_style()
def plot_exponents(
    report: Report,
    *,
    quantities: Sequence[str] | None = None,
    steps: Sequence[int] | None = None,
    statistic: str = "l1",
) -> Canvas:
    """Draw each tensor's fitted exponent at each step: red grows, blue shrinks, white is flat.

    In a large model the same module of every block shares a row. Each cell is then sliced by
    block, first to last, and shows the worst slice's number. The options are those of
    ``plot_coordinates``; by default activations and effective updates are drawn.
    """
    (report,) = labelled({"": report}).values()
    chosen = choose_quantities([report], quantities, statistic)
    maps = {
        quantity: curves
        for quantity in (chosen[:2] if quantities is None else chosen)
        if (curves := curves_of(report, quantity, statistic)) is not None
    }
    steps = choose_steps([report], maps.values(), steps)
    rows = {quantity: _rows(curves) for quantity, curves in maps.items()}
    shown = {quantity: _worst_rows(maps[quantity], rows[quantity]) for quantity in maps}
    margins = [0.55 + 0.066 * max(len(_row_label(row)) for row in shown[name]) for name in maps]
    width = max(sum(margins) + len(maps) * len(steps) * _CELL + 0.5, 6.5)
    height = _TOP + max(map(len, shown.values())) * _PITCH + _FOOT
    figure = Canvas(figsize=(width, height))
    scale = ScalarMappable(Normalize(-1, 1), _COLOURS)

    left = 0.0
    for (quantity, curves), margin in zip(maps.items(), margins, strict=True):
        count, total = len(shown[quantity]), len(rows[quantity])
        heading = title(quantity) + f" (worst {count} of {total} rows)" * (count < total)
        left += margin
        axes = figure.panel(left, _TOP, len(steps) * _CELL, count * _PITCH)
        left += len(steps) * _CELL
        figure.write(left, 0.25, shorten(heading, 48), ha="right", weight="bold", size=10)
        _draw_map(axes, curves, shown[quantity], steps, scale)
    _draw_scale(
        figure, scale, f"exponent of {statistic} in {report.axis}; bold is beyond tolerance"
    )
    return figure


def _rows(curves: Lines) -> list[list[str]]:
    names = list(dict.fromkeys(curves.names))
    rows: dict[str, list[str]] = {}
    for name in names:
        rows.setdefault(family(name) if len(names) > _FOLD_ABOVE else name, []).append(name)
    return list(rows.values())


def _severity(curves: Lines) -> np.ndarray:
    return np.where(curves.diverged.any(axis=1) & curves.judged, np.inf, curves.excess)


def _worst_rows(curves: Lines, rows: list[list[str]]) -> list[list[str]]:
    worst: dict[str, float] = dict.fromkeys(curves.culprits, np.inf)
    for name, severity in zip(curves.names, _severity(curves), strict=True):
        worst[name] = max(severity, worst.get(name, -np.inf))
    ranked = sorted(range(len(rows)), key=lambda row: -max(worst[name] for name in rows[row]))
    return [rows[row] for row in sorted(ranked[:_MAX_ROWS])]


def _row_label(row: list[str]) -> str:
    return shorten(group_label(row), _MAX_LETTERS)


def _draw_map(
    axes: Axes, curves: Lines, rows: list[list[str]], steps: list[int], scale: ScalarMappable
) -> None:
    axes.set(xlim=(0, len(steps)), ylim=(len(rows), 0))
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
        style: dict[str, Any] = {"color": "white" if dark else INK, "weight": weight, "size": 7.5}
        axes.text(x + 0.5, y + 0.54, _cell_text(curves, worst), ha="center", va="center", **style)
    order = [line for lines in cells.values() for line in lines]
    axes.add_collection(
        PolyCollection(slices, facecolors=colours[order], linewidths=0, antialiased=False)
    )
    _label_map(axes, curves, rows, steps)


def _cell_text(curves: Lines, line: int) -> str:
    if curves.diverged[line].any():
        return "NaN"
    if np.isnan(curves.exponents[line]):
        return "no fit" if (curves.mean[line] > 0).any() else "zero"
    text = signed(curves.exponents[line])
    return f"({text})" if curves.names[line] in curves.exempt else text


def _label_map(axes: Axes, curves: Lines, rows: list[list[str]], steps: list[int]) -> None:
    for column, step in enumerate(steps):
        axes.text(column + 0.5, -0.3, f"t={step}", ha="center", color=MUTED, size=8.5)
    for index, row in enumerate(rows):
        numbers = [curves.culprits[name] for name in row if name in curves.culprits]
        text = f"{badge(min(numbers))} {_row_label(row)}" if numbers else _row_label(row)
        colour = VERDICT_COLOURS["fail"] if numbers else INK
        axes.text(-0.1, index + 0.54, text, ha="right", va="center", color=colour, size=8)


def _draw_scale(figure: Canvas, scale: ScalarMappable, caption: str) -> None:
    middle, top = figure.get_figwidth() / 2, figure.get_figheight() - _FOOT + 0.25
    ticks = [-1, VANISHING, 0, GROWTH, 1]
    axes = figure.panel(middle - 2, top, 4, 0.11)
    bar = figure.colorbar(scale, cax=axes, orientation="horizontal")
    bar.set_ticks(ticks, labels=[f"{tick:+g}" if tick else "0" for tick in ticks])
    axes.spines["outline"].set_visible(False)
    figure.write(middle, top + 0.5, caption, ha="center", color=MUTED)
