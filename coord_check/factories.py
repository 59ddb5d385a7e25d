"""The runs of ``check``: models from the user's factories, trained by an engine."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch

from .._base.isolation import eager
from .._base.random_state import seeded
from .._base.storage.finished_runs import FinishedRuns
from .._base.storage.json_files import to_float
from .engines.base import ModelFactory, OtherEngineError, Step, retry_overflow
from .engines.batches import Batches
from .engines.registry import engine_named
from .engines.setups import Setup, batch_fingerprint
from .exact.follower import Follower, NoTwinError
from .recording.hyperparameters import rates_as_built
from .recording.training import Job, Rows
from .report import Finding

T = TypeVar("T")
F = TypeVar("F", bound=Follower)

_STEP_SEED = 2**29


@dataclass
class FactoryRunner:
    """Makes the runs that a ``Procedure`` asks for, or takes them from an interrupted attempt."""

    job: Job
    models: Mapping[Any, ModelFactory]
    batches: Batches
    resumable: bool = False
    finished: FinishedRuns | None = None
    """Rank 0 alone has it."""
    functions: list[Any] = field(default_factory=list)
    """The user's loss, step and scheduler."""
    enter_session: Callable[[Any], Any] | None = None
    """Set if the user named no engine, so that a factory's model may call for another."""
    masks_gradients: bool = False
    resumed: list[Any] = field(default_factory=list)
    _has_trained: bool = False

    def record(self, size: Any, seed: int, steps: int) -> Rows:
        is_fixed = self.job.plan.same_batch
        batches = [self.batches[seed if is_fixed else seed * steps + t] for t in range(steps)]
        if self.resumable:
            return self._on_its_engine(lambda: self._stored_or_new(size, seed, batches))
        model = self.models[size]
        return self._on_its_engine(
            lambda: self.job.record(model, batches, seed, evaluate=seed == 0)
        )

    def follow(self, size: Any, follower: F) -> F:
        if self.masks_gradients:
            follower.give_up(NoTwinError("", "child tuning masks other entries at each width"))
            return follower
        try:
            self._on_its_engine(lambda: self._follow(size, follower))
        except Exception as error:
            # An error of the model's own is raised, and one rank cannot go on without the others.
            is_ours = follower.is_under_way and self.job.engine.world_size == 1
            if not (is_ours and self._has_trained) or isinstance(error, torch.OutOfMemoryError):
                raise
            reason = f"it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            follower.give_up(NoTwinError("", reason.rstrip(".")))
        return follower

    def _follow(self, size: Any, follower: Follower) -> None:
        job = self.job

        def attempt(batch: Any, lrs: dict[int, float]) -> Step:
            with follower.step():
                step = run.step(batch, lambda u: follower.observe(u, lrs.get(id(u.parameter))))
                if step.skipped:
                    follower.skip()
            return step

        with seeded(follower.seed, job.engine.device):
            with rates_as_built() as built:
                run = job.engine.start(self.models[size], job.optimizer, job.objective)
            with (
                closing(run),
                eager(),
                follower.attach(run.model, run.read, run.write, job.engine.gather),
            ):
                for t in itertools.takewhile(lambda _: not follower.done, itertools.count()):
                    # Fresh batches reach more experts. The init used up more random numbers in
                    # the wide model, so noise in the step needs a seed of its own.
                    batch = self.batches[t]
                    with seeded(_STEP_SEED + t, job.engine.device):
                        if retry_overflow(partial(attempt, batch, built if t == 0 else {})).skipped:
                            follower.give_up(NoTwinError("", "its gradients overflow"))

    def _on_its_engine(self, run: Callable[[], T]) -> T:
        try:
            result = run()
        except OtherEngineError as error:
            if self.enter_session is None:
                raise
            self.job = replace(self.job, engine=engine_named(error.name))
            self.enter_session(self.job.engine.session())
            self.finished = None if self.job.engine.rank else self.finished
            result = run()
        self._has_trained = True
        return result

    def _stored_or_new(self, size: Any, seed: int, batches: list[Any]) -> Rows:
        engine, name = self.job.engine, f"{size}-{seed}-{len(batches)}"
        facts = {"batches": batch_fingerprint(batches)}
        setup = Setup(engine, self.models[size], self.job.optimizer, self.functions, facts)
        stored = engine.gather(self.finished.get(name, _parse) if self.finished else None)[0]
        if stored is None:
            job = replace(self.job, optimizer=setup.optimizer)
            rows = job.record(setup.model, batches, seed, evaluate=seed == 0)
            if self.finished:
                self.finished.put(name, {"setup": setup.facts, "rows": rows})
            return rows
        if size not in self.resumed:  # Building one model of each size shows what has changed.
            with seeded(seed, engine.device):
                engine.start(setup.model, setup.optimizer, self.job.objective).close()
            if self.finished:
                setup.require_as(stored[0], self.finished.path)
        self.resumed.append(size)
        return stored[1]


def _parse(document: dict[str, Any]) -> tuple[dict[str, Any], Rows]:
    keys = ("quantity", "module", "t", "call")
    rows = [
        {k: v if k in keys else to_float(v) for k, v in row.items()} for row in document["rows"]
    ]
    return document["setup"], rows


def resumed_warning(count: int) -> Finding:
    return Finding(
        kind="resumed",
        summary=f"{count} of the runs come from an earlier, interrupted attempt.",
        advice="If anything that they read has changed since, run the check afresh.",
    )
