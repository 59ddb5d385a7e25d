"""Recording the first steps of a launched script, which is stopped after them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from torch import nn

from ..._base.isolation import eager, evaluating
from ..._base.ranks import gather
from ..._base.sharding import read_master
from ..engines import PendingUpdate
from ..recording.recorder import Recorder, RecordingPlan
from ..recording.training import Rows

_OF_FORWARD = ("activation", "fan_out")


class Sampler:
    """Hands the rows of each step to ``keep``. Every rank gets the same rows.

    Attributes:
        t: The number of the running step. One that overflowed is not counted.
    """

    def __init__(self, model: nn.Module, plan: RecordingPlan, keep: Callable[[Rows], None]) -> None:
        self.t = 1
        self._model, self._keep = model, keep
        self._recorder = Recorder(model, plan, in_pieces=True, training_only=True)
        self._is_skipped = self._has_moved = False

    @contextmanager
    def step(self) -> Iterator[None]:
        self._is_skipped = self._has_moved = False
        with self._recording():
            yield
        if not self._is_skipped:
            self.t += 1

    def observe(self, update: PendingUpdate, built_lr: float | None = None) -> None:
        self._has_moved = True
        self._recorder.observe(update, built_lr if self.t == 1 else None)

    def skip(self) -> None:
        self._is_skipped = True

    def evaluate(self, forward: Callable[[], object]) -> None:
        """Between steps, record the outputs in eval mode, where a multiplier may be missing."""
        # The call is out of its context, such as autocast, and serves only for a warning.
        with suppress(RuntimeError), eager(), self._recorder, evaluating(self._model):
            self._recorder.begin(at_init=False, evaluating=True)
            forward()
            self._keep([row | {"t": self.t} for row in self._recorder.end()])

    @contextmanager
    def _recording(self) -> Iterator[None]:
        recorder = self._recorder
        recorder.follow_masters(read_master)
        with eager(), recorder:
            recorder.begin(at_init=self.t == 1)
            yield
        if self._is_skipped or not self._has_moved:
            return
        rows = recorder.end(gather)
        if self.t == 1 and not any(row["quantity"] in _OF_FORWARD for row in rows):
            raise ValueError(
                "The optimizer stepped, but the model had not run in training mode. Call "
                "model.train() before the first step."
            )
        self._keep([row | {"t": self.t} for row in rows])
