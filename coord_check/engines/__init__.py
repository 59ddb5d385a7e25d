"""How a training step is taken. These are the parts from which to write an engine."""

from .base import Engine, PendingUpdate, Run, Step
from .observer import observe_steps

__all__ = ["Engine", "PendingUpdate", "Run", "Step", "observe_steps"]
