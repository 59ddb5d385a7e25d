"""The coordinate check's own figure: a row for each quantity, a panel for each step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from ..coord_check import Report
from ..coord_check.fitting.fit import Array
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
from .evidence import choose_quantities, choose_steps, curves_of, labelled, title
from .palette import by_layer
from .panel import LABEL_ROOM, draw_curves, mark_entries, value_limits

_LEFT, _TOP, _KEY = 0.85, 0.55, 1.75
_WIDTH, _HEIGHT, _GAP, _ROW = 2.6, 2.2, 0.14, 2.95


@house_style()
def plot_coordinates(
    reports: Report | Mapping[str, Report],
    *,
    quantities: Sequence[str] | None = None,
    steps: Sequence[int] | None = None,
    statistic: str = "l1",
) -> Canvas:
    """Draw each recorded tensor against width (or depth), log-log. Under muP none rises.

    Args:
        reports: A report, or several by label, whose rows then share their axes.
        quantities: One row each. By default activations, effective updates, attention logits,
            probes, and whatever else a finding cites.
        steps: One column each. By default all, or six of a longer run.
        statistic: The column of ``report.data`` to draw.
    """
    named = labelled(reports)
    rows = {
        (quantity, name): curves
        for quantity in choose_quantities(named.values(), quantities, statistic)
        for name, report in named.items()
        if (curves := curves_of(report, quantity, statistic)) is not None
    }
    steps = choose_steps(named.values(), rows.values(), steps)
    palette = by_layer(name for curves in rows.values() for name in curves.names)
    sizes = np.unique(np.concatenate([curves.sizes for curves in rows.values()]))
    right = _LEFT + len(steps) * (_WIDTH + _GAP)
    figure = Canvas(figsize=(max(right + _KEY, 7), _TOP + len(rows) * _ROW + 0.15))
    _write_verdicts(figure, named)

    for row, ((quantity, name), curves) in enumerate(rows.items()):
        top = _TOP + row * _ROW + 0.3
        peers = [peer.at(t) for (kind, _), peer in rows.items() if kind == quantity for t in steps]
        panels = _make_panels(figure, top, curves, steps, sizes, value_limits(peers))
        for step, axes in panels.items():
            draw_curves(axes, curves.at(step), palette)
        heading = shorten(f"{name}: {title(quantity)}" if name else title(quantity), 28)
        style = {"rotation": 90, "ha": "center", "weight": "bold", "size": 10}
        figure.write(0.2, top + _HEIGHT / 2, heading, **style)

    axis = next(iter(named.values())).axis
    caption = f"{statistic} against {axis}"
    figure.write(
        (_LEFT + right) / 2, figure.get_figheight() - 0.17, caption, ha="center", color=MUTED
    )
    entries = palette.entries + mark_entries(figure.axes, rows.values())
    for entry in entries:
        entry.set_label(shorten(str(entry.get_label()), 18))
    figure.key(right + 0.05, _TOP + 0.3, entries, handlelength=1.5)
    return figure


def _write_verdicts(figure: Canvas, reports: Mapping[str, Report]) -> None:
    left = _LEFT
    for name, report in reports.items():
        text = f"{shorten(name, 24)}: {report.verdict.upper()}" if name else report.headline
        figure.write(
            left, 0.27, text, color=VERDICT_COLOURS[report.verdict], weight="bold", size=11
        )
        left += 0.11 * len(text) + 0.25


def _make_panels(
    figure: Canvas,
    top: float,
    curves: Lines,
    steps: Sequence[int],
    sizes: Array,
    limits: tuple[float, float],
) -> dict[int, Axes]:
    """One row's axes by step, with a note in place of a step that has nothing to draw."""
    panels: dict[int, Axes] = {}
    for column, step in enumerate(steps):
        left = _LEFT + column * (_WIDTH + _GAP)
        if step not in curves.steps:
            note = "nothing has moved yet" if step == 1 else "not recorded"
            figure.write(left + _WIDTH * 0.4, top + _HEIGHT / 2, note, ha="center", color=MUTED)
            continue
        first = next(iter(panels.values()), None)
        axes = panels[step] = figure.panel(left, top, _WIDTH, _HEIGHT, sharey=first)
        set_size_axis(axes, sizes, base=2, room=LABEL_ROOM)
        set_title(axes, f"t={step}" + " (before training)" * (step == 1), loc="left", color=MUTED)
        if first is None:
            set_value_axis(axes, limits, base=10)
        axes.tick_params(labelleft=first is None)
    return panels
