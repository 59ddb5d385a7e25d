"""Who is to blame when a twin's forward pass parts from the narrow model's.

Every activation of a twin is copies of the narrow one times a power of k. A layer may leave a
power there, as a readout does, if a multiplier takes it out again before the next layer or
nonlinearity. What is left at that point is the layer's error. The pass divides it out and goes on,
so it finds all errors at once, and the factors that would repair them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from operator import ne
from typing import Any

import torch
from torch import Tensor

from ..._base.sharding import whole
from ..._base.tensors import activations
from ..schema.twin import exponent
from ..tolerances import FINEST, FULL, HALF, LOSS_ROUNDING, TRACE
from ..tracing.graph import Call, Node, Origin, Site, Value
from ..tracing.interceptor import Interceptor
from ..tracing.operations import PRODUCTS, Operation, results
from .constants import ConstantPlayer
from .layout import Layouts
from .measuring import NONLINEAR, Graph, TwinPass, probe
from .moments import moments, rounded, unlikeness
from .trails import Source, Trail, joined

Powers = dict[int, float]
"""Powers of k, by an operand's position."""

_JOINS = ("add", "sub", "cat", "stack", "where")
# A multiplier after one of these does not do what it would do before it.
_CURVED = (*NONLINEAR, "silu", "gelu", "mish", "elu", "selu", "celu", "hardswish", "sin", "cos")
_ATTENTION_ERRORS = (0.0, 0.5, -0.5, 1.0, -1.0, 0.25, -0.25, 0.75, -0.75, 1.5, -1.5)


@dataclass
class Repair:
    """Powers of k by which an operation's operands and its result are multiplied."""

    operands: Powers = field(default_factory=dict)
    result: float = 0.0

    def run(self, operation: Operation, k: float) -> Any:
        scaled = {}
        for i, power in self.operands.items():
            tensor = operation.tensors[i]
            is_written = i == 0 and operation.in_place
            scaled[i] = tensor.mul_(k**power) if is_written else tensor * k**power
        output = operation.with_tensors(scaled).run()
        return output * k**self.result if self.result and isinstance(output, Tensor) else output


