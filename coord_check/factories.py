"""The runs of ``check``: models from the user's factories, trained by an engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from .._base.storage.finished_runs import FinishedRuns
from .._base.storage.json_files import from_json_value, to_float, to_json_value
from .engines.base import ModelFactory, OtherEngineError
from .engines.registry import engine_named
from .engines.setups import Setup, batch_fingerprint
from .exact.twin_run import TwinRun
from .probes.probing import CHILD_TUNING, Probing
from .recording.plan import RecordingPlan
from .recording.recording import Recording
from .recording.rows import Rows
from .report import Finding
from .runs.driver import Driver
from .runs.listener import Idle, Listener
from .runs.schedule import LearningRates
from .runs.task import Task

T = TypeVar("T")
L = TypeVar("L", bound=Listener)


@dataclass
class FactoryRunner:
    """Makes the runs that a ``Procedure`` asks for, or takes them from an interrupted attempt."""

    driver: Driver
    plan: RecordingPlan
    probing: Probing
    models: Mapping[Any, ModelFactory]
    most_twins: int = 3
    resumable: bool = False
    finished: FinishedRuns | None = None
    """Rank 0 alone has it."""
    functions: list[Any] = field(default_factory=list)
    """The user's loss, step and scheduler."""
    enter_session: Callable[[Any], Any] | None = None
    """Set if the user named no engine, so that a factory's model may call for another."""
    resumed: list[Any] = field(default_factory=list)
    _has_trained: bool = False

    def recording(self, seed: int, steps: int) -> Recording:
        numbers = (
            [seed] * steps if self.plan.same_batch else range(seed * steps, (seed + 1) * steps)
        )
        return Recording(self.plan, numbers, seed, evaluates=seed == 0, probing=self.probing)

    def train(self, size: Any, task: Task[L]) -> Task[L]:
        listener = task.listener
        if isinstance(listener, TwinRun) and CHILD_TUNING in self.probing.chosen:
            listener.give_up("child tuning masks other entries at each width")
            return task
        try:
            self._on_its_engine(lambda: self._train(size, task))
        except Exception as error:
            # One rank cannot go on without the others.
            if self.driver.engine.world_size > 1 or isinstance(error, torch.OutOfMemoryError):
                raise
            if listener.done and task.schedule:
                return task  # The loop's schedule has ended before we stopped following it.
            if not (isinstance(listener, TwinRun) and listener.is_under_way and self._has_trained):
                raise  # The error is the model's own.
            reason = f"it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            listener.give_up(reason.rstrip("."))
        return task

    def _train(self, size: Any, task: Task[Any]) -> None:
        self.probing.require_workable(self.driver.engine)
        if self.resumable and isinstance(task.listener, Recording) and not task.fixes:
            self._stored_or_new(size, task)
        else:
            self.driver.train(self.models[size], task)

    def _on_its_engine(self, run: Callable[[], T]) -> T:
        try:
            result = run()
        except OtherEngineError as error:
            if self.enter_session is None:
                raise
            self.driver = replace(self.driver, engine=engine_named(error.name))
            self.enter_session(self.driver.engine.session())
            self.finished = None if self.driver.engine.rank else self.finished
            result = run()
        self._has_trained = True
        return result

    def _stored_or_new(self, size: Any, task: Task[Recording]) -> None:
        driver, recording = self.driver, task.listener
        batches = list(map(driver.batch, recording.batch_numbers))
        name, facts = (
            f"{size}-{recording.seed}-{len(batches)}",
            {"batches": batch_fingerprint(batches)},
        )
        setup = Setup(driver.engine, self.models[size], driver.optimizer, self.functions, facts)
        driver = replace(driver, optimizer=setup.optimizer)
        stored = driver.engine.broadcast(self.finished.get(name, _parse) if self.finished else None)
        if stored is None:
            driver.train(setup.model, task)
            if self.finished:
                lrs = to_json_value(task.schedule.found) if task.schedule else {}
                self.finished.put(name, {"setup": setup.facts, "rows": recording.rows, "lrs": lrs})
            return
        stored_setup, recording.rows, found = stored
        if size not in self.resumed:  # Building one model of each size shows what has changed.
            driver.train(setup.model, Task(Idle()))
            if self.finished:
                setup.require_as(stored_setup, self.finished.path)
        if task.schedule:
            task.schedule.found = found
        self.resumed.append(size)


def _parse(document: dict[str, Any]) -> tuple[dict[str, Any], Rows, LearningRates]:
    keys = ("quantity", "module", "t", "call")
    rows = [
        {k: v if k in keys else to_float(v) for k, v in row.items()} for row in document["rows"]
    ]
    return document["setup"], rows, from_json_value(LearningRates, document.get("lrs", {}))


def resumed_warning(count: int) -> Finding:
    return Finding(
        kind="resumed",
        summary=f"{count} of the runs come from an earlier, interrupted attempt.",
        advice="If anything that they read has changed since, run the check afresh.",
    )
