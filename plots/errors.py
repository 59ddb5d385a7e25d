"""The exact check's own figure: how far each tensor of the twin is from the narrow model's."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D

from ..coord_check import Report
from ..coord_check.diagnosis.judging import supplement_of
from ..coord_check.diagnosis.observations import Evidence
from ..coord_check.diagnosis.twin import twin_evidence
from ..coord_check.tolerances import SAME
from .axes import set_title, set_xlabel
from .canvas import INK, MUTED, TOLERATED, VERDICT_COLOURS
from .evidence import labelled
from .findings import FAULT_HEIGHT, draw_fault, write_verdicts
from .lettering import scaled, signed
from .row_names import MOST_ROWS, label_rows, room_for, row_labels, rows_of
from .sheet import Grid, UserAxes, open_sheet

_WIDTH, _PITCH = 3.3, 0.21
_FLOOR, _CEILING = 1e-7, 30
_BACKING = {"facecolor": "white", "linewidth": 0, "pad": 1}  # The row's line would hide a minus.
_PANELS = {"init_evidence": "Init and multipliers", "step_evidence": "Step"}
_DRAWN = ("twin_init", "twin_step")
"""The quantities of those panels, as a finding cites them."""


class _Dot(Enum):
    """A label, a marker and a colour."""

    WITHIN = f"within {SAME:g}", "o", VERDICT_COLOURS["pass"]
    ACCEPTED = "accepted", "s", "#9aa5b1"
    NAMED = "in a finding", "X", VERDICT_COLOURS["fail"]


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


def plot_errors(
    report: Report, *, ax: UserAxes = None, fig: FigureBase | None = None, verdict: bool = True
) -> Figure:
    """Draw each tensor's error in the exact check, as an exponent. In muP it is only rounding.

    In a large model the same tensor of every block shares a row, with a dot for each. If a failed
    check's first fault is no such error, its own evidence stands above them.

    Args:
        ax: Your own two axes, for the init and for the step.
        fig: Your own figure or subfigure.
        verdict: Whether to write the verdict, and the findings' numbers.
    """
    (report,) = labelled({"": report}).values()
    if not (errors := twin_errors(report)):
        raise ValueError("The report holds no exact check. Use the method 'exact' or 'auto'.")
    numbers: dict[str, int] = {}
    for number, finding in enumerate(report.findings, 1):
        numbers = dict.fromkeys(finding.names, number) | numbers
    rows, total = _rows(errors, numbers)
    blamed = {name for own in report.findings if own.quantity in _DRAWN for name in own.names}
    has_fault = _hides_fault(report) and ax is None
    height = max(len(rows), 3) * _PITCH
    with open_sheet(ax, fig) as sheet:
        labels = row_labels(rows, numbers if verdict else {}, sheet.size[0] / 3)
        heights = [FAULT_HEIGHT, height] if has_fault else [height]
        grid = Grid(widths=[_WIDTH] * 2, heights=heights, left=room_for(labels), row_gap=0.85)
        panels = sheet.lay_out(grid)
        if has_fault:
            draw_fault(panels[0][0], report, verdict=verdict)
            panels[0][1].set_axis_off()
        drawn: set[_Dot] = set()
        for axes, (panel, heading) in zip(panels[-1], _PANELS.items(), strict=True):
            cut = f" (worst {len(rows)} of {total} rows)" if len(rows) < total else ""
            set_title(axes, heading + cut, weight="bold")
            set_xlabel(axes, f"error, as a power of {report.axis}")
            values = [
                [(e, n in blamed) for n in row for e in errors[n].get(panel, ())] for row in rows
            ]
            drawn |= _draw_panel(axes, values)
        label_rows(panels[-1][0], labels, VERDICT_COLOURS[report.verdict])
        if verdict:
            write_verdicts(sheet, {"": report})
        sheet.add_key([_entry(dot) for dot in _Dot if dot in drawn])
    return sheet.figure


def _rows(errors: Errors, numbers: dict[str, int]) -> tuple[list[list[str]], int]:
    """The names of each row that is drawn, and how many rows there are in all."""
    groups = rows_of(errors)

    def severity(row: list[str]) -> tuple[bool, float]:
        largest = max(abs(error) for name in row for own in errors[name].values() for error in own)
        return any(name in numbers for name in row), largest

    worst = sorted(groups, key=severity)[-MOST_ROWS:]
    return [row for row in groups if row in worst], len(groups)


def _hides_fault(report: Report) -> bool:
    return report.verdict == "fail" and any(f.quantity not in _DRAWN for f in report.findings[:1])


def _draw_panel(axes: Axes, rows: list[list[tuple[float, bool]]]) -> set[_Dot]:
    """Each row has its errors, with whether a finding blames their tensor for such."""
    axes.set(xscale="log", xlim=(_FLOOR / 3, _CEILING), ylim=(len(rows), 0), yticks=[])
    axes.set_xticks([_FLOOR, 1e-5, 1e-3, 0.1, 1], ["0", "10⁻⁵", "0.001", "0.1", "1"])
    axes.minorticks_off()
    axes.axvspan(_FLOOR / 3, SAME, color=TOLERATED, linewidth=0, zorder=0)
    heights = np.arange(len(rows)) + 0.5
    axes.hlines(heights, _FLOOR / 3, _CEILING, color=MUTED, alpha=0.25, linewidth=0.4, zorder=1)
    dots: dict[_Dot, list[tuple[float, float]]] = {}
    style: dict[str, Any] = {"va": "center", "size": scaled(7.5), "color": INK, "bbox": _BACKING}
    for height, row in zip(heights, rows, strict=True):
        for error, is_named in row:
            dot = _Dot.NAMED if is_named else _Dot.ACCEPTED
            if abs(error) <= SAME:
                dot = _Dot.WITHIN
            dots.setdefault(dot, []).append((np.clip(abs(error), _FLOOR, 3), height))
        if row and abs(error := max((e for e, _ in row), key=abs)) > SAME:
            axes.annotate(
                signed(error),
                (min(abs(error), 3), height),
                (6, 0),
                "data",
                "offset points",
                **style,
            )
    for dot, places in dots.items():
        _, marker, colour = dot.value
        area = 42 if dot is _Dot.NAMED else 18
        x, y = np.transpose(places)
        axes.scatter(x, y, s=area, c=colour, marker=marker, linewidths=0, zorder=3)
    return set(dots)


def _entry(dot: _Dot) -> Line2D:
    label, marker, colour = dot.value
    return Line2D([], [], linestyle="", marker=marker, color=colour, mew=0, label=label)
