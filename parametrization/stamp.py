"""The record that a scaled model carries, by which it is found again inside any wrapper."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

_ATTRIBUTE = "_mupcheck_stamp"


class Size(NamedTuple):
    width: int
    depth: int | None


@dataclass(frozen=True)
class Multipliers:
    """By module name, the factors that set a scaled model's forward pass apart from a plain one's.

    Attributes:
        weights: On the weight of a layer.
        attention: On the logits of an attention module.
        branches: On the output of a residual branch.
    """

    weights: dict[str, float] = field(default_factory=dict)
    attention: dict[str, float] = field(default_factory=dict)
    branches: dict[str, float] = field(default_factory=dict)


class Stamp(NamedTuple):
    size: Size
    multipliers: Multipliers


def set_stamp(model: nn.Module, stamp: Stamp) -> None:
    vars(model)[_ATTRIBUTE] = stamp


def find_stamp(model: nn.Module) -> tuple[nn.Module, Stamp] | None:
    """The scaled model inside ``model``, and its stamp."""
    for module in model.modules():
        if _ATTRIBUTE in vars(module):  # Not hasattr: wrappers pass that on to what they wrap.
            return module, vars(module)[_ATTRIBUTE]
    return None
