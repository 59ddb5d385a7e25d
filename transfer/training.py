"""One run of a sweep: train, log, validate, checkpoint, and stop if it diverges."""

from __future__ import annotations

import gc
import math
import weakref
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from .._base.isolation import evaluating
from .._base.random_state import seeded
from ..coord_check.engines import Run, Step
from ..coord_check.engines.base import retry_overflow
from ..coord_check.probes import kept_fractions
from .batches import Feed, held_out
from .checkpoints import Checkpoints, random_state, set_random_state
from .grid import Cell, Outcome
from .meters import Meter, UpdateMeter, examples_in, with_perplexity
from .recipe import Recipe
from .run_setup import start

Row = dict[str, Any]

PATIENCE = 10
"""A loss may spike and recover, so it must stay high for this many steps to count as diverged."""


def train(
    recipe: Recipe, cell: Cell, checkpoints: Checkpoints, report: Callable[[Row], None]
) -> Outcome:
    """Train one cell of the grid, from its checkpoint if it has one. ``report`` gets each row."""
    with seeded(cell.seed, recipe.engine.device):
        outcome, model = _train(recipe, cell, checkpoints, report)
    if model() is not None:  # A cycle would keep this model in memory beside the next.
        gc.collect()
    return outcome


def _train(
    recipe: Recipe, cell: Cell, checkpoints: Checkpoints, report: Callable[[Row], None]
) -> tuple[Outcome, weakref.ref[Any]]:
    meter = Meter(recipe)
    run, setup = start(recipe, cell, meter.objective)
    with closing(run):
        training = _Training(recipe, run, meter, cell.seed)
        if saved := checkpoints.load():
            setup.require_as(saved["setup"], checkpoints.folder)
            training.restore(saved)
        while not training.is_over:
            rows = training.advance()
            for row in rows:
                report(row)
            if not training.is_over and checkpoints.is_due(training.progress.step, bool(rows)):
                checkpoints.save(training.progress.step, training.state() | {"setup": setup.facts})
        return training.outcome(setup.facts), weakref.ref(run.model)


@dataclass
class _Progress:
    """All that the loop itself remembers, in plain values for a checkpoint."""

    step: int = 0
    first_loss: float | None = None
    steps_too_high: int = 0
    diverged: bool = False
    unlogged: list[float] = field(default_factory=list)
    ending: list[float] = field(default_factory=list)
    log: list[Row] = field(default_factory=list)


class _Training:
    def __init__(self, recipe: Recipe, run: Run, meter: Meter, seed: int) -> None:
        self.recipe, self.run, self.meter, self.seed = recipe, run, meter, seed
        self.feed = Feed(recipe, seed)
        self.progress = _Progress()
        self.maps: dict[str, Any] = {}

    @property
    def is_over(self) -> bool:
        return self.progress.diverged or self.progress.step == self.recipe.plan.steps

    def advance(self) -> list[Row]:
        """Take one step, and return the rows that it adds to the log."""
        recipe, progress = self.recipe, self.progress
        progress.step += 1
        is_last = progress.step == recipe.plan.steps
        is_logged = is_last or progress.step == 1 or progress.step % recipe.log_interval == 0
        batch = recipe.engine.draw(self.feed)
        loss, measured = self._update(batch, is_logged)
        self._note(loss)
        rows = []
        if is_logged or progress.diverged:
            mean = sum(progress.unlogged) / len(progress.unlogged)
            rows.append(self._row("train", {"loss": mean, **measured}, batch))
            progress.unlogged = []
        is_due = is_last or progress.step % (recipe.validate_every or recipe.plan.steps) == 0
        if is_due and recipe.validation is not None and not progress.diverged:
            rows.append(self._validate())
            progress.diverged = not math.isfinite(rows[-1]["loss"])
        progress.log += rows
        return rows

    def _update(self, batch: Any, is_logged: bool) -> tuple[float, dict[str, Any]]:
        measured: dict[str, Any] = {}

        def attempt() -> Step:
            nonlocal measured
            update = UpdateMeter(self.run) if is_logged else None
            if update:
                self.meter.begin()
            step = self.run.step(batch, update.observe if update else None)
            measured = self.meter.end() | update.end(self.recipe.engine) if update else {}
            if step.loss is None:
                raise ValueError("A sweep compares losses, so your `step` must return the loss.")
            if update and step.gradient_norm is not None:  # What was observed had been clipped.
                measured["gradient_norm"] = float(step.gradient_norm)
            return step

        step = retry_overflow(attempt)
        return float(step.loss), {} if step.skipped else measured  # type: ignore[arg-type]

    def _note(self, loss: float) -> None:
        progress, factor = self.progress, self.recipe.divergence
        progress.unlogged.append(loss)
        if progress.step > 0.9 * self.recipe.plan.steps:
            progress.ending.append(loss)
        if progress.first_loss is None:
            progress.first_loss = loss
        # A first loss of 0 or less gives no scale to compare with.
        is_high = factor is not None and 0 < factor * progress.first_loss < loss
        progress.steps_too_high = progress.steps_too_high + 1 if is_high else 0
        progress.diverged = not math.isfinite(loss) or progress.steps_too_high >= PATIENCE

    def _validate(self) -> Row:
        parts, weights = [], []
        # Under a seed of its own, so that how often a run validates has no effect on it.
        with evaluating(self.run.model), seeded(0, self.recipe.engine.device):
            for batch in held_out(self.recipe):
                self.meter.begin()
                loss = self.run.forward(batch)
                parts.append({"loss": float(loss), **self.meter.end()})  # type: ignore[arg-type]
                weights.append(examples_in(batch))
        means = {name: np.average([p[name] for p in parts], 0, weights) for name in parts[0]}
        return self._row("validation", means, batch)

    def _row(self, split: str, values: dict[str, Any], batch: Any) -> Row:
        is_map = {name: getattr(value, "ndim", 0) == 2 for name, value in values.items()}
        self.maps = {name: value for name, value in values.items() if is_map[name]}
        numbers = {name: float(value) for name, value in values.items() if not is_map[name]}
        numbers = with_perplexity(numbers, self.recipe, batch)
        return {"step": self.progress.step, "split": split, **numbers}

    def outcome(self, setup: dict[str, Any]) -> Outcome:
        progress = self.progress
        if progress.diverged:
            return Outcome(loss=math.inf, diverged_at=progress.step, log=progress.log, setup=setup)
        if self.recipe.validation is None:
            loss = sum(progress.ending) / len(progress.ending)
        else:
            loss = progress.log[-1]["loss"]
        maps = {name: value.tolist() for name, value in self.maps.items()}
        kept = kept_fractions(self.run.optimizers) if self.recipe.engine.whole_model else {}  # type: ignore[attr-defined]
        return Outcome(loss=loss, log=progress.log, maps=maps, kept=kept, setup=setup)

    def state(self) -> dict[str, Any]:
        return {
            "run": self.run.state_dict(),
            "data": self.feed.position,
            "random": random_state(self.recipe.engine.device),
            "progress": asdict(self.progress),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.run.load_state_dict(state["run"])
        self.feed = Feed(self.recipe, self.seed, state["data"])
        self.progress = _Progress(**state["progress"])
        set_random_state(state["random"], self.recipe.engine.device)
