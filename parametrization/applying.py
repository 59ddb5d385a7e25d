"""Put multipliers on a plain model, for a ``Parametrization`` and for a target's file alike."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from .._base.applying.multipliers import Multiplier
from .multipliers import AppliedScaling, Effect
from .saving import note_when_saved


def apply_multipliers(
    model: nn.Module,
    multipliers: Sequence[tuple[Multiplier | None, Effect]],
    width: int,
    depth: int | None,
    experts: int | None,
) -> None:
    """A change of None is one that another pipeline stage makes."""
    for change, _ in multipliers:
        if change:
            change.attach(model)
    applied = AppliedScaling(width, depth, tuple(effect for _, effect in multipliers), experts)
    applied.store_on(model)
    note_when_saved(model, applied)
