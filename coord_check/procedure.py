"""Which runs a check makes, by its method, whoever makes them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import pandas as pd

from .._base.progress import with_progress
from .diagnosis.methods import judge
from .diagnosis.verdict import needs_more_seeds, needs_more_steps
from .exact.follower import Follower
from .exact.proof import no_twin, prove
from .recording.training import Rows
from .report import Report

F = TypeVar("F", bound=Follower)

METHODS = ("auto", "exact", "statistical")
DEFAULT_STEPS = 4


class Runner(Protocol):
    """Trains a fresh model of a width or depth each time."""

    def record(self, size: Any, seed: int, steps: int) -> Rows:
        """Record this many forward passes, with an update after each but the last."""

    def follow(self, size: Any, follower: F) -> F:
        """Train until the follower is done, on the same batches at every size."""


@dataclass(kw_only=True)
class Procedure:
    """The arguments are those of ``check``. ``steps`` ends as the number recorded."""

    sizes: Collection[Any]
    method: str = "auto"
    axis: str = "width"
    steps: int | None = None
    seeds: int = 3
    max_seeds: int = 24
    waive: Iterable[str] = ()
    progress: bool = True
    _frames: list[pd.DataFrame] = field(default_factory=list)
    _seeds_made: int = 0

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"Unknown method {self.method!r}. Use one of: {', '.join(METHODS)}.")
        self.sizes = sorted(self.sizes)

    def run(self, runner: Runner) -> Report:
        """Add steps if learning starts late, and seeds while noise prevents a verdict."""
        steps = self.steps or DEFAULT_STEPS
        most_steps = self.steps or 2 * DEFAULT_STEPS
        self.steps = steps
        if self.method == "exact":
            return self._judge(self._twin(runner, steps, most_steps))
        self._extend(runner, self.seeds)
        report, twin = self._judge(), None
        if steps < most_steps and needs_more_steps(report):
            self.steps, self._seeds_made, self._frames = most_steps, 0, []
            self._extend(runner, self.seeds)
            report = self._judge()
        if self.method == "auto" and self.axis == "width" and len(self.sizes) > 1:
            report = self._judge(twin := self._twin(runner, steps, most_steps))
        while needs_more_seeds(report) and self._seeds_made < self.max_seeds:
            self._extend(runner, min(2 * self._seeds_made, self.max_seeds))
            report = self._judge(twin)
        return report

    def _twin(self, runner: Runner, steps: int, most_steps: int) -> pd.DataFrame:
        if self.axis != "width":
            reason = "a deeper model is not made of copies of a shallower one"
            return no_twin(reason, self.sizes).rename(columns={"width": self.axis})
        # Beside the recorded widths, the twin must answer for all of them.
        updates = {"steps": max(steps - 1, 1), "most_steps": max(most_steps - 1, 1)}
        return prove(runner.follow, self.sizes, widest=self.method == "auto", **updates)

    def _extend(self, runner: Runner, seeds: int) -> None:
        """Run every size up to this number of seeds."""
        runs = list(itertools.product(self.sizes, range(self._seeds_made, seeds)))
        for size, seed in with_progress(runs, lambda run: f"{self.axis} {run[0]}", self.progress):
            frame = pd.DataFrame(runner.record(size, seed, self.steps or DEFAULT_STEPS))
            self._frames.append(frame.assign(**{self.axis: size, "seed": seed}))
        self._seeds_made = seeds

    def _judge(self, twin: pd.DataFrame | None = None) -> Report:
        frames = self._frames if twin is None else [*self._frames, twin]
        return judge(pd.concat(frames, ignore_index=True), axis=self.axis, waive=self.waive)
