"""The sweep of a command."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

from ..._base.arguments import require_count
from ..._base.axes import axis_named
from ..._base.storage.json_files import to_json_value
from ...coord_check import Finding
from ...launch.executor import Resources
from ...launch.launching import ScriptError
from ..collecting import collect
from ..grid import Cell, Outcome, Scale, by_label, is_number, past_edges
from ..options import require_figures, require_key, require_sizes
from ..report import SweepReport
from ..verdict import TOLERANCE, require_tolerance
from .checking import require_pass, require_target
from .command import Command
from .first_runs import try_out
from .runs import Run, Runs

_NAME = "script"
_SAME_SEEDS = Finding(
    kind="same-seeds",
    summary="All seeds gave the same losses, so the intervals leave out the noise between runs.",
    advice="Put {seed} in the argument that seeds the script.",
)


def sweep_command(
    command: Command,
    sizes: Sequence[int],
    values: Iterable[Any],
    *,
    out: str | PathLike[str],
    target_width: int | None = None,
    key: str = "lr",
    seeds: int = 2,
    axis: str = "width",
    tolerance: float = TOLERANCE,
    extend: int = 3,
    check: bool | Mapping[str, Any] = True,
    resources: Resources | None = None,
    figures: Sequence[str] = ("png",),
    progress: bool = True,
    files: Iterable[str | PathLike[str]] = (),
) -> SweepReport:
    """Check a script, run it at each size, value and seed, and judge whether the optimum stays.

    The arguments that are not listed are those of ``sweep``.

    Args:
        sizes: The widths, for the placeholder ``{width}``, or the sizes along another ``axis``.
        target_width: That of the large run, which stays unchanged. The script's fixes are applied
            inside each proxy, relative to this width.
        key: The values' placeholder.
        check: Whether to check the script first, or more arguments for ``Script.check``.
        resources: Where the runs are made. By default here, one at a time.

    Raises:
        CheckNotPassedError: The check failed or was inconclusive.
        ScriptError: The first runs gave no loss, or the script ignores the value.
    """
    require_count("seeds", seeds, 1)
    require_count("extend", extend, 0)
    require_tolerance(tolerance)
    axis, sizes_key = axis_named(axis).name, axis_named(axis).key
    require_key(key, axis)
    require_sizes(sizes_key, sizes)
    require_target(target_width, axis, sizes, check)
    require_figures(figures)
    resources, grid = resources or Resources(), _Grid(key, sizes, values, seeds)
    command.require_placeholders([key], {axis: grid.sizes[0], key: grid.middle})
    command.require_own_files([axis, key], resources)
    settings = {"key": key, "axis": axis, "target_width": target_width}
    stored: dict[str, Any] = {"out": out, "settings": settings, "files": files}
    with Runs.open(command, axis, resources, kind="sweep", progress=progress, **stored) as runs:
        headline = None
        if check is not False:
            options = {} if check is True else check
            # A weight decay of 0 would hide how the optimizer applies it.
            value = grid.values[-1] if target_width and grid.middle == 0 else grid.middle
            headline = require_pass(runs, grid.sizes, {key: value}, options, figures, target_width)
        _try_out(runs, grid, is_checked=headline is not None)
        for _ in range(extend + 1):
            chosen = grid.runs()
            outcomes = dict(zip((run.cell for run in chosen), runs.finish(chosen), strict=True))
            report = _judged(outcomes, runs, key, tolerance)
            if not grid.extend(report):
                break
        shown = {sizes_key: grid.sizes, "seeds": seeds, "check": headline}
        report.config = to_json_value(runs.shown() | shown)
        report.target = runs.large_run([key] if {*map(type, grid.values)} == {int} else [])
        report.save(runs.folder.path, figures=figures)
    return report


class _Grid:
    def __init__(self, key: str, sizes: Sequence[int], values: Iterable[Any], seeds: int) -> None:
        given = list(by_label(values))
        # A script may insist on the type of its default, and 2^0 is no count among fractions.
        if all(map(is_number, given)) and (key.endswith("lr") or float in map(type, given)):
            given = [float(value) for value in given]
        self.key, self.sizes, self._seeds = key, sorted(map(int, sizes)), seeds
        self._scale = Scale.of(key, given)
        self.values = list(self._scale.values)
        self.middle = self.values[(len(self.values) - 1) // 2]

    def run(self, size: int, value: Any, seed: int = 0) -> Run:
        return Run(Cell(_NAME, size, value, seed), {self.key: value})

    def runs(self) -> list[Run]:
        """The sizes take turns, so that the time left is known early."""
        places = itertools.product(self.values, range(self._seeds), self.sizes)
        return [self.run(size, value, seed) for value, seed, size in places]

    def extend(self, report: SweepReport) -> bool:
        """Add a value past each edge that holds an optimum. Returns whether any was added."""
        if self._scale.unit != "octaves":
            return False
        more = past_edges(self.key, self.values, [best.edge for best in report.subject.optima])
        self.values = sorted([*self.values, *more])
        return bool(more)


def _try_out(runs: Runs, grid: _Grid, is_checked: bool) -> None:
    """A check has seen the model grow. Without one, the losses must show it."""
    least, *larger = grid.sizes
    others = dict.fromkeys([grid.values[-1], grid.values[0]])
    variants = {grid.key: [grid.run(least, value) for value in others if value != grid.middle]}
    if larger and not is_checked:
        variants[runs.axis] = [grid.run(size, grid.middle) for size in larger]
    try_out(runs, grid.run(least, grid.middle), variants, grid.runs())


def _judged(outcomes: dict[Cell, Outcome], runs: Runs, key: str, tolerance: float) -> SweepReport:
    usable = {cell: run.loss for cell, run in outcomes.items() if not math.isnan(run.loss)}
    tried = {(cell.size, cell.value) for cell in usable}
    if len(tried) == len({size for size, _ in tried}):
        [warning] = runs.missing_warning()
        raise ScriptError(f"Too few runs are left to judge. {warning.summary} {warning.advice}")
    report = collect(outcomes, key, runs.axis, None, tolerance)
    others = [warning for warning in report.warnings if warning.kind != "missing-runs"]
    report.warnings = [*runs.missing_warning(), *others]
    distinct = {(cell.size, cell.value, loss) for cell, loss in usable.items()}
    if len(distinct) == len(tried) < len(usable):
        report.warnings.append(_SAME_SEEDS)
    return report
