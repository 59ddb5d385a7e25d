"""Each use of a parameter as the two models' graphs show it, and what its twin must respect."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..._base.roles import Role
from ..schema.twin import exponent
from ..schema.uses import Use, slack_of, with_ends
from ..tracing.graph import Node, Value
from ..tracing.names import Application
from ..tracing.operations import EMBEDDINGS, KERNEL, LAYERS, PRODUCTS, is_loss
from .layout import Layouts, Sizes
from .measuring import Graph

ADDITIONS = ("add", "sub", "cat")
_OF_MATRICES = LAYERS | PRODUCTS | EMBEDDINGS | {"getitem"}


@dataclass(frozen=True, eq=False)
class PlannedUse:
    """
    Attributes:
        summed: The parameter's growing axis that is summed over here.
        shows_scale: The operand is made of this parameter alone, and no norm undoes its size.
        init: The error of its init and multipliers, as a power of k.
        repaired: The part of that which was repaired by a multiplier, not in the weight.
    """

    use: Use
    summed: int | None = None
    shows_scale: bool = True
    init: float = 0.0
    repaired: float = 0.0

    @property
    def parameter(self) -> str:
        return self.use.parameter

    @property
    def has_wrong_init(self) -> bool:
        """An inner layer of a fixed size usually starts half a power larger than its twin."""
        is_usual = self.use.is_added or (self.use.is_inner and self.init == 1 / 2)
        return bool(self.init) and not is_usual


def plan_uses(
    graph: Graph, layouts: Layouts, shapes: dict[str, list[Sizes]], k: float
) -> dict[Application, PlannedUse]:
    """In forward order, and then for the parameters that were not seen."""
    found: dict[Application, PlannedUse] = {}
    latest: dict[Value, frozenset[Application]] = {}
    for node in graph.nodes.values():
        for position, applications in node.uses.items():
            is_normed = position == 0 and "norm" in node.site.operation
            for applied in (own for own in applications if own not in found):
                planned = _planned(applied, _summed(node, position, layouts), layouts, shapes, k)
                is_added = applied.operation in ADDITIONS or applied.parameter in graph.biases
                found[applied] = replace(
                    planned,
                    use=replace(planned.use, is_added=is_added),
                    shows_scale=len(applications) == 1 and not is_normed,
                )
        own = [applied for applications in node.uses.values() for applied in applications]
        if not any(found[applied].use.role is not Role.FIXED for applied in own):
            own = [applied for value in node.operands for applied in latest.get(value, ())]
        latest |= dict.fromkeys(node.results, frozenset(own))
    last = {applied for value in graph.outputs.values() for applied in latest.get(value, ())}
    reaching = {at for at, applied in enumerate(found) if applied in last}
    ends = with_ends([planned.use for planned in found.values()], reaching)
    found = {key: replace(found[key], use=use) for key, use in zip(found, ends, strict=True)}
    seen = {applied.parameter for applied in found}
    for unseen in (Application(name, name, "", "", 0) for name in shapes if name not in seen):
        found[unseen] = _planned(unseen, [], layouts, shapes, k)
    return found


def without_choice(graph: Graph) -> set[str]:
    """The parameters whose output goes into a softmax over one entry, as a lone expert's does."""
    makers: dict[Value, set[str]] = {}
    found: set[str] = set()
    for site, node in graph.nodes.items():
        own = {applied.parameter for uses in node.uses.values() for applied in uses}
        reaching = makers.get(node.operands[0], set()) if node.operands else set()
        if site.operation == "softmax" and node.operands[0].shape[-1:] == (1,):
            found |= reaching
        makers |= dict.fromkeys(node.results, own or (reaching if node.is_transparent else set()))
    return found


def _summed(node: Node, position: int, layouts: Layouts) -> list[Sizes]:
    """The sizes that come into the operation with its data, and do not come out."""
    name, kept = node.site.operation, layouts.sizes(node.results[0])
    if name in LAYERS or name in PRODUCTS:
        data = [value for i, value in enumerate(node.operands) if i != position]
    elif (name == KERNEL or is_loss(name)) and len(node.operands[position].shape) == 2:
        data = [node.operands[i] for i in node.activations]
    else:
        return []
    return [sizes for value in data for sizes in layouts.sizes(value) if sizes not in kept]


def _planned(
    applied: Application,
    summed: list[Sizes],
    layouts: Layouts,
    shapes: dict[str, list[Sizes]],
    k: float,
) -> PlannedUse:
    shape, axes = shapes[applied.parameter], layouts.of_parameter(applied.parameter)
    growth = {at: exponent(axis.ratio, 1.0, k) for at, axis in enumerate(axes) if axis}
    growing = [at for at, power in growth.items() if power]
    inward = [at for at in growing if shape[at] in summed] or growing[1:]
    axis = inward[-1] if inward else None
    use = Use(
        name=applied.name,
        parameter=applied.parameter,
        fan_in=0.0 if axis is None else growth[axis],
        fan_out=sum(growth[at] for at in growing if at != axis),
        slack=round(slack_of(growth.values()), 6),
        is_matrix=len(shape) > 1 and (applied.operation in _OF_MATRICES or bool(summed)),
    )
    return PlannedUse(use, axis)
