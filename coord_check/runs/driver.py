"""The one training loop: build a model, train it until its task is done, and let it go."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..._base.isolation import eager, release
from ..._base.random_state import seeded
from ..engines.base import (
    Engine,
    ModelFactory,
    Objective,
    OptimizerFactory,
    PendingUpdate,
    Run,
    Step,
    retry_overflow,
)
from .hyperparameters import rates_as_built
from .listener import Training
from .task import Task

_STEP_SEED = 2**29


@dataclass(frozen=True, kw_only=True)
class Driver:
    """All that the runs of one check have in common."""

    engine: Engine
    optimizer: OptimizerFactory | None
    objective: Objective
    batch: Callable[[int], Any]
    """Gives the batch of this number."""

    def train(self, model: ModelFactory, task: Task[Any]) -> None:
        with seeded(task.listener.seed, self.engine.device):
            remains = self._train(model, task)
        release(remains)

    def _train(self, model: ModelFactory, task: Task[Any]) -> list[weakref.ref[Any]]:
        with rates_as_built() as built_lrs:
            run = self.engine.start(model, self.optimizer, self.objective)
        with closing(run), eager(), task.attached(Training.of(self.engine, run, self.objective)):
            for t in itertools.count():
                if task.done:
                    break
                batch = self.batch(task.listener.batch_number(t))
                # The init used up more random numbers in a wider model.
                noise = seeded(_STEP_SEED + t, self.engine.device)
                with noise if task.listener.repeats_noise else nullcontext():
                    attempt = partial(self._attempt, run, task, batch, built_lrs)
                    if retry_overflow(attempt).skipped:
                        task.overflowed()
        return [weakref.ref(part) for part in (run.model, *run.model.parameters())]

    def _attempt(self, run: Run, task: Task[Any], batch: Any, built_lrs: dict[int, float]) -> Step:
        def observe(update: PendingUpdate) -> None:
            task.observe(update, built_lrs.get(id(update.parameter)))

        with task.step(batch):
            if task.needs_update or not self.engine.can_forward:
                step = run.step(batch, observe if task.listener.observes else None)
            else:
                step = Step(loss=run.forward(batch))
            if step.skipped:
                task.skip()
            elif step.loss is not None:
                task.note_loss(step.loss)
        return step
