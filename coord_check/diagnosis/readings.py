"""A fitted curve beside its tolerance, and the findings made from such readings."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..._base.names import module_of
from ..fitting.curves import Curve
from ..fitting.fit import Fit
from ..report import Exemption, Finding, Fix
from ..schema.kinds import EXEMPTIONS, WORDING
from .tolerances import GROWTH, VANISHING


@dataclass(frozen=True)
class Reading:
    """One exponent that the verdict rests on.

    Attributes:
        is_backed: No setting speaks against it, such as the learning rate behind an update.
    """

    name: str
    quantity: str
    t: int
    fit: Fit
    floor: float = VANISHING
    ceiling: float = GROWTH
    curve: Curve | None = None
    is_backed: bool = True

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
        if math.isinf(self.floor):
            return f"0 or less (up to {self.ceiling:+.2g} passes)"
        return f"0 ({self.floor:+.2g} to {self.ceiling:+.2g} passes)"


@dataclass
class Diagnosis:
    """What a method found.

    Attributes:
        blocker: Why nothing could be judged. It cannot be waived.
        diverged: Runs that ended in NaN. It is a fault only if ``diverged_when_large``.
        faults: What is clearly out of tolerance in a parameter or an attention, root cause first.
        growth: Outputs that clearly grow. It is reported where no fault explains it.
        slight: Growth that no fault explains, and that is too small to be one.
        readings: All that was judged. Those that straddle a tolerance make a check noisy.
        obstacles: What was not measured, and so stands in the way of a pass.
    """

    blocker: Finding | None = None
    diverged: Finding | None = None
    diverged_when_large: bool = False
    faults: list[Finding] = field(default_factory=list)
    growth: list[Finding] = field(default_factory=list)
    slight: list[Reading] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    obstacles: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    exemptions: list[Exemption] = field(default_factory=list)


def read(name: str, quantity: str, t: int, curve: Curve, floor: float = VANISHING) -> Reading:
    return Reading(name, quantity, t, curve.fit, floor, curve=curve)


def names_of(readings: Iterable[Reading]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(module_of(reading.name) for reading in readings))


def finding(
    key: str,
    readings: Sequence[Reading] = (),
    names: Iterable[str] = (),
    fixes: Sequence[Fix] = (),
    **words: Any,
) -> Finding:
    """A finding in the wording of ``key``, with the first reading as its evidence."""
    grows = words.pop("grows", bool(readings) and readings[0].fit.exponent > 0)
    words |= {"size": "large" if grows else "small", "effect": "grow" if grows else "vanish"}
    summary, advice = (text.format(**words) for text in WORDING[key])
    instructions = [fix.describe(words.get("axis", "width")) for fix in fixes]
    found = Finding(
        kind=key.partition("/")[0],
        summary=summary,
        advice=("\n" if len(fixes) > 1 else " ").join([*instructions, advice]).strip(),
        names=tuple(dict.fromkeys(names)) or names_of(readings),
        fixes=tuple(fixes),
    )
    for first in readings[:1]:
        exponent, interval = first.fit.exponent, (first.fit.low, first.fit.high)
        found = replace(found, quantity=first.quantity, t=first.t, expected=first.expected)
        points = first.curve.points if first.curve else ()
        found = replace(found, exponent=exponent, interval=interval, points=points)
    return found


def findings_of(key: str, readings: Iterable[Reading], **words: Any) -> list[Finding]:
    """One finding for the readings that are out of tolerance, if any is."""
    out = [reading for reading in readings if reading.is_out]
    return [finding(key, out, **words)] if out else []


def exemption(key: str, names: Iterable[str]) -> Exemption:
    return Exemption(names=tuple(dict.fromkeys(names)), reason=EXEMPTIONS[key])
