"""The pass that measures what goes into each module and comes out of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._base.names import unwrapped
from ..._base.tensors import activations
from ..tracing.graph import Call
from ..tracing.interceptor import Pass
from .plan import RecordingPlan
from .rows import Key, Piece
from .state import State


class OutputPass(Pass):
    """``quantity`` is that of the outputs' rows."""

    sees_operations = False

    def __init__(self, state: State, plan: RecordingPlan, quantity: str) -> None:
        self._state, self._plan, self._quantity = state, plan, quantity
        self._is_training = quantity == "activation"
        self._inputs: dict[Call, list[tuple[str, Piece]]] = {}

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._state.begin_forward()

    def enter(self, call: Call, args: tuple[Any, ...]) -> None:
        if self._plan.inputs and self._is_training and self._keeps(call):
            inputs, measure = activations(args, call.name, ":in"), self._state.collector.measure
            self._inputs[call] = [(label, measure("input", x)) for label, x in inputs]

    def leave(self, call: Call, output: Any) -> None:
        with torch.no_grad():
            self._record(call, self._outputs(call, output))

    def _keeps(self, call: Call) -> bool:
        return self._plan.keep is None or self._plan.keep(call.name)

    def _outputs(self, call: Call, output: Any) -> list[tuple[str, Tensor]]:
        outputs = list(activations(output, call.name, ":out"))
        # A scalar is a loss, which falls in training and says nothing of scale.
        return [own for own in outputs if own[1].ndim] if self._plan.diagnose else outputs

    def _record(self, call: Call, outputs: list[tuple[str, Tensor]]) -> None:
        if not self._keeps(call):
            return
        collector = self._state.collector
        if self._plan.outputs:
            for name, tensor in outputs:
                self._record_output(Key(self._quantity, name, call.index), tensor)
        for name, piece in self._inputs.pop(call, ()):
            collector.add(Key("input", name, call.index), piece)
        if self._plan.parameters and self._is_training:
            for name, parameter in call.module.named_parameters():
                label = f"{call.name}:param[{unwrapped(name)}]"
                collector.add(Key("parameter", label, call.index), parameter)

    def _record_output(self, key: Key, tensor: Tensor) -> None:
        self._state.collector.add(key, tensor)
