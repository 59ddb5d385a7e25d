"""Two or more checks side by side, made to be read at a glance."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from ..coord_check import Report
from ..coord_check.fitting.fit import Array
from ..coord_check.tolerances import GROWTH, VANISHING
from .canvas import (
    MUTED,
    VERDICT_COLOURS,
    Canvas,
    house_style,
    set_size_axis,
    set_title,
    set_value_axis,
    shorten,
)
from .curves import Lines
from .evidence import choose_quantities, curves_of, labelled, title
from .palette import Palette, by_layer
from .panel import badge, draw_curves, mark_entries, value_limits

_LEFT, _TOP, _FOOT = 0.75, 1.0, 0.55
_WIDTH, _HEIGHT, _GAP, _ROW = 4.5, 2.35, 0.3, 3.0
_TOLERATED = "#e2f3e7"


@house_style()
def plot_comparison(reports: Mapping[str, Report]) -> Canvas:
    """Draw checks beside each other on shared axes, each under its label and verdict.

    The first row has the activations at the last step that all share. The second has the
    effective updates on which a verdict rests, each at its first step and as a multiple of its
    value in the smallest model, over the wedge of tolerated exponents.
    """
    named = labelled(reports)
    rows = _choose_rows(list(named.values()))
    drawn = [curves for _, row in rows for curves in row if curves is not None]
    palette = by_layer(name for curves in drawn for name in curves.names)
    sizes = np.unique(np.concatenate([curves.sizes for curves in drawn]))
    width = _LEFT + len(named) * (_WIDTH + _GAP)
    figure = Canvas(figsize=(width, _TOP + len(rows) * _ROW + _FOOT))
    lefts = [_LEFT + column * (_WIDTH + _GAP) for column in range(len(named))]

    for left, (name, report) in zip(lefts, named.items(), strict=True):
        _write_heading(figure, left, name, report)
    for index, (heading, row) in enumerate(rows):
        panels: list[Axes] = []
        for left in lefts:
            top = _TOP + index * _ROW + 0.3
            panels.append(
                figure.panel(left, top, _WIDTH, _HEIGHT, sharey=panels[0] if panels else None)
            )
            set_size_axis(panels[-1], sizes, base=2, room=0.11)
            set_title(panels[-1], heading, loc="left", size=10)
        _draw_row(panels, row, palette, relative=index == 1)

    bottom = _TOP + len(rows) * _ROW
    for left, report in zip(lefts, named.values(), strict=True):
        figure.write(left + _WIDTH * 0.47, bottom + 0.02, report.axis, ha="center", color=MUTED)
    entries = palette.entries + mark_entries(figure.axes, drawn)
    if len(rows) > 1 and drawn[-1].two_sided:
        entries.append(Line2D([], [], color=_TOLERATED, linewidth=8, label="within tolerance"))
    _write_key(figure, bottom + 0.24, entries)
    return figure


def _choose_rows(reports: list[Report]) -> list[tuple[str, list[Lines | None]]]:
    first, *others = choose_quantities(reports, None, "l1")
    levels = [curves_of(report, first) for report in reports]
    last = min(int(curves.steps.max()) for curves in levels if curves)
    when = "before training" if last == 1 else f"after {last - 1} step{'s' * (last != 2)}"
    rule = ": none should rise" * (first == "activation")
    rows = [
        (f"{title(first)} (l1) {when}{rule}", [curves and curves.at(last) for curves in levels])
    ]
    if "update" in others:
        updates = [curves_of(report, "update") for report in reports]
        heading = f"First effective updates, relative to the smallest {reports[0].axis}"
        rows.append((heading, [curves and curves.first_moves().relative() for curves in updates]))
    return rows


def _draw_row(
    panels: list[Axes], row: Sequence[Lines | None], palette: Palette, *, relative: bool
) -> None:
    drawn = [curves for curves in row if curves]
    wedged = relative and drawn[0].two_sided
    limits = value_limits(drawn, also=_wedge(drawn[0].sizes) if wedged else ())
    set_value_axis(panels[0], limits, base=10)
    if relative:
        panels[0].yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    for axes, curves in zip(panels, row, strict=True):
        axes.tick_params(labelleft=axes is panels[0])
        if curves is None:
            axes.text(0.5, 0.5, "not recorded", ha="center", color=MUTED, transform=axes.transAxes)
            continue
        if wedged:
            edges = _wedge(curves.sizes)
            axes.fill_between(curves.sizes, *edges, color=_TOLERATED, linewidth=0, zorder=0)
        draw_curves(axes, curves, palette, weight=1.15)


def _wedge(sizes: Array) -> Array:
    return (sizes / sizes[0]) ** np.array([[VANISHING], [GROWTH]])


def _write_heading(figure: Canvas, left: float, name: str, report: Report) -> None:
    colour = VERDICT_COLOURS[report.verdict]
    figure.write(left, 0.33, shorten(name, 14), size=17, weight="bold")
    pill = {"boxstyle": "round,pad=0.35,rounding_size=0.8", "facecolor": colour, "linewidth": 0}
    style = {"color": "white", "weight": "bold", "size": 10, "bbox": pill}
    after = left + figure.texts[-1].get_window_extent().width / figure.dpi + 0.2
    figure.write(after, 0.32, f" {report.verdict.upper()} ", **style)
    if report.findings:
        story = f"{badge(1)} {report.findings[0].summary}"
    else:
        story = f"No fault found: {report.headline.partition(': ')[2]}."
        story += " Activations alone." * ("activations alone" in report.headline)
    lines = textwrap.wrap(story, 68, max_lines=2, placeholder=" …")
    figure.write(left, 0.58, "\n".join(lines), va="top", color=colour, size=9.5)


def _write_key(figure: Canvas, top: float, entries: list[Line2D]) -> None:
    for entry in entries:
        entry.set_label(shorten(str(entry.get_label()), 16))
    inches = 0.5 + 0.062 * np.mean([len(str(entry.get_label())) for entry in entries])
    columns = int((figure.get_figwidth() - 0.5) / inches)
    options = {"ncols": columns, "handlelength": 1.4, "columnspacing": 1.5, "labelspacing": 0.15}
    figure.key(figure.get_figwidth() / 2, top, entries, loc="upper center", **options)
