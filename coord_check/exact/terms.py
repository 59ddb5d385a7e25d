"""Added terms that start ever smaller. That is harmless, unless a norm restores their size."""

from __future__ import annotations

from collections.abc import Collection

from ..tolerances import HALFWAY, NEARLY_DOUBLE
from ..tracing.graph import Value
from .measuring import Graph
from .twin import Twin
from .uses import ADDITIONS


def small_terms(twin: Twin, biases: Collection[str]) -> list[str]:
    added = {use.parameter for use in twin.uses if use.use.is_added}.difference(biases)
    return [name for name, drawn in twin.drawn.items() if name in added and drawn.power < -HALFWAY]


def magnified_terms(real: Graph, doubled: Graph) -> set[str]:
    """The terms that reach a norm, with no layer in between, in a row that holds little else.

    Args:
        doubled: The same pass of the same model, with its small terms doubled.
    """
    terms: dict[Value, frozenset[str]] = {}
    found: set[str] = set()
    for site, node in real.nodes.items():
        reaching = frozenset().union(*(terms.get(value, ()) for value in node.operands))
        rows, others = real.norm_rows.get(site), doubled.norm_rows.get(site)
        if rows is not None and others is not None and rows.shape == others.shape:
            power = 2 if "sqrt" in site.operation else 1
            if (others > NEARLY_DOUBLE**power * rows).any():
                found |= reaching
        if site.operation in ADDITIONS or not node.uses:
            added = (applied.parameter for own in node.uses.values() for applied in own)
            terms |= dict.fromkeys(node.results, reaching.union(added))
    return found
