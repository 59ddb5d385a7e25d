"""The exact check's own figure: how far each tensor of the twin is from the narrow model's."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from .._base.names import family
from ..coord_check import Report
from ..coord_check.diagnosis.judging import supplement_of
from ..coord_check.diagnosis.observations import Evidence
from ..coord_check.diagnosis.twin import twin_evidence
from ..coord_check.tolerances import SAME
from .canvas import INK, MUTED, VERDICT_COLOURS, Canvas, house_style, set_title, shorten, signed
from .evidence import labelled
from .palette import group_label
from .panel import badge

_FOLD_ABOVE, _MAX_ROWS = 24, 60
_WIDTH, _GAP, _PITCH, _TOP, _FOOT = 3.3, 0.3, 0.21, 0.55, 0.75
_FLOOR, _CEILING = 1e-7, 30
_TOLERATED, _ACCEPTED = "#e2f3e7", "#9aa5b1"
_BACKING = {"facecolor": "white", "linewidth": 0, "pad": 1}  # The row's line would hide a minus.
_PANELS = {"init_evidence": "Init and multipliers", "step_evidence": "Step"}

Errors = dict[str, dict[str, list[float]]]
"""By name and panel, the errors of a tensor's uses."""


def twin_errors(report: Report) -> Errors:
    """Nothing, if no twin was trained."""
    errors: Errors = {}
    twin = supplement_of(report.data, report.axis).twin
    evidence = twin_evidence(twin) if twin else Evidence()
    readings = [(own.use.name, p, getattr(own, p)) for own in evidence.residuals for p in _PANELS]
    readings += [(scale.module, "init_evidence", scale.evidence) for scale in evidence.scales]
    for name, panel, reading in readings:
        if reading:
            errors.setdefault(name, {}).setdefault(panel, []).append(reading.fit.exponent)
    return errors


@house_style()
def plot_errors(report: Report) -> Canvas:
    """Draw each tensor's error in the exact check, as a power of width. In muP it is only rounding.

    In a large model the same tensor of every block shares a row, with a dot for each.
    """
    (report,) = labelled({"": report}).values()
    if not (errors := twin_errors(report)):
        raise ValueError("The report holds no exact check. Use the method 'exact' or 'auto'.")
    numbers = {
        name: n for n, f in reversed(list(enumerate(report.findings, 1))) for name in f.names
    }
    groups: dict[str, list[str]] = {}
    for name in errors:
        groups.setdefault(family(name) if len(errors) > _FOLD_ABOVE else name, []).append(name)

    def severity(row: list[str]) -> float:
        return max(abs(e) + (n in numbers) for n in row for own in errors[n].values() for e in own)

    worst = sorted(groups.values(), key=severity)[-_MAX_ROWS:]
    rows = [row for row in groups.values() if row in worst]
    labels = [shorten(group_label(row), 44) for row in rows]
    left, height = 0.55 + 0.066 * max(map(len, labels)), len(rows) * _PITCH
    figure = Canvas(figsize=(left + 2 * (_WIDTH + _GAP), _TOP + height + _FOOT))
    for index, (row, text) in enumerate(zip(rows, labels, strict=True)):
        number = min((numbers[name] for name in row if name in numbers), default=0)
        style = {"color": VERDICT_COLOURS[report.verdict] if number else INK, "size": 8}
        text = f"{badge(number)} {text}" if number else text
        figure.write(left - 0.1, _TOP + (index + 0.5) * _PITCH, text, ha="right", **style)
    for column, (panel, heading) in enumerate(_PANELS.items()):
        axes = figure.panel(left + column * (_WIDTH + _GAP), _TOP, _WIDTH, height)
        set_title(axes, heading, loc="left", weight="bold")
        values = [
            [(e, n in numbers) for n in row for e in errors[n].get(panel, ())] for row in rows
        ]
        _draw_panel(axes, values)
    caption = f"error, as a power of width. Green: within {SAME:g}. Grey: accepted"
    caption += f" (worst {len(rows)} of {len(groups)} rows)" * (len(rows) < len(groups))
    figure.write(left + _WIDTH + _GAP / 2, _TOP + height + 0.5, caption, ha="center", color=MUTED)
    return figure


def _draw_panel(axes: Axes, rows: list[list[tuple[float, bool]]]) -> None:
    """Each row has its errors, with whether a finding names their tensor."""
    axes.set(xscale="log", xlim=(_FLOOR / 3, _CEILING), ylim=(len(rows) - 0.5, -0.5), yticks=[])
    axes.set_xticks([_FLOOR, 1e-5, 1e-3, 0.1, 1], ["0", "10⁻⁵", "0.001", "0.1", "1"])
    axes.minorticks_off()
    axes.axvspan(_FLOOR / 3, SAME, color=_TOLERATED, linewidth=0, zorder=0)
    axes.hlines(range(len(rows)), _FLOOR / 3, _CEILING, color="#d9dee4", linewidth=0.4, zorder=1)
    dots = []
    for height, row in enumerate(rows):
        for error, is_named in row:
            colour = VERDICT_COLOURS["fail"] if is_named else _ACCEPTED
            colour = colour if abs(error) > SAME else VERDICT_COLOURS["pass"]
            dots.append((np.clip(abs(error), _FLOOR, 3), height, colour))
        if row and abs(error := max((e for e, _ in row), key=abs)) > SAME:
            place = min(abs(error), 3) * 1.6, height
            axes.text(*place, signed(error), va="center", size=7.5, bbox=_BACKING)
    if dots:
        sizes, heights, colours = zip(*dots, strict=True)
        axes.scatter(sizes, heights, c=colours, s=18, linewidths=0, zorder=3)
