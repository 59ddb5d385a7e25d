"""A frame as curves over width, which multiply and divide like the quantities that they hold."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..._base.axes import Axis
from .fit import Array, Fit, fit, to_grid

Place = tuple[str, int]
"""A module's or parameter's name, and which of its calls or uses."""


@dataclass(frozen=True, eq=False)
class Curve:
    """``values[seed, size]``, with NaN where a run has no such value."""

    sizes: Array
    values: Array

    @cached_property
    def fit(self) -> Fit:
        return fit(self.sizes, self.values)

    @property
    def exponent(self) -> float:
        """The fitted exponent. A curve with no line through it counts as flat."""
        return 0.0 if math.isnan(self.fit.exponent) else self.fit.exponent

    @property
    def coverage(self) -> int:
        """At how many sizes it has a positive, finite value."""
        return int(((self.values > 0) & np.isfinite(self.values)).any(0).sum())

    @property
    def is_positive(self) -> bool:
        """It was recorded, and is never zero."""
        return bool((self.values > 0).any() and not (self.values == 0).any())

    @property
    def at_largest(self) -> float:
        values = self.values[:, -1]
        return float(np.median(values[~np.isnan(values)])) if (values >= 0).any() else math.nan

    @property
    def points(self) -> tuple[tuple[float, float, float, float], ...]:
        """Each size, with the least, the mean and the greatest of its seeds' finite values."""
        finite = [(s, v[np.isfinite(v)]) for s, v in zip(self.sizes, self.values.T, strict=True)]
        rows = [(size, v.min(), v.mean(), v.max()) for size, v in finite if v.size]
        return tuple(map(tuple, np.array(rows).tolist()))

    def __mul__(self, other: Curve) -> Curve:
        with np.errstate(invalid="ignore", over="ignore"):
            return Curve(self.sizes, self.values * other.values)

    def __truediv__(self, other: Curve) -> Curve:
        return self * other**-1

    def __pow__(self, power: float) -> Curve:
        with np.errstate(divide="ignore", over="ignore"):
            return Curve(self.sizes, self.values ** float(power))

    def filled(self, value: float) -> Curve:
        return Curve(self.sizes, np.where(np.isnan(self.values), value, self.values))

    def tilted(self, exponent: float) -> Curve:
        """The curve times ``size ** exponent``."""
        return Curve(self.sizes, self.values * self.sizes**exponent)


class Curves:
    """Every curve of a frame, by quantity, place and step."""

    def __init__(self, frame: pd.DataFrame, axis: Axis) -> None:
        self.axis = axis
        self.table, self.sizes, values = to_grid(frame, axis.name)
        # Seeds that repeat one another are one piece of evidence, not several.
        in_every_run = values[self.of("activation", "update")]
        distinct = {in_every_run[:, s].tobytes(): s for s in reversed(range(values.shape[1]))}
        self.repeats_seeds = len(distinct) < values.shape[1]
        self.values = values[:, sorted(distinct.values())]
        self.steps: list[int] = sorted(self.table["t"].unique().tolist())
        self.one = Curve(self.sizes, np.ones(self.values.shape[1:]))
        self._rows: dict[str, dict[Place, dict[int, int]]] = defaultdict(dict)
        for row, (quantity, name, call, t) in enumerate(self.table.itertuples(index=False)):
            self._rows[quantity].setdefault((name, call), {})[t] = row

    def of(self, *quantities: str) -> NDArray[np.bool_]:
        """Which rows of ``table`` and ``values`` hold these quantities."""
        return self.table["quantity"].isin(quantities).to_numpy()

    def places(self, quantity: str) -> list[Place]:
        """Where the quantity was recorded, in the order of the forward pass."""
        return list(self._rows.get(quantity, ()))

    def series(self, quantity: str, place: Place) -> dict[int, Curve]:
        rows = self._rows.get(quantity, {}).get(place, {})
        return {t: Curve(self.sizes, self.values[rows[t]]) for t in sorted(rows)}

    def get(self, quantity: str, place: Place, t: int | None = None) -> Curve | None:
        """The curve at step ``t``, by default at the first step that has one."""
        rows = self._rows.get(quantity, {}).get(place, {})
        row = rows.get(min(rows, default=0) if t is None else t)
        return None if row is None else Curve(self.sizes, self.values[row])

    def fingerprint(self, quantity: str, place: Place) -> bytes:
        """Equal for two places only if they are one tensor under two names."""
        return b"".join(curve.values.tobytes() for curve in self.series(quantity, place).values())

    def first_positive(self, quantity: str, place: Place) -> tuple[int, Curve] | None:
        return next(
            ((t, c) for t, c in self.series(quantity, place).items() if c.is_positive), None
        )

    def factor(self, quantity: str, place: Place) -> Curve:
        """A curve to multiply by: its first that is not zero, or else 1."""
        found = self.first_positive(quantity, place)
        return found[1] if found else self.one
