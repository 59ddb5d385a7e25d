"""Effective updates: the part of a layer's output that comes from one parameter having moved.

For a linear layer that is ``(W_t - W_0) x_t``. Working on operations rather than modules finds a
parameter wherever it is used, and never runs the user's code twice.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.utils.weak import WeakIdKeyDictionary

from ..._base.tensors import widened
from .effects import Effects, Swap
from .factors import ParameterUse, describe, describe_change
from .layers import as_matrix, meets_data
from .multipliers import MultiplierTracker
from .operations import VIEWS, Operation, Replay, reads_values, results
from .parameters import Parameters
from .reductions import constant_part
from .rows import Difference, Key
from .sampling import values_of, weight_rows
from .state import Call, State

Shadows = dict[str, Tensor | None]
"""By parameter, what a tensor would be with that one as at init. None if it has not moved."""
Operands = dict[int, tuple[Tensor, Shadows]]


class Updates:
    def __init__(
        self, state: State, parameters: Parameters, multipliers: MultiplierTracker
    ) -> None:
        self.buffers: set[int] = set()
        self._state = state
        self._parameters = parameters
        self._multipliers = multipliers
        self._shadows = WeakIdKeyDictionary()
        self._places: dict[str, dict[tuple[str, str], int]] = defaultdict(dict)
        self._changes: dict[int, Tensor] = {}
        self._open: list[ParameterUse] = []
        self._closed: list[ParameterUse] = []
        self._drifts: list[tuple[str, Tensor]] = []

    def operands(self, operation: Operation) -> Operands:
        """The operands that are parameters, or were made from parameters alone."""
        if not reads_values(operation):
            return {}
        found: Operands = {}
        for tensor in operation.tensors[:1] if operation.name in VIEWS else operation.tensors:
            if (parameter := self._parameters.name(tensor)) is not None:
                if operation.in_place and tensor is operation.tensors[0]:
                    return {}
                found[id(tensor)] = (tensor, {parameter: None})
            elif shadows := self._shadows.get(tensor) or self._mapped_shadows(tensor):
                found[id(tensor)] = (tensor, shadows)
        return found

    def _mapped_shadows(self, tensor: Tensor) -> Shadows | None:
        """For one of the slices into which ``torch.vmap`` has cut a stack of weights."""
        if not _functorch.is_batchedtensor(tensor):
            return None
        stack = _functorch.get_unwrapped(tensor)
        shadows = self._shadows.get(stack) or self._mapped_shadows(stack) or {}
        if (name := self._parameters.name(stack)) is not None:
            shadows = {name: self._parameters.initial(name, stack)}
        place = _functorch.maybe_get_bdim(tensor), _functorch.maybe_get_level(tensor)
        return {
            name: None if shadow is None else _functorch._add_batch_dim(shadow, *place)
            for name, shadow in shadows.items()
        }

    def observe(
        self, operation: Operation, operands: Operands, replay: Replay | None, output: Any
    ) -> None:
        outputs = results(output)
        if not outputs or not outputs[0].numel():
            return
        if id(outputs[0]) in operands and not operation.in_place:
            return  # A conversion that had nothing to do.
        undo = self._undo(operands)
        try:
            if meets_data(operation, operands, self.buffers):
                self._shadows.pop(outputs[0], None)
                self._measure(operation, operands, undo, replay, outputs[0])
            else:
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
                if self._parameters.name(tensor) is not None:
                    shadow = self._parameters.initial(name, tensor)
                if shadow is not None and not self._state.at_init:
                    swap[identity] = shadow
        return undo

    def _measure(
        self,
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
        for name, swap in undo.items():
            weight = next(tensor for tensor, shadows in operands.values() if name in shadows)
            use = self._open_use(name, operation, output)
            self._multipliers.mark(output, use)
            use.scaled["layer_output"] = size
            if name in effects:
                use.scaled["update"] = effects[name]
            matrix = as_matrix(operation, weight, output)
            describe(state, use, weight, matrix, output)
            is_summed = matrix is not None and matrix.fan_in > 1
            decay = 1 - self._parameters.decayed[name].weight
            if (initial := swap.get(id(weight))) is not None and (is_summed or decay):
                describe_change(state, use, *self._changed_rows(weight, initial), is_summed, decay)
            if matrix and matrix.input is not None:
                use.input_multiplier = self._multipliers.latest(matrix.input)
                if state.at_init:
                    state.collector.add(use.key("input_multiplier"), use.input_multiplier)
                self._propagate(use, output, effects.values())

    def _changed_rows(self, weight: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
        rows, start = weight_rows(weight), weight_rows(initial)
        if rows.numel() < weight.numel():
            return widened(rows) - start, start
        return values_of(self._change(weight, initial)), start

    def _change(self, operand: Tensor, initial: Tensor) -> Tensor:
        """An operand less its earlier value, computed once for the operation."""
        if id(operand) not in self._changes:
            change = self._parameters.change(operand, initial)
            self._changes[id(operand)] = change
        return self._changes[id(operand)]

    def _open_use(self, parameter: str, operation: Operation, output: Tensor) -> ParameterUse:
        site = self._state.stack[-1]
        name = self._parameters.use(parameter, site.module)
        # Repeats at one place, as in a loop over time or over experts, pool into one row.
        places = self._places[name]
        call = places.setdefault((site.name, operation.name), len(places))
        self._open.append(ParameterUse(name=name, call=call, site=site, size=output.numel()))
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

    def leave(self, call: Call, outputs: list[Tensor]) -> None:
        """Record the uses in a returning module, in its own units if it is a single layer."""
        is_layer = not call.module._modules
        trail = {s: f for out in outputs for s, f in self._multipliers.trail(out).items()}
        for use in (use for use in self._open if use.site is call):
            if is_layer and use in trail:
                use.inner = use.multiplier = trail[use]
            for quantity, value in use.scaled.items():
                if isinstance(value, Difference):
                    self._state.collector.add_difference(use.key(quantity), value, use.inner)
                else:
                    self._state.collector.add(use.key(quantity), value * use.inner)
            use.scaled = {}
            self._closed.append(use)
        self._open = [use for use in self._open if use.site is not call]
        if self._state.at_init and not self._state.stack:
            for use in (source for source in trail if isinstance(source, ParameterUse)):
                self._state.collector.add(Key("reaches_output", use.name, use.call), 1.0)
        for name, parameter in self._parameters.owned_by(call.module).items():
            if not self._parameters.is_used(name) and parameter.numel() in (1, *parameter.shape):
                initial = self._parameters.initial(name, parameter)
                if initial is not None and not self._state.at_init:
                    self._drifts.append((name, widened(parameter.detach()) - initial))

    def finish_forward(self) -> None:
        collector = self._state.collector
        for use in self._closed if self._state.at_init else ():
            collector.add(Key("inner_multiplier", use.name, use.call), use.inner)
            collector.add(Key("multiplier", use.name, use.call), use.multiplier)
            if use.settled is not None:
                collector.add(Key("settled_multiplier", use.name, use.call), use.settled)
        for use in self._closed if self._state.follows_constants else ():
            total = use.input_multiplier * use.multiplier
            collector.add(use.key("constant_multiplier"), constant_part(total))
            collector.add(use.key("total_multiplier"), total)  # With tensors, which may be learned.
        # A fused kernel hides how it uses a bias or a gain, but such a vector's own change will do.
        for name, drift in self._drifts:
            if not self._parameters.is_used(name):
                collector.add(Key("update", name), drift)
        self._open, self._closed, self._drifts = [], [], []
        self._shadows = WeakIdKeyDictionary()
