"""What an exact check measured. Numbers are powers of width unless they say otherwise."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

import pandas as pd

from .quantities import TWIN
from .uses import Use

Pair = tuple[float, float]
"""A value in the narrow model and in the wide one."""


def exponent(wide: float, narrow: float, k: float) -> float:
    """The power of ``k`` between two sizes. It is 0 if either is nothing."""
    return math.log(wide / narrow, k) if 0 < wide < math.inf and 0 < narrow < math.inf else 0.0


class Status(Enum):
    """Why a tensor's steps were not compared."""

    MISMATCH = "mismatch"
    FEW_ENTRIES = "few entries"
    RANK_SENSITIVE = "rank sensitive"
    STALLED = "stalled"
    TOO_SMALL = "too small"
    LATE = "late"
    NO_OPTIMIZER = "no optimizer"
    FROZEN = "frozen"
    UNUSED = "unused"
    NO_LR = "no lr"
    NOISE = "noise"


class Cause(Enum):
    NO_TWIN = "no twin"  # Copies do not compute what the narrow model does.
    MISMATCH = "mismatch"  # They do, and yet they train otherwise.
    SATURATION = "saturation"  # The input of a bounded function grows.


@dataclass(frozen=True)
class Obstacle:
    """What ended the runs early, or set them apart, at a module or a parameter."""

    cause: Cause
    place: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class TwinStep:
    """One step of one tensor.

    Attributes:
        error: By how much the twin's step is too large.
        epsilon: What epsilon would have added to that.
        epsilon_share: The share of the wide model's step that epsilon would have held back.
        clipping: By how much its gradient was scaled on the way to the optimizer.
        settings: The optimizer's, by quantity.
    """

    t: int
    error: float
    epsilon: float = 0.0
    epsilon_share: float = 0.0
    clipping: float = 0.0
    settings: dict[str, Pair] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TwinUse:
    """One use of a parameter.

    Attributes:
        init: By how much its init, times its multipliers, is too large. None for zeros.
        multiplier: The scalars that belong to it.
        repaired: The part of ``init`` that was repaired by a multiplier, not in the weight.
        spectral: By how much its largest singular value exceeds that of independent entries.
        smaller_part: By how much some rows of a fused matrix start smaller than the rest.
        uncopied: By how much it starts larger, where it passes through a function such as exp.
        is_magnified: It, or that part of it, starts ever smaller, and a norm restores its size.
        is_nonlinear: It passes through such a function, so scaling it does not scale its effect.
        own_decay: The sign of a further decay of the wide weights, which no group's setting shows.
    """

    use: Use
    init: float | None = None
    multiplier: float = 0.0
    repaired: float = 0.0
    spectral: float | None = None
    smaller_part: float = 0.0
    uncopied: float = 0.0
    is_magnified: bool = False
    is_nonlinear: bool = False
    own_decay: int = 0
    steps: tuple[TwinStep, ...] = ()
    status: Status | None = None


@dataclass(frozen=True, kw_only=True)
class TwinScale:
    """An attention scale, or a multiplier that belongs to no parameter, that is too large."""

    module: str
    error: float
    is_attention: bool


@dataclass(frozen=True, kw_only=True)
class TwinResult:
    """
    Attributes:
        outputs: The l1 of each module's output at init, in the untouched models.
        outside: A weight that the loop reads outside any module, where no multiplier can be put.
    """

    widths: Pair
    uses: tuple[TwinUse, ...] = ()
    scales: tuple[TwinScale, ...] = ()
    outputs: dict[str, Pair] = field(default_factory=dict)
    obstacle: Obstacle | None = None
    outside: str | None = None
    model_class: str = ""
    optimizer_classes: tuple[str, ...] = ()

    @property
    def k(self) -> float:
        return self.widths[1] / self.widths[0]

    @property
    def shows_nothing(self) -> bool:
        """It compared no tensor, and was stopped by no fault."""
        return not self.uses and not (self.obstacle and self.obstacle.cause is Cause.SATURATION)

    @property
    def leaves_steps_open(self) -> bool:
        """Only the real models can judge some of its steps."""
        return any(own.status is Status.RANK_SENSITIVE for own in self.uses)

    def power(self, pair: Pair | None) -> float | None:
        """None if a value is missing or zero."""
        return exponent(pair[1], pair[0], self.k) if pair and min(pair) > 0 else None

    def to_frame(self, axis: str) -> pd.DataFrame:
        """The numbers as rows of a report's data, to draw and to query. No verdict reads them."""
        rows = [
            (size, 0, t, TWIN + quantity, name, call, value)
            for quantity, name, call, t, pair in self._curves()
            for size, value in zip(self.widths, pair, strict=True)
        ]
        columns = [axis, "seed", "t", "quantity", "module", "call", "l1"]
        return pd.DataFrame(rows, columns=columns).drop_duplicates()

    def _curves(self) -> Iterator[tuple[str, str, int, int, Pair]]:
        yield "size", "", 0, 1, self.widths
        yield "model_class", self.model_class, 0, 1, (1.0, 1.0)
        for name in self.optimizer_classes:
            yield "optimizer_class", name, 0, 1, (1.0, 1.0)
        for name, sizes in self.outputs.items():
            yield "activation", name, 0, 1, sizes
        for call, own in enumerate(self.uses):
            name = own.use.name
            for quantity, power in (("init", own.init), ("spectral", own.spectral)):
                if power is not None:
                    yield quantity, name, call, 1, (1.0, self.k**power)
            for step in own.steps:
                yield "step", name, call, step.t, (1.0, self.k**step.error)
                yield "epsilon", name, call, step.t, (1.0, self.k**step.epsilon)
                for quantity in sorted(step.settings.keys() & {"lr", "built_lr"}):
                    yield quantity, name, call, step.t, step.settings[quantity]
        for call, scale in enumerate(self.scales, len(self.uses)):
            yield "init", scale.module, call, 1, (1.0, self.k**scale.error)
