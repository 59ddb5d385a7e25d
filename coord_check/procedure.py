"""Which runs a check makes, by its method, whoever makes them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import pandas as pd

from .._base.axes import WIDTH, Axis
from .._base.progress import with_progress
from .diagnosis.judging import assess_runs
from .diagnosis.verdict import Assessment, failed_names
from .diagnosis.wording import report_of
from .exact.proof import no_twin, prove
from .recording.recording import Recording
from .report import Report
from .runs.fixes import AppliedFixes
from .runs.listener import Listener
from .runs.schedule import LearningRates, ScheduleReader, schedule_of
from .runs.task import Task
from .schema.fixes import Changes
from .schema.frames import normalize
from .schema.supplement import Supplement, Trial
from .schema.twin import TwinResult

L = TypeVar("L", bound=Listener)

METHODS = ("auto", "exact", "statistical")
DEFAULT_STEPS = 4


class Runner(Protocol):
    """Trains a fresh model of a size each time, on the same batches at every size.

    Attributes:
        most_twins: How many pairs of widths are worth trying, if one has no twin.
    """

    most_twins: int

    def recording(self, seed: int, steps: int) -> Recording:
        """The listener that records so many forward passes."""

    def train(self, size: Any, task: Task[L]) -> Task[L]:
        """Train until the task is done, and give it back."""


@dataclass(kw_only=True)
class Procedure:
    """The arguments are those of ``check``. ``steps`` ends as the number recorded.

    Attributes:
        changes: Applied in every run.
        is_brief: It neither reads the schedule nor draws further inits, since another check does.
    """

    sizes: Collection[Any]
    method: str = "auto"
    axis: Axis = WIDTH
    steps: int | None = None
    seeds: int = 3
    max_seeds: int = 24
    waive: Iterable[str] = ()
    progress: bool = True
    changes: Changes | None = None
    is_brief: bool = False
    _frames: dict[tuple[Any, int], pd.DataFrame] = field(default_factory=dict, init=False)
    _lrs: dict[Any, LearningRates] = field(default_factory=dict, init=False)
    _twin: TwinResult | None = field(default=None, init=False)
    _are_fixes_applied: bool = field(default=True, init=False)
    _needs_softmax: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"Unknown method {self.method!r}. Use one of: {', '.join(METHODS)}.")
        self.sizes = sorted(self.sizes)
        self._given_steps, self.steps = self.steps, self.steps or DEFAULT_STEPS

    def run(self, runner: Runner) -> Report:
        assessment = self.measure(runner)
        return self.report(assessment, self._try(runner, assessment) if assessment.fixes else None)

    def report(self, assessment: Assessment, trial: Trial | None = None) -> Report:
        frames = [self._real_rows()] if self._frames else []
        if self._twin:
            frames.append(self._twin.to_frame(self.axis.name))
        data, _ = normalize(pd.concat(frames, ignore_index=True), self.axis)
        data = self._supplement(trial).attach_to(data)
        return report_of(self._assess(trial) if trial else assessment, data, self.axis)

    def measure(self, runner: Runner) -> Assessment:
        """Add steps if learning starts late, and seeds while chance may explain the result."""
        if self.method == "exact":
            self._prove(runner)
            return self._assess()
        if self.method == "auto" and self.axis.has_twin and len(self.sizes) > 1:
            self._record(runner, [(min(self.sizes), 0)])  # An error of the model's own shows here.
            self._prove(runner)
        steps = [own.steps[0].t for own in self._twin.uses if own.steps] if self._twin else []
        if max(steps, default=0) >= DEFAULT_STEPS:
            self._take_more_steps()
        assessment = self._extend(runner, self.seeds)
        if assessment.needs_steps and self._take_more_steps():
            assessment = self._extend(runner, self.seeds)
        if assessment.goes_beyond_twin:
            assessment = self._double_seeds(runner)
        while assessment.needs_seeds and self._seeds_made < self.max_seeds:
            assessment = self._double_seeds(runner)
        return assessment

    def _try(self, runner: Runner, found: Assessment) -> Trial | None:
        """Check again with all the fixes, if they can be applied, by the method behind them."""
        twin = self._twin
        closed = (
            {twin.outside, *(u.use.name for u in twin.uses if u.is_nonlinear)} if twin else set()
        )
        if any(fix.setting == "multiplier" and closed & {*fix.names} for fix in found.fixes):
            return None
        changes = Changes(base=min(self.sizes), fixes=found.fixes)
        again: dict[str, Any] = {"steps": self.steps, "changes": changes, "is_brief": True}
        is_exact = all(own.is_exact for own in found.findings if own.fixes)
        if twin and is_exact and not (self._frames and twin.leaves_steps_open):
            again |= {"method": "exact", "sizes": twin.widths, "steps": self._given_steps}
        else:
            again |= {"seeds": self._seeds_made, "max_seeds": self._seeds_made}
            if twin and twin.shows_nothing:  # It could not be built, and is not tried again.
                again["method"] = "statistical"
        trial = replace(self, **again)
        after = trial.measure(runner)
        if trial.method != self.method and trial._twin and trial._twin.shows_nothing:
            # The faults had kept what tells a twin's copies apart from showing.
            seeds = self._seeds_made
            trial = replace(trial, method="statistical", sizes=self.sizes, steps=self.steps)
            trial.seeds = trial.max_seeds = seeds
            after = trial.measure(runner)
        scales = {fix for fix in found.fixes if fix.setting == "attention_scale"}
        lacks_softmax = trial._needs_softmax and scales.intersection(after.fixes)
        if lacks_softmax or not trial._are_fixes_applied:
            return None
        return Trial(fixes=found.fixes, failed=failed_names(found, after))

    def _prove(self, runner: Runner) -> None:
        if not self.axis.has_twin:
            reason = f"a {self.axis.larger} model is not made of copies of a smaller one"
            self._twin = no_twin(reason, self.sizes)
            return
        is_alone = self.method == "exact"
        self._twin = prove(
            lambda size, listener: self._train(runner, size, listener, reads_schedule=is_alone),
            self.sizes,
            axis=self.axis,
            steps=max((self._given_steps or DEFAULT_STEPS) - 1, 1),
            most_steps=max((self._given_steps or 2 * DEFAULT_STEPS) - 1, 1),
            most_pairs=runner.most_twins,
            draws_again=is_alone and not self.is_brief,
        )

    def _take_more_steps(self) -> bool:
        if self._given_steps or self.steps != DEFAULT_STEPS:
            return False
        self.steps, self._frames = 2 * DEFAULT_STEPS, {}
        return True

    @property
    def _seeds_made(self) -> int:
        return len(self._frames) // len(self.sizes)

    def _double_seeds(self, runner: Runner) -> Assessment:
        return self._extend(runner, min(2 * self._seeds_made, self.max_seeds))

    def _extend(self, runner: Runner, seeds: int) -> Assessment:
        """Run every size up to this number of seeds."""
        runs = itertools.product(self.sizes, range(seeds))
        self._record(runner, [run for run in runs if run not in self._frames])
        return self._assess()

    def _record(self, runner: Runner, runs: list[tuple[Any, int]]) -> None:
        show = self.progress and len(runs) > 1
        for size, seed in with_progress(runs, lambda run: f"{self.axis} {run[0]}", show):
            recording = runner.recording(seed, self.steps or DEFAULT_STEPS)
            is_end = size in (min(self.sizes), max(self.sizes))
            rows = self._train(runner, size, recording, reads_schedule=is_end).rows
            keys = {self.axis.name: size, "seed": seed}
            self._frames[size, seed] = pd.DataFrame(rows).assign(**keys)

    def _train(self, runner: Runner, size: Any, listener: L, reads_schedule: bool) -> L:
        task = Task(listener)
        if self.changes:
            task.fixes = AppliedFixes.at(size, self.changes)
        if reads_schedule and not self.is_brief and size not in self._lrs:
            task.schedule = ScheduleReader()
        task = runner.train(size, task)
        if task.fixes:
            self._are_fixes_applied &= task.fixes.is_complete
            self._needs_softmax |= task.fixes.needs_softmax
        if task.schedule and task.schedule.found.lrs:
            self._lrs[size] = task.schedule.found
        return task.listener

    def _real_rows(self) -> pd.DataFrame:
        frames = [self._frames[run] for run in sorted(self._frames)]
        return normalize(pd.concat(frames, ignore_index=True), self.axis)[0]

    def _supplement(self, trial: Trial | None) -> Supplement:
        schedule = None
        if len(self._lrs) > 1:
            sizes = min(self._lrs), max(self._lrs)
            schedule = schedule_of(sizes, self._lrs[sizes[0]], self._lrs[sizes[1]])
        return Supplement(twin=self._twin, schedule=schedule, trial=trial)

    def _assess(self, trial: Trial | None = None) -> Assessment:
        real = self._real_rows() if self._frames else pd.DataFrame()
        return assess_runs(real, self._supplement(trial), self.axis, self.waive)
