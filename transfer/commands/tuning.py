"""The search over a command's values."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

from ..._base.arguments import require_count
from ..._base.axes import axis_named
from ..._base.storage.json_files import to_json_value
from ...launch.attempts import Attempt
from ...launch.executor import Resources
from ..grid import Outcome, is_number
from ..options import require_budget, require_figures
from ..tuning.report import TuneReport
from ..tuning.space import Range, Space, as_space, first_values
from ..tuning.stages import cell_of, require_optuna, rerun, search_versions, vary
from .checking import require_pass, require_target
from .command import Command
from .first_runs import try_out
from .runs import Run, Runs

if TYPE_CHECKING:
    from optuna.trial import Trial

    from ..tuning.study import Study

_SLURM_TRIALS = 8
"""At once, by default. The sampler learns only from trials that have ended."""
_READING_SHARE = 0.02


def tune_command(
    command: Command,
    size: int,
    space: Mapping[str, Range | Sequence[Any]],
    *,
    out: str | PathLike[str],
    target_width: int | None = None,
    start: Mapping[str, Any] | None = None,
    trials: int = 100,
    minutes: float | None = None,
    finalists: int = 4,
    seeds: int = 3,
    axis: str = "width",
    check: bool | Mapping[str, Any] = True,
    prune: bool = True,
    seed: int = 0,
    resources: Resources | None = None,
    figures: Sequence[str] = ("png",),
    progress: bool = True,
    files: Iterable[str | PathLike[str]] = (),
) -> TuneReport:
    """Check a script, and search its hyperparameters at one width or depth with Optuna.

    Each name in ``space`` is a placeholder. ``target_width``, ``check`` and ``resources`` are as
    for ``sweep_command``, whose errors it raises. The other arguments are those of ``tune``.
    """
    require_optuna()
    from ..tuning.study import JOURNAL, Study, describe, quiet

    require_budget(trials, minutes, finalists, seeds, seed)
    axis = axis_named(axis).name
    require_count(axis, size, 1)
    require_target(target_width, axis, [size], check)
    require_figures(figures)
    resources, size, space = resources or Resources(), int(size), as_space(space)
    first = first_values(space, start or {})
    first |= {name: float(first[name]) for name in space if isinstance(space[name], Range)}
    command.require_placeholders(space, {axis: size, **first})
    command.require_own_files(space, resources)
    settings = {"space": describe(space), axis: size, "target_width": target_width}
    stored: dict[str, Any] = {"settings": settings, "files": files}
    opened = Runs.open(
        command, axis, resources, out=out, kind="search", progress=progress, **stored
    )
    with opened as runs, quiet():
        headline, search = None, _Search(runs, size)
        if check is not False:
            options = {} if check is True else check
            values = _without_zeros(first, space) if target_width else first
            headline = require_pass(runs, [size], values, options, figures, target_width)
        if not runs.outcomes:  # The settings were still free to change.
            (runs.folder.path / JOURNAL).unlink(missing_ok=True)
        search.try_out(space, first)
        study = Study(runs.folder.path, space, first, seed, prune)
        study.release_unfinished(repeat=True)
        search.run_trials(study, trials, time.monotonic() + 60 * (minutes or math.inf))
        report = TuneReport(
            space=space,
            trials=study.table(),
            reruns=rerun(search.finish, study.finalists(finalists), seeds),
            size=size,
            axis=axis,
            check=headline,
            target=runs.large_run(),
            versions=search_versions(),
        )
        report.nearby = vary(search.finish, space, report.best)
        report.config = to_json_value(runs.shown())
        report.save(runs.folder.path, figures=figures)
    return report


def _without_zeros(values: Mapping[str, Any], space: Space) -> dict[str, Any]:
    """A weight decay of 0 would hide from the check how the optimizer applies it."""
    others = {
        name: float(span.high) if isinstance(span, Range) else next(filter(None, span), 0)
        for name, span in space.items()
    }
    return {name: others[name] if is_number(v) and v == 0 else v for name, v in values.items()}


@dataclass
class _Open:
    """A trial that is under way, with the last percentage and step that the pruner was told."""

    trial: Trial
    run: Run
    percent: int = 0
    step: int = 0


class _Search:
    def __init__(self, runs: Runs, size: int) -> None:
        self._runs, self._size = runs, size
        self._open: list[_Open] = []
        self._length: int | None = None
        self._next_reading = 0.0

    def finish(self, chosen: list[tuple[dict[str, Any], int]], title: str) -> list[Outcome]:
        return self._runs.finish([self._run(*pair) for pair in chosen], f"runs ({title})")

    def try_out(self, space: Space, first: dict[str, Any]) -> None:
        """These runs also show how many losses a whole run gives, which pruning needs."""
        variants = {}
        for name, span in space.items():
            others = [float(span.low), float(span.high)] if isinstance(span, Range) else span
            variants[name] = [self._run(first | {name: v}) for v in others if v != first[name]]
        try_out(self._runs, self._run(first), variants)
        chosen = [self._run(first), *(others[0] for others in variants.values())]
        outcomes = self._runs.finish(chosen, "first runs")
        lengths = {run.setup["points"] for run in outcomes if math.isfinite(run.loss)}
        self._length = lengths.pop() if len(lengths) == 1 else None

    def run_trials(self, study: Study, budget: int, deadline: float) -> None:
        runs = self._runs
        at_once = runs.resources.jobs or (1 if runs.resources.slurm is None else _SLURM_TRIALS)
        while True:
            allowed = budget if time.monotonic() < deadline else 1
            while len(self._open) < at_once and (trial := study.ask(allowed)):
                self._open.append(_Open(trial, self._run(study.values(trial))))
            if not self._open:
                return
            runs.submit(own.run for own in self._open)
            count = len(self._open)
            while len(self._open) == count:
                self._advance(study, budget)

    def _run(self, values: dict[str, Any], seed: int = 0) -> Run:
        return Run(cell_of(self._size, values, seed), values)

    def _advance(self, study: Study, budget: int) -> None:
        """Tell the study of each trial that has ended, or that is to be stopped."""
        runs = self._runs
        finished, start = runs.executor.poll(), time.monotonic()
        is_due = start > self._next_reading
        for own in list(self._open):
            name, result = own.run.cell.name, f"{runs.describe(own.run)} is known"
            if name in finished and own.run.cell not in runs.outcomes:
                result = runs.store(own.run, finished[name])
            if outcome := runs.outcomes.get(own.run.cell):
                self._report(own, runs.executor.latest(name))
                study.tell(own.trial, outcome.steps, outcome.loss)
            elif is_due and self._should_prune(own):
                runs.executor.withdraw(name)
                study.prune(own.trial, own.step)
                result = f"{runs.describe(own.run)} was pruned"
            else:
                continue
            self._open.remove(own)
            done = len(study.finished())
            left = [self._size] * (budget - done)
            runs.announce_result(result, done, left, "trials")
        if is_due:
            self._next_reading = start + (time.monotonic() - start) / _READING_SHARE

    def _should_prune(self, own: _Open) -> bool:
        is_shared = sum(other.run.cell == own.run.cell for other in self._open) > 1
        attempt = self._runs.executor.latest(own.run.cell.name)
        return self._report(own, attempt) and not is_shared and own.trial.should_prune()

    def _report(self, own: _Open, attempt: Attempt | None) -> bool:
        """Give the pruner the new losses. Returns whether the latest is one to prune on."""
        if attempt is None or not self._length:
            return False
        is_told = False
        for number, (step, loss) in enumerate(self._runs.points(attempt), 1):
            percent = 100 * number // self._length
            if percent >= 90:
                return False
            if percent > own.percent and math.isfinite(loss):
                own.trial.report(loss, percent)
                own.percent, own.step, is_told = percent, step, True
        return is_told
