"""Learning-rate schedules, as one factor on all of an optimizer's groups."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from ..coord_check.engines.optimizers import unpack_optimizers

DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "warmup_constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}
_DEFAULT_WARMUP = 0.1


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up over ``warmup`` steps, and then the decay called ``name``."""

    name: str
    steps: int
    warmup: int

    @classmethod
    def of(cls, name: str, steps: int, warmup: float | None) -> Schedule:
        """``warmup`` is a fraction of the steps if it is below 1, and else a number of them."""
        if name not in DECAYS:
            raise ValueError(f"Unknown schedule {name!r}. Use one of: {', '.join(DECAYS)}.")
        if name == "constant" and warmup:
            raise ValueError("The schedule 'constant' has no warm-up. Use 'warmup_constant'.")
        if warmup is None:
            warmup = 0 if name == "constant" else _DEFAULT_WARMUP
        if not (0 <= warmup < 1 or (1 <= warmup < steps and warmup == int(warmup))):
            raise ValueError(
                f"`warmup` must be a fraction below 1, or a whole number of steps below the "
                f"run's {steps}, not {warmup:g}."
            )
        return cls(name, steps, min(round(warmup * steps if warmup < 1 else warmup), steps - 1))

    def factor(self, done: int) -> float:
        """The factor for the update that follows ``done`` others. No update has a factor of 0."""
        if done < self.warmup:
            return (done + 1) / self.warmup
        return DECAYS[self.name](min((done - self.warmup) / (self.steps - self.warmup), 1.0))

    def attach(self, built: Any) -> Any:
        """Add a scheduler to each optimizer that an optimizer factory returned."""
        if self.name == "constant":
            return built
        optimizers, schedulers = unpack_optimizers(built)
        if schedulers:
            raise ValueError(
                f"The optimizer comes with a scheduler, which the schedule {self.name!r} would "
                "overrule. Set the schedule to 'constant', or leave the scheduler out."
            )
        # LambdaLR multiplies each group's own rate, so muP's ratios hold. It would try to put any
        # callable but a plain function into its checkpoint.
        return [*optimizers, *(LambdaLR(one, lambda t: self.factor(t)) for one in optimizers)]
