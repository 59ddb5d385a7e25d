"""What a scaled model remembers of its multipliers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import nn

# A model that release 0.1.0 pickled whole names its hooks as members of this module.
from .._base.applying.multipliers import (  # noqa: F401
    ScaledLogits,
    ScaledQueries,
    ScaledSdpa,
    ScaleInput,
    ScaleOutput,
    keep_called,
)

_ATTRIBUTE = "_mupcheck_scaling"


class Effect(NamedTuple):
    """What a ``Multiplier`` amounts to: a factor on a weight, attention logits or a branch."""

    kind: Literal["layer", "attention", "residual"]
    module: str
    factor: float


@dataclass(frozen=True)
class AppliedScaling:
    """What a scaled model carries: its size, and what its multipliers do."""

    width: int
    depth: int | None
    effects: tuple[Effect, ...]
    experts: int | None = None

    def store_on(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self


def applied_to(model: nn.Module) -> AppliedScaling:
    return vars(model)[_ATTRIBUTE]


def find_scaled(model: nn.Module) -> tuple[nn.Module, AppliedScaling] | None:
    """The scaled model inside any wrappers, and what was applied to it."""
    for module in model.modules():
        if _ATTRIBUTE in vars(module):  # Not hasattr: wrappers pass that on to what they wrap.
            return module, vars(module)[_ATTRIBUTE]
    return None
