"""A fitted curve beside its tolerance."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ..._base.names import module_of
from ..fitting.curves import Curve
from ..fitting.fit import Fit
from ..tolerances import GROWTH, VANISHING


@dataclass(frozen=True)
class Reading:
    """One exponent that the verdict rests on.

    Attributes:
        is_backed: No setting speaks against it, such as the learning rate behind an update.
        is_output: It is of a module's output, whose growth any fault before it may cause.
        first: In a watched run, the exponent of the first steps, from which it has moved.
    """

    name: str
    quantity: str
    t: int
    fit: Fit
    floor: float = VANISHING
    ceiling: float = GROWTH
    curve: Curve | None = None
    is_backed: bool = True
    is_output: bool = False
    is_at_init: bool = False
    first: float | None = None

    @property
    def grows(self) -> bool:
        return self.fit.low > self.ceiling

    @property
    def vanishes(self) -> bool:
        return self.fit.high < self.floor

    @property
    def is_out(self) -> bool:
        return self.grows or self.vanishes

    @property
    def straddles(self) -> bool:
        return not self.is_out and (self.fit.high > self.ceiling or self.fit.low < self.floor)

    @property
    def excess(self) -> float:
        """How far the exponent is beyond its tolerance; negative inside it."""
        return max(self.fit.exponent - self.ceiling, self.floor - self.fit.exponent)

    @property
    def expected(self) -> str:
        if self.first is not None:
            return f"{self.first:+.2f}, as in the first steps"
        if math.isinf(self.floor):
            return f"0 or less (up to {self.ceiling:+.2g} passes)"
        return f"0 ({self.floor:+.2g} to {self.ceiling:+.2g} passes)"


def read(name: str, quantity: str, t: int, curve: Curve, floor: float = VANISHING) -> Reading:
    return Reading(name, quantity, t, curve.fit, floor, curve=curve)


def names_of(readings: Iterable[Reading]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(module_of(reading.name) for reading in readings))
