"""Tell a pipeline stage, which holds only some of the tensors, from a model that is wrong."""

from __future__ import annotations

from collections.abc import Collection
from fnmatch import filter as matching

from torch import fx, nn

from .._base.names import parent_of
from .names import listed, named_tensors


def require_stage(model: nn.Module, missing: Collection[str], ends: Collection[str]) -> None:
    """Refuse a model that lacks tensors, unless a cut between layers explains it.

    A cut takes away the first layer or the last, and leaves no layer with half of its tensors.

    Args:
        missing: The names or patterns of the tensors that it lacks.
        ends: Those of the whole model's first and last layers.
    """
    layers = {parent_of(name) for name in named_tensors(model)} - {""}
    if halved := [name for name in missing if matching(layers, parent_of(name))]:
        raise ValueError(
            f"The rules are for another model: this one has no {listed(halved)}. "
            "A pipeline stage would lack the whole layer."
        )
    if len(ends) > 1 and not any(name in missing for name in ends):
        raise ValueError(
            f"The rules are for another model: this one has no {listed(missing)}. "
            f"A pipeline stage would also lack one of {listed(ends)}."
        )


def refuse_traced_stage(model: nn.Module) -> None:
    """Its graph holds whatever multipliers the model had, and nothing says which."""
    if isinstance(model, fx.GraphModule) and any(map(_is_unflattened, model.modules())):
        raise ValueError(
            "This stage was traced, so its multipliers can be neither seen nor changed. Scale the "
            "whole model before pipeline(), and then give it beside the stage's optimizer: "
            "scale_optimizer(model, AdamW(stage.parameters(), lr=lr))."
        )


def _is_unflattened(module: nn.Module) -> bool:
    return type(module).__name__ == "InterpreterModule"
