"""The run of one real model: its first steps, as rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from torch import Tensor

from ..._base.isolation import evaluating
from ..engines.base import PendingUpdate
from ..runs.listener import Listener, Training
from .plan import RecordingPlan
from .recorder import Recorder
from .rows import Key, Rows

_OF_FORWARD = ("activation", "fan_out")


class Probe(Protocol):
    """Measurements that are taken between steps."""

    def start(self, training: Training) -> None: ...
    def measure(self, training: Training, batch: Any) -> Rows: ...
    def kept(self, training: Training) -> Rows: ...


class Recording(Listener):
    """Records a forward pass on each of these batches. Every rank gets the same ``rows``.

    Args:
        evaluates: Add a pass in eval mode, where a multiplier may be missing.
    """

    def __init__(
        self,
        plan: RecordingPlan,
        batch_numbers: Sequence[int],
        seed: int,
        *,
        evaluates: bool = False,
        probing: Probe | None = None,
    ) -> None:
        self.plan, self.batch_numbers, self.seed = plan, batch_numbers, seed
        self.rows: Rows = []
        self.observes = plan.diagnose
        self._evaluates, self._probing = evaluates, probing
        self._t = 1
        self._probed: Rows | None = None
        self._evaluated: Rows = []
        self._is_skipped = False

    @property
    def needs_update(self) -> bool:  # type: ignore[override]
        """Nothing would ever see the last one."""
        return self._t < len(self.batch_numbers)

    def batch_number(self, t: int) -> int:
        return self.batch_numbers[min(t, len(self.batch_numbers) - 1)]

    @contextmanager
    def attached(self, training: Training) -> Iterator[None]:
        if self._probing:
            self._probing.start(training)
        self._training = training
        self._recorder = Recorder(
            training.model,
            self.plan,
            rename=training.name,
            in_pieces=training.splits_batch,
            training_only=training.run is None,
        )
        try:
            with self._recorder:
                yield
        finally:
            del self._training, self._recorder

    @contextmanager
    def step(self, batch: Any = None) -> Iterator[None]:
        if self._probed is None:  # An attempt that overflowed has been here already.
            self._probed = self._probing.measure(self._training, batch) if self._probing else []
            self._recorder.follow_masters(self._training.master)
            if self._training.run is None:  # A script's last step will change the weights.
                self._evaluate(batch)
        self._is_skipped = False
        self._recorder.begin(at_init=self._t == 1)
        yield
        if not self._is_skipped:
            self._end_step(batch)

    def observe(self, update: PendingUpdate, built_lr: float | None = None) -> None:
        self._recorder.observe(update, built_lr if self._t == 1 else None)

    def note_loss(self, loss: Tensor | float) -> None:
        if self.plan.diagnose:
            self._recorder.collector.add(Key("loss", ""), loss)

    def skip(self) -> None:
        self._is_skipped = True

    def overflowed(self) -> None:
        self.note_loss(math.nan)
        self._end_step(None)

    def _evaluate(self, batch: Any) -> None:
        training = self._training
        if training.forward is None or self.needs_update or not self._evaluates:
            return
        self._recorder.begin(at_init=False, evaluating=True)
        # A script's call is repeated out of its context, such as autocast, and may fail for that.
        tolerated = (RuntimeError,) if training.run is None else ()
        with suppress(*tolerated), evaluating(training.model):
            training.forward(batch)
        self._evaluated = self._fetched()

    def _end_step(self, batch: Any) -> None:
        rows = self._fetched() + (self._probed or [])
        is_unseen = self._t == 1 and not any(row["quantity"] in _OF_FORWARD for row in rows)
        if is_unseen and self._training.run is None:
            raise ValueError(
                "The optimizer stepped, but the model had not run in training mode. Call "
                "model.train() before the first step."
            )
        if self._probing and self.needs_update:
            rows += self._probing.kept(self._training)
        if batch is not None:
            self._evaluate(batch)
        self.rows += [row | {"t": self._t} for row in rows + self._evaluated]
        self.done, self._probed = not self.needs_update, None
        self._t += 1

    def _fetched(self) -> Rows:
        run, gather = self._training.run, self._training.gather
        return self._recorder.end(lambda own: run.renumber(gather(own)) if run else gather(own))
