"""Multipliers that follow a layer, as in ``head(x) / m``. The verdict counts them as part of it.

Without them, a correct model's readout would be drawn as rising with width.
"""

from __future__ import annotations

import pandas as pd

from .._base.axes import Axis
from .._base.names import module_of
from ..coord_check.fitting.curves import Curves, Place
from ..coord_check.tolerances import GROWTH, SAME

_OF_PARAMETERS, _OF_OUTPUTS = ("update", "propagated"), ("activation", "change")
_LINEAR_STATISTICS = ("l1", "l2", "mean", "std", "max")
_FACTORS = ("multiplier", "inner_multiplier", "output_size", "layer_output")


def with_multipliers(
    data: pd.DataFrame, axis: Axis, rows: pd.DataFrame, statistic: str
) -> pd.DataFrame:
    """``rows``, all of one quantity of a check's ``data``, times those multipliers."""
    quantity = rows["quantity"].iloc[0]
    if quantity not in _OF_PARAMETERS + _OF_OUTPUTS or statistic not in _LINEAR_STATISTICS:
        return rows
    factors = data[data["quantity"].isin(_FACTORS)]
    scaled = factors["module"][factors["quantity"] == "multiplier"]
    if scaled.empty:
        return rows
    curves = Curves(factors[factors["module"].isin(scaled)], axis)
    powers = {place: _of_layer(curves, place) for place in curves.places("output_size")}
    if quantity in _OF_OUTPUTS:
        powers = {place: _of_output(curves, place, powers) for place in curves.places("multiplier")}
    power = [powers.get(place, 0.0) for place in zip(rows["module"], rows["call"], strict=True)]
    factor = (rows[axis.name] / rows[axis.name].min()) ** power
    return rows.assign(**{statistic: rows[statistic] * factor})


def _of_layer(curves: Curves, place: Place) -> float:
    """The exponent of the multiplier behind a parameter's layer, unless that is the next layer's.

    It is this one's if the layer's output has a fixed size, or is flat only with it.
    """
    total, inner, size, output = (curves.factor(name, place).exponent for name in _FACTORS)
    power = total - inner
    is_own = size < GROWTH or abs(output + power) < min(abs(output), GROWTH)
    return power if is_own and abs(power) > SAME else 0.0


def _of_output(curves: Curves, place: Place, layers: dict[Place, float]) -> float:
    """As much of a shrinking multiplier behind a module as belongs to a layer inside it."""
    prefix = f"{module_of(place[0])}."
    own = min((power for (name, _), power in layers.items() if name.startswith(prefix)), default=0)
    return min(max(curves.factor("multiplier", place).exponent, own), 0.0)
