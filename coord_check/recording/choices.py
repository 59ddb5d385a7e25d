"""A router's choice of experts: among how many, how many of them, and how they are weighted."""

from __future__ import annotations

from torch import Size, Tensor

from ..tracing.graph import Call, Node
from ..tracing.operations import Operation
from .factors import describe_signal
from .rows import Key
from .state import State

_CHOOSING = ("topk", "argmax", "max")
_NORMALIZING = ("sum", "norm", "normalize", "softmax")


class Choices:
    """Of one forward pass. The modules around a choice also get their backward signal recorded."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._around: set[Call] = set()
        self._softmax: Size | None = None
        self._latest: Node | None = None
        self._gates: tuple[int, ...] | None = None

    def observe(self, node: Node, operation: Operation) -> None:
        """Before the operation runs."""
        if operation.name not in (*_CHOOSING, *_NORMALIZING) or not node.activations:
            return
        scores, *others = operation.tensors
        if scores.is_nested:
            return
        if operation.name in _CHOOSING and not others and _is_choice(operation, scores):
            top_k = operation.argument(1, "k") if operation.name == "topk" else 1
            self._around.update(self._state.stack)
            self._latest, self._gates = node, (*scores.shape[:-1], top_k)
            self._note("choices", node, scores.shape[-1])
            self._note("top_k", node, top_k)
            if scores.shape == self._softmax:
                self._note("after_softmax", node, 1)
        elif self._latest and operation.name in _NORMALIZING and scores.shape == self._gates:
            self._note("normalized_gates", self._latest, 1)
        elif operation.name == "softmax":
            self._softmax = scores.shape

    def leave(self, call: Call, outputs: list[Tensor]) -> None:
        if call in self._around and outputs:
            describe_signal(self._state, Key("output_gradient", call.name), outputs[0])
            if self._state.at_init:
                self._state.collector.add(Key("output_size", call.name), outputs[0].numel())

    def _note(self, quantity: str, node: Node, value: float) -> None:
        if self._state.at_init:
            self._state.collector.add(Key(quantity, node.site.module, node.site.number), value)


def _is_choice(operation: Operation, scores: Tensor) -> bool:
    """A maximum over time or over everything pools, and chooses nothing along the last axis."""
    if operation.name == "topk":
        return scores.ndim > 1
    return scores.ndim > 1 and operation.argument(1, "dim") in (-1, scores.ndim - 1)
