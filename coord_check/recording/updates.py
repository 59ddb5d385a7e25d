"""Effective updates: the part of a layer's output that comes from one parameter having moved.

For a linear layer that is ``(W_t - W_0) x_t``. Working on operations rather than modules finds a
parameter wherever it is used, and never runs the user's code twice.
"""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.utils.weak import WeakIdKeyDictionary

from ..._base.tensors import widened
from ..tracing.graph import Call, Node, Origin
from ..tracing.layers import as_matrix
from ..tracing.names import Application
from ..tracing.operations import Operation, results
from .effects import Effects, Swap
from .factors import (
    ParameterUse,
    describe,
    describe_change,
    describe_multipliers,
    describe_precision,
)
from .multipliers import MultiplierTracker, WeightMultipliers, is_one
from .parameters import Parameters
from .replay import Replay
from .rows import Difference, Key
from .sampling import values_of, weight_rows
from .state import State

Shadows = dict[str, Tensor | None]
"""By parameter, what a tensor would be with that one as at init. None if it has not moved."""
Operands = dict[int, tuple[Tensor, Shadows]]


class Updates:
    def __init__(
        self, state: State, parameters: Parameters, multipliers: MultiplierTracker
    ) -> None:
        self._state = state
        self._parameters = parameters
        self._multipliers = multipliers
        self._on_weights = WeightMultipliers()
        self._normalized: set[str] = set()
        self._shadows = WeakIdKeyDictionary()
        self._changes: dict[tuple[int, int], Tensor] = {}
        self._open: list[ParameterUse] = []
        self._closed: list[ParameterUse] = []
        self._drifts: list[tuple[str, Tensor]] = []

    def operands(self, node: Node, operation: Operation) -> Operands:
        """The operands that are parameters, or were made from parameters alone."""
        if operation.in_place and node.operands[0].is_parameter:
            return {}
        return {
            id(tensor): (tensor, dict.fromkeys(value.parameters) | self._shadows_of(tensor))
            for tensor, value in zip(operation.tensors, node.operands, strict=False)
            if value.origin is Origin.WEIGHT
        }

    def _shadows_of(self, tensor: Tensor) -> Shadows:
        if tensor in self._shadows or not _functorch.is_batchedtensor(tensor):
            return self._shadows.get(tensor, {})
        stack = _functorch.get_unwrapped(tensor)  # torch.vmap has cut it into slices.
        shadows = self._shadows_of(stack)
        if (name := self._parameters.names.of(stack)) is not None:
            shadows = {name: self._parameters.initial(name, stack)}
        place = _functorch.maybe_get_bdim(tensor), _functorch.maybe_get_level(tensor)
        return {
            name: None if shadow is None else _functorch._add_batch_dim(shadow, *place)
            for name, shadow in shadows.items()
        }

    def observe(
        self,
        node: Node,
        operation: Operation,
        operands: Operands,
        replay: Replay | None,
        output: Any,
    ) -> None:
        outputs = results(output)
        if not outputs or not outputs[0].numel():
            return
        if id(outputs[0]) in operands and not operation.in_place:
            return  # A conversion that had nothing to do.
        undo = self._undo(operands)
        try:
            if node.uses:
                self._measure(node, operation, operands, undo, replay, outputs[0])
            else:
                if self._state.at_init:
                    self._on_weights.follow(node, operation, output)
                earlier = {
                    n: results(replay(swap)) if swap and replay else None
                    for n, swap in undo.items()
                }
                for i, result in enumerate(outputs):
                    self._shadows[result] = {
                        n: old[i] if old else None for n, old in earlier.items()
                    }
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # Training goes on, and the judge reports the parameter as unmeasured.
            warnings.warn(f"Could not replay `{operation.name}`: {error}", stacklevel=2)
        finally:
            self._changes.clear()

    def _undo(self, operands: Operands) -> dict[str, Swap]:
        """For each parameter, the replacements that take it back to its initial value."""
        undo: dict[str, Swap] = defaultdict(dict)
        for identity, (tensor, shadows) in operands.items():
            for name, shadow in shadows.items():
                swap = undo[name]
                if self._parameters.names.of(tensor) is not None:
                    shadow = self._parameters.initial(name, tensor)
                if shadow is not None and not self._state.at_init:
                    swap[identity] = shadow
        return undo

    def _measure(
        self,
        node: Node,
        operation: Operation,
        operands: Operands,
        undo: dict[str, Swap],
        replay: Replay | None,
        output: Tensor,
    ) -> None:
        state, effects = self._state, {}
        if replay and (moved := {name: swap for name, swap in undo.items() if swap}):
            with torch.autocast(output.device.type, enabled=False):
                effects = Effects(state, operation, replay, output, self._change).of(moved)
        size = state.magnitude(output)
        applications = {own.parameter: own for uses in node.uses.values() for own in uses}
        for name, swap in undo.items():
            weight = next(tensor for tensor, shadows in operands.values() if name in shadows)
            use = self._open_use(applications[name], output)
            self._multipliers.mark(output, use)
            use.scaled["layer_output"] = size
            if name in effects:
                use.scaled["update"] = effects[name]
            matrix = as_matrix(operation, weight, output)
            describe(state, use, weight, matrix, output)
            if state.at_init:
                self._describe_weight(use, name, weight)
            is_summed = matrix is not None and matrix.fan_in > 1
            # Decay leaves a weight as it is that is divided by its own norm.
            decay = 0 if name in self._normalized else 1 - self._parameters.decayed[name].weight
            if (initial := swap.get(id(weight))) is not None and (is_summed or decay):
                describe_change(state, use, *self._changed_rows(weight, initial), is_summed, decay)
                if is_summed:
                    describe_precision(state, use, weight, self._parameters.has_master(name))
            if matrix and matrix.input is not None:
                use.input_multiplier = self._multipliers.latest(matrix.input)
                if state.at_init:
                    state.collector.add(use.key("input_multiplier"), use.input_multiplier)
                self._propagate(use, output, effects.values())

    def _describe_weight(self, use: ParameterUse, parameter: str, weight: Tensor) -> None:
        is_derived = self._parameters.names.of(weight) is None
        if is_derived and not is_one(multiplier := self._on_weights.of(parameter, weight)):
            self._state.collector.add(use.key("weight_multiplier"), multiplier)
            if self._on_weights.is_normalized(parameter):
                self._normalized.add(parameter)
                self._state.collector.add(use.key("normalized"), 1.0)

    def _changed_rows(self, weight: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
        rows, start = weight_rows(weight), weight_rows(initial)
        if rows.numel() < weight.numel():
            return widened(rows) - start, start
        return values_of(self._change(weight, initial)), start

    def _change(self, operand: Tensor, initial: Tensor) -> Tensor:
        """An operand less its earlier value, computed once for the operation."""
        key = id(operand), id(initial)  # A weight has one earlier value for each parameter in it.
        if key not in self._changes:
            self._changes[key] = self._parameters.change(operand, initial)
        return self._changes[key]

    def _caller(self, applied: Application) -> Call:
        """A held product is measured only once the next module has been entered."""
        return next(call for call in reversed(self._state.stack) if call.name == applied.module)

    def _open_use(self, applied: Application, output: Tensor) -> ParameterUse:
        about = {"name": applied.name, "call": applied.number, "caller": self._caller(applied)}
        self._open.append(ParameterUse(size=output.numel(), **about))  # type: ignore[arg-type]
        return self._open[-1]

    def _propagate(self, use: ParameterUse, output: Tensor, effects: Iterable[Difference]) -> None:
        """``W_0 (x_t - x_0)`` is what the effective updates leave of the output's change."""
        place = (use.name, use.call)
        change = self._state.change((place, self._state.count(place)), output)
        if change is None:
            return
        terms = [e.terms[0] if len(e.terms) == 1 else e.evaluate() for e in effects]
        if len(terms) > 1:  # One launch for many tensors needs equal shapes, which a bias has not.
            terms = [reduce(torch.add, terms)]
        use.scaled["propagated"] = change._replace(terms=(*change.terms, *terms))

    def used_in(self, call: Call) -> set[int]:
        """The ids of those of a running module's own parameters that it has been seen to apply."""
        names, used = self._parameters.names, {use.name for use in self._open if use.caller is call}
        owned = names.owned_by(call.module).items()
        return {id(own) for name, own in owned if not used.isdisjoint(names.spellings(name))}

    def leave(self, call: Call, outputs: list[Tensor]) -> None:
        """Record the uses in a returning module, in its own units if it is a single layer."""
        is_layer = not call.module._modules
        trail = {s: f for out in outputs for s, f in self._multipliers.trail(out).items()}
        for use in (use for use in self._open if use.caller is call):
            if is_layer and use in trail:
                use.inner = use.multiplier = trail[use]
            for quantity, value in use.scaled.items():
                if isinstance(value, Difference):
                    self._state.collector.add_difference(use.key(quantity), value, use.inner)
                else:
                    self._state.collector.add(use.key(quantity), value * use.inner)
            use.scaled = {}
            self._closed.append(use)
        self._open = [use for use in self._open if use.caller is not call]
        if self._state.at_init and len(self._state.stack) == 1:
            for use in (source for source in trail if isinstance(source, ParameterUse)):
                self._state.collector.add(Key("reaches_output", use.name, use.call), 1.0)
        for name, parameter in self._parameters.names.owned_by(call.module).items():
            if not self._parameters.names.is_applied(name) and parameter.numel() in (
                1,
                *parameter.shape,
            ):
                initial = self._parameters.initial(name, parameter)
                if initial is not None and not self._state.at_init:
                    self._drifts.append((name, widened(parameter.detach()) - initial))

    def finish_forward(self) -> None:
        collector = self._state.collector
        for use in self._closed:
            describe_multipliers(self._state, use)
        for key, count in Counter(use.key("repeats") for use in self._closed).items():
            if self._state.at_init and count > 1:
                collector.add(key, count)
        # A fused kernel hides how it uses a bias or a gain, but such a vector's own change will do.
        for name, drift in self._drifts:
            if not self._parameters.names.is_applied(name):
                collector.add(Key("update", name), drift)
        self._open, self._closed, self._drifts = [], [], []
        self._shadows, self._on_weights = WeakIdKeyDictionary(), WeightMultipliers()
