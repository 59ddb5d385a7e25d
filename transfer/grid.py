"""The grid of a sweep: its cells, what became of each, and the scale that its values lie on."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import numpy as np

from .._base.axes import AXES
from .._base.storage.fingerprints import fingerprint
from ..coord_check.fitting.fit import Array

RUN_AXES = ("batch_size", "tokens")
"""The sizes of a run that a sweep can go along, beside those of its model."""
SWEEP_AXES = (*AXES, *RUN_AXES)

Unit = Literal["octaves", "grid steps", "choices"]


@dataclass(frozen=True)
class Cell:
    """One run. ``value`` is a number, or the label of a choice."""

    parametrization: str
    size: float
    value: float | str
    seed: int

    @property
    def name(self) -> str:
        """A file name that is readable, and that no other cell has."""
        value = self.value if isinstance(self.value, str) else float(self.value)
        exact = json.dumps([self.parametrization, float(self.size), value, self.seed])
        readable = f"{self.parametrization:.20}-{self.size:g}-{spell(value):.20}-{self.seed}"
        digest = fingerprint(exact, length=10)
        return re.sub(r"[^A-Za-z0-9_-]", "_", f"{readable}-{digest}")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """A finished run.

    Attributes:
        loss: What the sweep compares. It is infinite for a run that diverged, and NaN for one
            that is missing.
        log: Rows with a ``step``, a ``split`` and the numbers that were logged.
        maps: The metrics with two axes, as they were at the end.
        kept: By parameter, the fraction of its entries that child tuning trained.
        setup: What was trained, as far as that can be seen from outside.
    """

    loss: float
    log: list[dict[str, Any]]
    setup: dict[str, Any]
    diverged_at: int | None = None
    maps: dict[str, list[list[float]]] = field(default_factory=dict)
    kept: dict[str, float] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return self.log[-1]["step"] if self.log else 0


@dataclass(frozen=True)
class Scale:
    """Where values lie on the line along which an optimum is interpolated and its drift measured.

    Learning rates, and positive values that span a factor of 4, lie in octaves. Other numbers lie
    a step apart, since momenta from 0.9 to 0.99 would all be within any tolerance in octaves.
    Anything else is a choice, with nothing between one and the next.
    """

    unit: Unit
    values: tuple[Any, ...]

    @classmethod
    def of(cls, key: str, values: Sequence[Any]) -> Scale:
        if not all(map(is_number, values)):
            return cls("choices", tuple(dict.fromkeys(values)))
        ordered = tuple(sorted(set(values)))
        is_wide = key.endswith("lr") or ordered[-1] >= 4 * ordered[0]
        return cls("octaves" if ordered[0] > 0 and is_wide else "grid steps", ordered)

    def positions(self, values: Sequence[Any]) -> Array:
        if self.unit == "octaves":
            return np.log2(np.asarray(values, dtype=float))
        return np.array([self.values.index(value) for value in values], dtype=float)

    def value_at(self, position: float) -> Any:
        if self.unit == "octaves":
            return 2.0 ** min(position, 1000) if math.isfinite(position) else max(position, 0.0)
        if self.unit == "choices":
            return self.values[round(position)]
        if math.isinf(position):
            return position
        return float(np.interp(position, np.arange(len(self.values)), self.values))


def past_edges(key: str, values: Sequence[Any], edges: Iterable[str]) -> list[float]:
    """The next value past each of these ends of a grid in octaves."""
    # A learning rate is no count, even where it was written as a whole number.
    values = [*map(float, values)] if key.endswith("lr") else values
    found = [_beyond(values, edge) for edge in sorted(set(edges) - {""})]
    return [value for value in found if value is not None]


def _beyond(values: Sequence[float], edge: str) -> float | None:
    """The next value past the "low" or "high" end of a grid in octaves, at that end's spacing."""
    last, before = sorted(values, reverse=edge == "high")[:2]
    value = float(f"{last * last / before:.12g}")
    if all(isinstance(known, int) for known in values):
        value = round(value)
    return value if value > 0 and value not in values else None


def by_label(values: Iterable[Any]) -> dict[Any, Any]:
    """Each value under what stands for it in a table: a number itself, or the label of a choice."""
    given = [plain(value) for value in values]
    are_numbers = all(map(is_number, given))
    labelled = {value if are_numbers else label(value): value for value in given}
    if len(labelled) < len(given):
        raise ValueError(f"The values list one twice: {given}.")
    if are_numbers and not all(map(math.isfinite, given)):
        raise ValueError(f"The values must be finite, not {given}.")
    if len(given) < 2 + are_numbers:
        raise ValueError(f"An optimum needs three or more numbers, or two choices, not {given}.")
    return labelled


def plain(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def label(value: Any) -> str:
    """A choice as it would be typed on the command line."""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def spell(value: Any) -> str:
    """A value for people to read: three digits, or all that a large number has."""
    if not is_number(value):
        return str(value)
    return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def spell_count(size: float) -> str:
    """As ``--at`` takes it: 4096, or 1.4e11."""
    return f"{size:.5g}" if size < 1e5 else f"{size:.3g}".replace("e+0", "e").replace("e+", "e")


def spell_sizes(axis: str, sizes: Sequence[float], joint: str = ", ") -> str:
    """Sizes with the name of their axis, as in "batch sizes 8, 16"."""
    name = axis.replace("_", " ")
    if len(sizes) > 1 and not name.endswith("s"):
        name += "s"
    return f"{name} {joint.join(map(spell, sizes))}"
