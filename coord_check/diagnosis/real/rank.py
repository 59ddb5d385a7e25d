"""Steps whose effect depends on the gradient's rank, such as those of MuonH and Dion.

Spread over r directions, a step of a given Frobenius norm moves an output by 1/sqrt(r) of what it
would in one. A large run's gradients have full rank, and a small model's first ones seldom do.
"""

from __future__ import annotations

from dataclasses import replace

from ...._base.roles import Role
from ...fitting.curves import Curve
from ...tolerances import ALIGNMENT, GROWTH, HALFWAY, VANISHING
from ..readings import Reading, read
from .uses import RecordedUse


def full_rank_update(own: RecordedUse) -> Curve | None:
    """The effective update as it would be at full rank. None for a step that ignores the rank."""
    change = own.curves.get("weight_change", own.place, own.t)
    if change is None or not own.is_matrix or not own.setting("rank_sensitive"):
        return None
    aligned = change * own.units * own.gradient_share * own.factor("fan_in") * own.input
    return aligned.tilted(-min(own.use.fan_in, own.use.fan_out) / 2)


def full_rank_readings(own: RecordedUse, drift: float) -> tuple[Reading, Reading] | None:
    """For such a hidden matrix: its update at full rank and as measured, less its input's drift."""
    if own.role is not Role.HIDDEN or (spread := full_rank_update(own)) is None:
        return None
    measured = read(own.name, "update", own.t, own.update.tilted(-drift), VANISHING - ALIGNMENT)
    return (
        read(own.name, "aligned_update", own.t, spread.tilted(-drift), -HALFWAY),
        replace(measured, ceiling=GROWTH + ALIGNMENT),
    )


def lacks_rank(at_full_rank: Reading, measured: Reading) -> bool:
    """Whether the rank hardly grows, and the verdict would be another if it did."""
    is_wrong_anyway = at_full_rank.grows or measured.fit.high < -HALFWAY
    return measured.fit.exponent - at_full_rank.fit.exponent > ALIGNMENT and not is_wrong_anyway
