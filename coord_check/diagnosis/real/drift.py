"""The later samples of a watched run: at which step the widths part, and in which tensor.

muP says how the first steps scale. Later, runs differ by chance too, so the question is only
whether an exponent has left the value that it had at the start. A setting's has once it moves at
all. A measured one must move by more than chance moves any of the tensors in any of the samples.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import ndtri

from ...._base.axes import Axis
from ...fitting.curves import Curve
from ...fitting.fit import Array, Fit, fit_many, to_grid
from ...schema.quantities import SETTINGS
from ...tolerances import FALSE_ALARMS, LASTING_SAMPLES, LEAST_SPAN, SAME, WHOLE_POWER
from .. import kinds
from ..observations import Observation, observed
from ..readings import Reading, names_of

_MOST_FIRST_STEPS = 16
_WORDS = {  # Causes before their effects.
    "lr": "learning rate",
    "weight_decay": "weight decay",
    "l2_decay": "weight decay",
    "eps": "epsilon",
    "attention_scale": "attention scale",
    "constant_multiplier": "multiplier",
    "total_multiplier": "multiplier",
    "step_spectral_norm": "spectral norm of the step",
    "update": "effective update",
    "attention": "size of the attention logits",
    "spectral_norm": "spectral norm",
    "activation": "size of the output",
}
_CATCH_UP = ("update", "attention", "activation")
"""These may start small, as the logits do, and then reach an exponent of 0 in training."""
_TWO_SIDED = ("total_multiplier", "step_spectral_norm")
"""The others fall far in correct runs too, when a narrow model happens to lead."""
_MAD_TO_DEVIATION = 1 / (math.sqrt(2) * ndtri(0.75))
"""From the median difference of two normal draws to their standard deviation."""


@dataclass(frozen=True)
class _Shift:
    """The first sample of a curve that has left its first exponent."""

    reading: Reading
    is_sure: bool


def is_watched(data: pd.DataFrame) -> bool:
    return bool(data["quantity"].isin(["spectral_norm", "constant_multiplier"]).any())


def first_steps(data: pd.DataFrame) -> pd.DataFrame:
    """The rows to judge as a short check: the first steps, and any NaN that came later."""
    return data[(data["t"] <= _last_first_step(data)) | ~np.isfinite(data["l1"])]


def _last_first_step(data: pd.DataFrame) -> int:
    steps = np.unique(data["t"])
    if not is_watched(data):
        return steps[-1]
    return steps[steps - steps[0] == np.arange(len(steps))][:_MOST_FIRST_STEPS][-1]


def drift(data: pd.DataFrame, axis: Axis) -> list[Observation]:
    """A fault for the first sample at which the sizes part, or a warning if it may be chance."""
    if (start := _last_first_step(data)) == data["t"].max():
        return []
    shifts = list(_shifts(data[data["quantity"].isin(list(_WORDS))], axis.name, start))
    if not shifts:
        return []
    return [_dated([own for own in shifts if own.is_sure] or shifts, np.unique(data["t"]).tolist())]


def _shifts(data: pd.DataFrame, axis: str, start: int) -> Iterator[_Shift]:
    table, sizes, values = to_grid(data, axis)
    exponent, margin = fit_many(sizes, values)
    spans = np.where((np.isfinite(values) & (values > 0)).any(1), sizes, np.nan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # A curve may be zero at every size.
        span = np.nanmax(spans, 1) / np.nanmin(spans, 1)
    table = table.assign(exponent=exponent, margin=margin, span=span).dropna().sort_values("t")
    tests = max(int(((table["t"] > start) & ~table["quantity"].isin(SETTINGS)).sum()), 1)
    deviations = -ndtri(FALSE_ALARMS / tests / 2)
    for (quantity, name, _), rows in table.groupby(["quantity", "module", "call"], sort=False):
        early, late = rows["exponent"][rows["t"] <= start], rows[rows["t"] > start]
        expected = early.median()
        if quantity in _CATCH_UP:
            expected = max(0.0, expected)  # Also where the first steps have none.
        if late.empty or math.isnan(expected):
            continue
        shift = late["exponent"].to_numpy() - expected
        if quantity in SETTINGS:
            at, is_sure, limit = _first(np.abs(shift) > SAME), True, SAME
        else:
            shift = np.abs(shift) if quantity in _TWO_SIDED else shift
            at, is_sure, limit = _measured(shift, late["span"].to_numpy(), deviations)
        if at is not None:
            row = late.iloc[at]
            spread = 0.0 if quantity in SETTINGS else row.margin
            fit = Fit(*map(float, (row.exponent, row.exponent - spread, row.exponent + spread)))
            curve = Curve(sizes, values[late.index[at]])
            reading = Reading(name, quantity, int(row.t), fit, -math.inf, expected + limit, curve)
            yield _Shift(replace(reading, first=expected), is_sure)


def _measured(shift: Array, span: Array, deviations: float) -> tuple[int | None, bool, float]:
    """The first sample beyond the limit, whether the shift lasts, and the limit.

    Args:
        span: For each sample, the ratio of the largest size to the smallest.
        deviations: How many standard deviations chance reaches, over all tensors and samples.
    """
    limit = WHOLE_POWER
    if len(shift) > 4 * LASTING_SAMPLES:  # There are enough to tell how far this curve strays.
        changes = np.abs(shift[LASTING_SAMPLES:] - shift[:-LASTING_SAMPLES])
        limit = max(limit, deviations * _MAD_TO_DEVIATION * float(np.median(changes)))
    is_out = shift > limit
    if len(shift) >= LASTING_SAMPLES:
        lasts = sliding_window_view(is_out & (span >= LEAST_SPAN), LASTING_SAMPLES).all(1)
        if lasts.any():
            return _first(np.asarray(lasts)), True, limit
    return _first(is_out), False, limit


def _first(flags: np.ndarray) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def _dated(shifts: list[_Shift], steps: list[int]) -> Observation:
    def order(shift: _Shift) -> tuple[int, int]:
        return shift.reading.t, list(_WORDS).index(shift.reading.quantity)

    first = min(shifts, key=order)
    t, quantity = first.reading.t, first.reading.quantity
    kind = kinds.SETTINGS_PART if quantity in SETTINGS else kinds.WIDTHS_PART
    culprits = [shift.reading for shift in shifts if order(shift) == order(first)]
    words: dict[str, Any] = {"what": _WORDS[quantity], "before": steps[steps.index(t) - 1], "t": t}
    found = observed(kind if first.is_sure else kinds.WIDTHS_MAY_PART, culprits, **words)
    names = names_of(shift.reading for shift in shifts)
    return replace(found, symptoms=tuple(name for name in names if name not in found.names))
