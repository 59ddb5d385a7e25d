"""The one training loop: build a model, step it, record it, and let it go."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

from ..._base.isolation import eager, evaluating, release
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
from .recorder import Recorder, RecordingPlan
from .rows import Key
from .statistics import L1, Choices, resolve

Rows = list[dict[str, Any]]


class Probe(Protocol):
    """Measurements that are taken between steps."""

    def require_workable(self, engine: Engine) -> None: ...
    def start(self, run: Run) -> None: ...
    def measure(self, run: Run, batch: Any) -> Rows: ...
    def kept(self, run: Run) -> Rows: ...


def make_plan(
    outputs: Choices, inputs: Choices, parameters: Choices, fix_data: bool
) -> RecordingPlan:
    chosen = [resolve(choices) for choices in (outputs, inputs, parameters)]
    if any(statistics.get("l1", L1["l1"]) is not L1["l1"] for statistics in chosen):
        raise ValueError("The verdict rests on the column 'l1'. Give your statistic another name.")
    # Every row has an l1, so that a NaN there always means divergence.
    of_inputs, of_parameters = (L1 | more if more else {} for more in chosen[1:])
    return RecordingPlan(
        outputs=L1 | chosen[0], inputs=of_inputs, parameters=of_parameters, same_batch=fix_data
    )


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that the runs of one check have in common."""

    engine: Engine
    optimizer: OptimizerFactory | None
    objective: Objective
    plan: RecordingPlan
    probing: Probe | None = None

    def record(
        self, model: ModelFactory, batches: Sequence[Any], seed: int, *, evaluate: bool = False
    ) -> Rows:
        """Train one model on a batch a step. ``evaluate`` adds a last pass in eval mode."""
        with seeded(seed, self.engine.device):
            rows, remains = self._record(model, batches, evaluate)
        release(remains)
        return rows

    def _record(
        self, model: ModelFactory, batches: Sequence[Any], evaluate: bool
    ) -> tuple[Rows, list[weakref.ref[Any]]]:
        if self.probing:
            self.probing.require_workable(self.engine)
        with rates_as_built() as rates:
            run = self.engine.start(model, self.optimizer, self.objective)
        with closing(run), eager():
            if self.probing:
                self.probing.start(run)
            in_pieces = self.engine.splits_batch

            def gather(own: Any) -> list[Any]:
                return run.renumber(self.engine.gather(own))

            with Recorder(run.model, self.plan, rename=run.name, in_pieces=in_pieces) as recorder:
                rows: Rows = []
                for t, batch in enumerate(batches, 1):
                    probed = self.probing.measure(run, batch) if self.probing else []
                    self._step(run, recorder, batch, rates if t == 1 else {}, t, len(batches))
                    if self.probing and t < len(batches):
                        probed += self.probing.kept(run)
                    rows += [row | {"t": t} for row in recorder.end(gather) + probed]
                if evaluate and self.engine.can_forward:
                    recorder.begin(at_init=False, evaluating=True)
                    with evaluating(run.model):
                        run.forward(batches[-1])
                    rows += [row | {"t": len(batches)} for row in recorder.end(gather)]
            return rows, [weakref.ref(part) for part in (run.model, *run.model.parameters())]

    def _step(
        self, run: Run, recorder: Recorder, batch: Any, rates: dict[int, float], t: int, last: int
    ) -> None:
        def observe(update: PendingUpdate) -> None:
            recorder.observe(update, rates.get(id(update.parameter)))

        def attempt() -> Step:
            recorder.begin(at_init=t == 1)
            if t == last and self.engine.can_forward:
                return Step(loss=run.forward(batch))  # Nothing would ever see the last update.
            return run.step(batch, observe if self.plan.diagnose else None)

        recorder.follow_masters(run.master)
        loss = retry_overflow(attempt).loss
        if self.plan.diagnose and loss is not None:
            recorder.collector.add(Key("loss", ""), loss)