class Accounting(TwinPass):
    """One forward pass of a twin.

    Args:
        scales: The power of k that each parameter of the twin was multiplied by.
        free: The matrices that start at zero, and so could have any scale.
        known: Errors of layers that an earlier pass found, to be taken out of their results.
        outside: For each output of the model, the power of a multiplier between it and the loss.
        agree: Gives all ranks one value, where they must run each operation equally often.
    """

    def __init__(
        self,
        interceptor: Interceptor,
        narrow: Graph,
        layouts: Layouts,
        constants: ConstantPlayer,
        *,
        k: float,
        scales: Mapping[str, float],
        free: Collection[str],
        outside: Mapping[str, float],
        known: Mapping[Site, float],
        agree: Callable[[Any], Any],
    ) -> None:
        self._interceptor = interceptor
        self.sources: list[Source] = []
        self.repairs: dict[Site, Repair] = {}
        self.unexplained: str | None = None
        """The first module whose result is no multiple of the narrow one's, however scaled."""
        self._narrow, self._layouts, self._constants = narrow, layouts, constants
        self._k, self._scales, self._free, self._outside = k, scales, free, outside
        self._known, self._agree = known, agree
        self._tolerance = (HALF if narrow.is_rounded else FULL).activation
        self._trails: dict[Value, Trail] = {}
        self._trail = Trail()
        self._softmaxes: set[Value] = set()

    def added(self, node: Node, operation: Operation, tensors: list[Tensor]) -> None:
        self._trails |= dict.fromkeys(node.results, self._trail)
        is_view = node.is_transparent and node.operands[0] in self._softmaxes
        if operation.name == "softmax" or is_view:
            self._softmaxes.update(node.results)

    def execute(self, node: Node, operation: Operation) -> Any:
        operation = self._constants.play(node.site, operation)
        trails = {i: self._trails.get(node.operands[i], Trail()) for i in node.activations}
        self._trail = joined(list(trails.values()))
        partner = self._narrow.nodes.get(node.site)
        if node.is_scaling and trails and self._trail.scaled_in != node.site.module:
            at, power = node.activations[0], None
            if partner and partner.is_scaling and partner.operands[at] in self._narrow.moments:
                power = self._power(operation.tensors[at], partner.operands[at])
            self._trail = replace(self._trail, scaled_in=node.site.module, on_entry=power)
        if node.is_transparent or partner is None or partner.results[0] not in self._narrow.moments:
            return operation.run()
        if operation.name == "setitem" or not (trails or node.uses):
            return operation.run()
        powers = {i: self._power(operation.tensors[i], partner.operands[i]) for i in trails}
        if None in powers.values():
            self._lose(node)
        known = {i: power or 0.0 for i, power in powers.items()}
        weights = [i for i in node.uses if self._narrow.is_nonzero(partner.operands[i])]
        for i in _as_inputs(node, partner, weights):
            known[i] = gain = self._power(operation.tensors[i], partner.operands[i]) or 0.0
            trails[i] = Trail((self._source(node, i, gain),), gain)
        weights = [i for i in weights if i not in trails]
        if weights and node.site in self._narrow.probes:
            return self._fused_loss(node, operation, known, trails, weights[0])
        if weights or (operation.name in PRODUCTS and len(trails) > 1):
            return self._layer(node, operation, known, trails, weights)
        if node.site in self._narrow.probes:
            error = self._kernel_error(node, operation)
            if error is not None and (error or len(trails) > 1):
                return self._kernel(node, operation, known, trails, error)
        return self._function(node, operation, known, trails)

    def _power(self, tensor: Tensor, narrow: Value) -> float | None:
        """The power of k by which a tensor is a multiple of copies, or None if it is none."""
        return self._agree(self._own_power(whole(tensor.detach()), narrow))

    def _own_power(self, tensor: Tensor, narrow: Value) -> float | None:
        theirs = self._narrow.moments.get(narrow)
        if theirs is None or tensor.ndim != len(narrow.shape):
            return 0.0
        for at, sizes in enumerate(zip(narrow.shape, tensor.shape, strict=True)):
            layout = self._layouts.of_size(sizes) if sizes[0] != sizes[1] and sizes[0] else None
            if layout and not layout.is_even:
                tensor = tensor.index_select(at, torch.as_tensor(layout.last, device=tensor.device))
        own = moments(tensor)
        if unlikeness(own, theirs) > self._tolerance:
            return None
        return rounded(exponent(own.l1, theirs.l1, self._k), FINEST if own.l1 else 1)

    def _try(self, node: Node, operation: Operation, powers: Powers) -> tuple[Any, float | None]:
        """The result with its operands multiplied by these powers, and the result's own."""
        if operation.in_place:
            operation = operation.with_tensors({0: operation.tensors[0].clone()})
        output = Repair(_nonzero(powers)).run(operation, self._k)
        return output, self._power(results(output)[0], self._narrow.nodes[node.site].results[0])

    def _settle(self, node: Node, operation: Operation, powers: Powers, output: Any) -> Any:
        if powers := _nonzero(powers):
            self.repairs[node.site] = Repair(powers)
        return operation.tensors[0].copy_(output) if operation.in_place else output

    def _lose(self, node: Node) -> None:
        if self.unexplained is None:
            self.unexplained = node.site.module

    def _source(self, node: Node, position: int | None, gain: float) -> Source:
        self.sources.append(Source(node.site, node.uses.get(position, ()), gain))  # type: ignore[arg-type]
        return self.sources[-1]

    def _close(self, node: Node, trail: Trail, error: float) -> None:
        is_known = any(abs((source.error or 0.0) - error) < TRACE for source in trail.sources)
        if not trail.open and not is_known and abs(error) >= TRACE:
            self._source(node, None, 0.0).error = error
        for source in trail.open:
            source.error = error

    def _function(
        self, node: Node, operation: Operation, powers: Powers, trails: dict[int, Trail]
    ) -> Any:
        """An operation that hands a power on, or else needs its operands to have none."""
        output, power = self._try(node, operation, {})
        undo = _nonzero({i: -own for i, own in powers.items()})
        if operation.name in _CURVED and 0 in trails and not undo:
            self._close(node, trails.pop(0), 0.0)
        if undo:
            forced, after = self._try(node, operation, undo)
            # It may also hide a power, as a norm or a softmax of small logits does, or square it.
            passed = math.nan if power is None else power - (after or 0.0)
            if any(abs(passed - own) < TRACE <= abs(own) for own in self._handed_on(node, powers)):
                undo = {}
            else:
                for i in undo:
                    self._close(node, trails.pop(i), powers[i])
                output, power = forced, after
        if power is None:
            self._lose(node)
        if operation.name == "mul" and len(trails) > 1:
            trails = self._one_factor(trails, powers)
        # A scalar that only one term of a sum has met cannot be the next layer's.
        is_settled = len(powers) > 1 or (operation.name in _JOINS and node.uses)
        self._trail = joined(list(trails.values()), power if is_settled else None)
        if operation.name in _JOINS:
            self._note_sum(node, trails)
        return self._settle(node, operation, undo, output)

    def _note_sum(self, node: Node, trails: dict[int, Trail]) -> None:
        for i, term in enumerate(self._narrow.nodes[node.site].operands):
            if term.origin is Origin.CONSTANT or self._narrow.is_nonzero(term):
                for source in self._trail.open:
                    source.is_summed |= source not in trails.get(i, Trail()).sources

    def _one_factor(self, trails: dict[int, Trail], powers: Powers) -> dict[int, Trail]:
        """A product's error is taken out once, so it is charged to one factor, the furthest off."""
        kept = max(trails, key=lambda i: (abs(powers[i]), bool(trails[i].open), i))
        for source in (source for trail in trails.values() for source in trail.open):
            if source not in trails[kept].sources:
                source.error = 0.0
        return {kept: trails[kept]}

    def _handed_on(self, node: Node, powers: Powers) -> list[float]:
        """The powers that a product, a quotient or a sum of like terms could have."""
        operands = self._narrow.nodes[node.site].operands
        terms = {power for i, power in powers.items() if self._narrow.is_nonzero(operands[i])}
        if node.site.operation in ("add", "sub") and len(terms) > 1:
            return []  # It only looks like its larger term.
        return [sum(powers.values()), *powers.values(), powers.get(0, 0) - powers.get(1, 0)]

    def _layer(
        self,
        node: Node,
        operation: Operation,
        powers: Powers,
        trails: dict[int, Trail],
        weights: list[int],
    ) -> Any:
        undo = {i: -own for i, own in powers.items()}
        output, gain = self._try(node, operation, undo)
        if gain is None:  # A recurrent kernel has its nonlinearities inside.
            for i, own in powers.items():
                self._close(node, trails[i], own)
            for i in (i for i in weights if node.operands[i].is_parameter):
                scale = self._scales.get(node.operands[i].parameters[0], 0.0)
                self._source(node, i, scale).error, undo[i] = scale, -scale
            output, gain = self._try(node, operation, undo)
            self._trail = Trail()
            if gain is None:
                self._lose(node)
            return self._settle(node, operation, undo, output)
        is_readout = results(output)[0].shape == self._narrow.nodes[node.site].results[0].shape
        carried = self._share(node, powers, trails, gain, is_readout)
        power: float | None = gain
        if any(carried.values()):
            undo = {i: carried[i] - own for i, own in powers.items()}
            output, power = self._try(node, operation, undo)
        total = gain + sum(carried.values())
        sources = [self._source(node, i, total if i == weights[0] else 0.0) for i in weights]
        if not weights:
            sources = [self._source(node, None, total)]
            # No attention scale reaches the product of its weights and its values.
            sources[0].is_attention = self._softmaxes.isdisjoint(node.operands)
        self._trail = Trail(tuple(sources), power or 0.0)
        output = self._settle(node, operation, undo, output)
        if (error := self._known.get(node.site)) and isinstance(output, Tensor):
            self.repairs.setdefault(node.site, Repair()).result = -error
            sources[0].taken_out = error
            self._trail = Trail(tuple(sources), (power or 0.0) - error)
            return output * self._k**-error
        return output

    def _share(
        self,
        node: Node,
        powers: Powers,
        trails: dict[int, Trail],
        gain: float,
        is_readout: bool = False,
    ) -> Powers:
        """Close the operands' sources, and return the multipliers that are this layer's instead.

        A scalar between two layers goes to the one that it puts right, or else to the one whose
        module applies it.
        """
        names = [applied.parameter for weights in node.uses.values() for applied in weights]
        # A readout and a product are the usual owners of a scalar, and a zero init fits any.
        is_usual = is_readout or not names
        is_free = any(name in self._free for name in names)
        carried = {}
        for i, power in powers.items():
            trail = trails[i]
            scalars = power - trail.power
            makers = {source.site.module for source in trail.open}
            is_own = trail.scaled_in == node.site.module and trail.scaled_in not in makers
            is_theirs = trail.scaled_in != node.site.module and trail.scaled_in in makers
            options = [scalars, 0.0] if is_own or (is_usual and not is_theirs) else [0.0, scalars]
            if is_own and trail.on_entry is not None:  # Both modules may have applied one.
                options.insert(0, power - trail.on_entry)
            if is_theirs and not is_free and scalars * gain > 0:
                options = [0.0]  # It would only take this layer further from its size.
            if scalars and 0 < power / scalars < 1:
                options.append(power)
            if not trail.open:
                options = [power - (trail.sources[-1].error or 0.0 if trail.sources else 0.0)]
            carried[i] = min(options, key=lambda c: _cost(power - c, 0 if is_free else gain + c))
            gain += carried[i]
            self._close(node, trail, power - carried[i])
        return carried

    def _kernel_error(self, node: Node, operation: Operation) -> float | None:
        """The power by which a kernel's first operand must be divided for it to match."""
        misfits, theirs = {}, self._narrow.probes[node.site]
        for error in _ATTENTION_ERRORS:
            own = probe(node, operation, self._k**-error)
            # A fused loss may return one number, which has no shape to compare.
            misfit = (
                abs(exponent(own.l1, theirs.l1, math.e)) if node.uses else unlikeness(own, theirs)
            )
            misfits[error] = self._agree(misfit)
            if misfits[error] < LOSS_ROUNDING:
                break
        best = min(misfits, key=misfits.__getitem__)
        return best if misfits[best] < self._tolerance else None

    def _kernel(
        self,
        node: Node,
        operation: Operation,
        powers: Powers,
        trails: dict[int, Trail],
        error: float,
    ) -> Any:
        """An attention whose logits cannot be seen. Its operands may be packed into one."""
        first, is_packed = node.activations[0], len(powers) == 1
        carried = self._share(node, powers, trails, error)
        source = self._source(node, None, 0.0)
        source.error = (error + sum(carried.values())) * (2 if is_packed else 1)
        source.is_attention = True
        undo = {i: -power for i, power in powers.items()}
        undo[first] -= error
        repair = Repair(_nonzero(undo), error if is_packed else 0.0)
        if repair.operands:
            self.repairs[node.site] = repair
        self._trail = Trail()
        return repair.run(operation, self._k)

    def _fused_loss(
        self,
        node: Node,
        operation: Operation,
        powers: Powers,
        trails: dict[int, Trail],
        weight: int,
    ) -> Any:
        """A readout whose logits cannot be seen, and which no later multiplier can put right."""
        if (gain := self._kernel_error(node, operation)) is None:
            self._lose(node)
            return operation.run()
        error = gain + sum(self._share(node, powers, trails, gain, is_readout=True).values())
        self._source(node, weight, error).error = error
        undo = {i: -power for i, power in powers.items()}
        undo[node.activations[0]] -= gain
        self._trail = Trail()
        return self._settle(node, operation, undo, Repair(_nonzero(undo)).run(operation, self._k))

    def leave(self, call: Call, output: Any) -> None:
        if len(self._interceptor.stack) > 1:
            return
        for name, tensor in activations(output, call.name, ":out"):
            narrow = self._narrow.outputs.get(name)
            if narrow and tensor.ndim and narrow.shape == tensor.shape:
                error = (self._power(tensor, narrow) or 0.0) + self._outside.get(name, 0.0)
                for source in self._trails.get(self._interceptor.trace.value(tensor), Trail()).open:
                    source.error = error
                    if abs(error) >= TRACE:
                        self.repairs.setdefault(source.site, Repair()).result -= error


def _as_inputs(node: Node, narrow: Node, weights: list[int]) -> list[int]:
    """The weights that stand where activations do: terms of a sum, and learned queries."""
    if node.site.operation in _JOINS:
        return weights
    if node.activations or weights[:2] != [0, 1]:
        return []
    growing = [sum(map(ne, node.operands[i].shape, narrow.operands[i].shape)) for i in (0, 1)]
    return [growing.index(min(growing))]


def _nonzero(powers: Powers) -> Powers:
    return {i: power for i, power in powers.items() if abs(power) >= TRACE}


def _cost(*errors: float) -> tuple[int, float]:
    return sum(abs(error) >= TRACE for error in errors), round(sum(map(abs, errors)), 1)
