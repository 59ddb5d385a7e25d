"""From finished runs to a report."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from .grid import Cell, Outcome
from .report import SweepReport
from .verdict import judge


def collect(
    runs: Mapping[Cell, Outcome], key: str, axis: str, base: float | None, tolerance: float
) -> SweepReport:
    """The tables list the runs by size, in whichever order they were trained."""
    names = list(dict.fromkeys(cell.parametrization for cell in runs))
    cells = sorted(runs, key=lambda cell: (names.index(cell.parametrization), cell.size))

    def place(cell: Cell) -> dict[str, Any]:
        name, size, value, seed = vars(cell).values()
        return {"parametrization": name, axis: size, key: value, "seed": seed}

    data = pd.DataFrame([place(cell) | {"loss": runs[cell].loss} for cell in cells])
    report = judge(data, base=base, tolerance=tolerance, columns={"value": key})
    report.curves = pd.DataFrame([place(cell) | row for cell in cells for row in runs[cell].log])
    if all(len(run.log) < 2 for run in runs.values()):  # A script may give its last loss alone.
        report.curves = pd.DataFrame()
    subjects = [cell for cell in cells if cell.parametrization == names[0]]
    for size in dict.fromkeys(cell.size for cell in subjects):
        own = [runs[cell] for cell in subjects if cell.size == size]
        best = min(own, key=lambda run: (math.isnan(run.loss), run.loss))
        for name, matrix in best.maps.items():
            report.maps.setdefault(name, {})[f"{size:g}"] = matrix
        for name, fraction in best.kept.items():
            report.kept.setdefault(name, {})[f"{size:g}"] = fraction
    return report
