"""What a method found, before any waiver, and before it is put into words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..schema.fixes import Fix
from .kinds import Kind
from .readings import Reading, names_of
from .residuals import Residual, ScaleResidual


@dataclass(frozen=True, kw_only=True)
class Observation:
    """A fault, an obstacle, a warning or an exemption.

    Attributes:
        readings: Its evidence, the one to cite first.
        grows: Something is too large in large models, and not too small.
        words: What the kind's wording asks for.
        is_exact: The twin showed it.
    """

    kind: Kind
    names: tuple[str, ...] = ()
    readings: tuple[Reading, ...] = ()
    fixes: tuple[Fix, ...] = ()
    grows: bool = False
    symptoms: tuple[str, ...] = ()
    words: dict[str, Any] = field(default_factory=dict)
    is_exact: bool = False
    is_tried: bool = False


def observed(
    kind: Kind,
    readings: Sequence[Reading] = (),
    names: Iterable[str] = (),
    fixes: Sequence[Fix] = (),
    **words: Any,
) -> Observation:
    """By default it names what the readings name."""
    return Observation(
        kind=kind,
        names=tuple(dict.fromkeys(names)) or names_of(readings),
        readings=tuple(readings),
        fixes=tuple(fixes),
        grows=bool(readings) and readings[0].fit.exponent > 0,
        words=words,
    )


def out_of_tolerance(kind: Kind, readings: Iterable[Reading], **words: Any) -> list[Observation]:
    """One observation for the readings that are out of tolerance, if any is."""
    out = [reading for reading in readings if reading.is_out]
    return [observed(kind, out, **words)] if out else []


def by_kind(names: Iterable[tuple[Kind, str]], **words: Any) -> list[Observation]:
    """One observation for each kind, with all its names."""
    groups: dict[Kind, list[str]] = {}
    for kind, name in names:
        groups.setdefault(kind, []).append(name)
    return [observed(kind, names=own, where=own[0], **words) for kind, own in groups.items()]


@dataclass(kw_only=True)
class Evidence:
    """All that one method shows, or both together.

    Attributes:
        residuals: One for each use of a parameter, in the order of the forward pass.
        observations: What is no residual.
        unexplained: Symptoms. They are reported only where no cause was found.
        growth: The vaguest symptoms, reported only where no other is a fault.
        readings: The fitted exponents. One that straddles its tolerance prevents a pass.
        undecided: The names for which the twin cannot answer.
    """

    residuals: list[Residual] = field(default_factory=list)
    scales: list[ScaleResidual] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    unexplained: list[Observation] = field(default_factory=list)
    growth: list[Observation] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    undecided: set[str] = field(default_factory=set)
    is_exact: bool = False
