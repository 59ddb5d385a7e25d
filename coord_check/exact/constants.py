"""Tensors that no parameter has touched, yet have a width axis: rotary tables, masks, noise.

A wide model makes its own, which are no copies. Its twin gets the narrow model's, at the size of
its own, at the operation where they meet the weights or the activations.
"""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

from ..._base.sharding import laid_out_as, whole
from ..schema.twin import exponent
from ..tolerances import IDENTICAL, ROUNDING
from ..tracing.graph import Node, Origin, Site
from ..tracing.operations import LAYERS, PRODUCTS, Operation
from .copies import Copies
from .layout import Layouts, Sizes
from .measuring import Graph
from .moments import moments, real, rounded, unlikeness

Constants = dict[tuple[Site, int], list[Tensor]]
"""For an operand of an operation, its value each time that the operation ran."""


class ConstantRecorder:
    def __init__(self, graph: Graph) -> None:
        self.constants: Constants = defaultdict(list)
        self._positions: dict[Site, list[int]] = {}
        self._copies: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        for site, node in graph.nodes.items():
            if node.results[0].origin is not Origin.CONSTANT:
                operands = enumerate(node.operands)
                found = [i for i, v in operands if v.origin is Origin.CONSTANT and v.shape]
                self._positions.setdefault(site.in_any_call, found)

    def record(self, site: Site, operation: Operation) -> None:
        for position in self._positions.get(site.in_any_call, ()):
            tensor = operation.tensors[position]
            if tensor.is_floating_point() or tensor.is_complex():
                key = (id(tensor), tensor._version)  # Every layer gets the same table.
                if key not in self._copies:
                    self._copies[key] = (tensor, whole(tensor.detach()).to("cpu", copy=True))
                self.constants[site.in_any_call, position].append(self._copies[key][1])


class ConstantPlayer:
    def __init__(self, constants: Constants, wide: Graph, layouts: Layouts, k: float) -> None:
        self._left = {key: iter(values) for key, values in constants.items()}
        self._wide, self._layouts, self._k = wide, layouts, k

    def play(self, site: Site, operation: Operation) -> Operation:
        twins = {}
        for position, own in enumerate(operation.tensors):
            narrow = next(self._left.get((site.in_any_call, position), iter(())), None)
            is_written = position == 0 and (operation.in_place or operation.name == "setitem")
            if narrow is None or narrow.shape == own.shape or own.requires_grad or is_written:
                continue
            node = self._wide.nodes.get(site.in_any_call)
            sizes = list(zip(narrow.shape, own.shape, strict=False))
            layouts = self._layouts.of_value(node.operands[position] if node else None, sizes)
            if narrow.ndim == own.ndim and all(layouts):
                growing = [at for at, (few, many) in enumerate(sizes) if few != many]
                is_matrix = len(growing) > 1 and operation.name in LAYERS | PRODUCTS
                copies = Copies(list(filter(None, layouts)), growing[-1] if is_matrix else None)
                twin = copies.twin(narrow.to(own.device, own.dtype))
                twin = at_size_of(own, twin, self._k)
                if len(growing) == 1 and _never_aligns(operation, node, sizes[growing[0]]):
                    twin = twin * self._k**-0.5
                twins[position] = laid_out_as(own, twin)
        return operation.with_tensors(twins)


def _never_aligns(operation: Operation, node: Node | None, sizes: Sizes) -> bool:
    """Whether a product sums features that get no gradient from it against a constant.

    Copies add up as k. Real features do so only once training has aligned them, and else as its
    square root.
    """
    if node is None or operation.name not in LAYERS | PRODUCTS or not torch.is_grad_enabled():
        return False
    is_summed = bool(node.activations) and sizes[1] not in node.results[0].shape
    return is_summed and not any(tensor.requires_grad for tensor in operation.tensors)


def at_size_of(own: Tensor, twin: Tensor, k: float) -> Tensor:
    """A multiplier may be folded into a constant, so the twin of one takes its power of k."""
    wide, narrow = moments(own), moments(twin)
    power = exponent(wide.rms, narrow.rms, k)
    if unlikeness(wide, narrow) < IDENTICAL:
        return twin * k**power
    power = rounded(power, 0.5)
    return twin if not power or _is_among(twin, own) else twin * k**power


def _is_among(twin: Tensor, own: Tensor) -> bool:
    """More heads get ALiBi slopes between and above the old ones, which is no multiplier."""
    values, candidates = real(twin).unique(), real(own).unique()
    at = torch.searchsorted(candidates, values - 5 * ROUNDING * values.abs()).clamp(
        max=len(candidates) - 1
    )
    return bool(torch.isclose(candidates[at], values, rtol=10 * ROUNDING, atol=0).all())


def same_buffers(buffers: dict[str, Tensor], narrow: dict[str, Tensor], k: float) -> None:
    """Buffers of a fixed shape may still have been drawn at random."""
    with torch.no_grad():
        for name, own in buffers.items():
            if name in narrow and narrow[name].shape == own.shape and own.is_floating_point():
                own.copy_(at_size_of(own, narrow[name].to(own), k))
