"""All that one run is for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor

from ..engines.base import PendingUpdate
from .fixes import AppliedFixes
from .listener import Listener, Training
from .schedule import ScheduleReader

L = TypeVar("L", bound=Listener)


@dataclass
class Task(Generic[L]):
    """A run for one listener. It may have fixes applied, and may go on to read the schedule."""

    listener: L
    fixes: AppliedFixes | None = None
    schedule: ScheduleReader | None = None

    @property
    def done(self) -> bool:
        return self.listener.done and (self.schedule is None or self.schedule.done)

    @property
    def needs_update(self) -> bool:
        return self.listener.done or self.listener.needs_update

    @contextmanager
    def attached(self, training: Training) -> Iterator[None]:
        with ExitStack() as stack:
            if self.fixes:
                stack.enter_context(self.fixes.attached(training))
            if self.schedule:
                stack.enter_context(self.schedule.attached(training))
            self._listening = stack.enter_context(ExitStack())
            stack.callback(delattr, self, "_listening")
            self._listening.enter_context(self.listener.attached(training))
            yield

    @contextmanager
    def step(self, batch: Any = None) -> Iterator[None]:
        with ExitStack() as stack:
            for listener in self._listeners():
                stack.enter_context(listener.step(batch))
            yield
        if self.listener.done:
            self._listening.close()

    def observe(self, update: PendingUpdate, built_lr: float | None = None) -> None:
        for listener in self._listeners():
            listener.observe(update, built_lr)

    def note_loss(self, loss: Tensor) -> None:
        for listener in self._listeners():
            listener.note_loss(loss)

    def skip(self) -> None:
        for listener in self._listeners():
            listener.skip()

    def overflowed(self) -> None:
        for listener in self._listeners():
            listener.overflowed()

    def _listeners(self) -> list[Listener]:
        """The schedule's reader comes first, since a twin changes its groups."""
        found: list[Listener] = [self.schedule] if self.schedule else []
        return found if self.listener.done else [*found, self.listener]
