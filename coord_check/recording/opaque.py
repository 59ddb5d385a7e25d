"""Finding kernels whose inside the interceptor cannot see, such as flash-attn's.

A tensor is *traced* if operations that were seen made it from the batch or from parameters. One
that autograd knows to depend on them, and that is not traced, came out of such a kernel.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from ..._base.sharding import carrier
from ..tracing.graph import Call
from ..tracing.layers import per_token_input
from ..tracing.operations import LAYERS, Operation, results
from .rows import Key
from .state import State

_KNOWN_NAMESPACES = ("aten", "prims", "c10d", "_c10d_functional", "_dtensor", "fsdp", "profiler")
_MAY_HIDE_A_SUM = re.compile("mm|mv|dot|conv|softmax|attention|sum|mean|cpp|graph", re.IGNORECASE)


class OpaqueKernels:
    """Writes an ``opaque`` row for each module that uses one. It watches one forward pass."""

    def __init__(self, state: State, inputs: Iterable[Tensor]) -> None:
        self._state = state
        self._traced = WeakIdKeyDictionary()
        self._found: dict[Call, None] = {}
        self._seen_nodes: set[int] = set()
        self._first_node = torch._C._autograd._get_sequence_nr()
        for tensor in inputs:
            self._trace(tensor)

    def check(self, tensors: Iterable[Tensor], call: Call) -> None:
        """Look at tensors that this call is about to use, pass on or return."""
        for tensor in map(carrier, tensors):
            if (node := tensor.grad_fn) is None or self._is_seen(node):
                continue
            if not self._is_traced(tensor):
                inputs, may_hide = self._behind(node)
                if may_hide and _can_hide_attention(inputs, [tensor]):
                    self._report(call)
            self._trace(tensor)

    def follow(self, operation: Operation, output: Any, weights: Container[int]) -> None:
        """Look at an operation that has just run. ``weights`` holds the ids of parameters."""
        tensors = operation.tensors
        sources = [t for t in tensors if t.requires_grad or self._is_traced(carrier(t))]
        if not sources:
            return
        if _is_custom(operation):
            inputs = [t.shape for t in results(sources) if id(t) not in weights]
            if _can_hide_attention(inputs, results(output)):
                self._report(self._state.stack[-1])
            self._trace_all(output)
        elif operation.in_place or operation.name == "setitem":
            self._trace(tensors[0])
            if tensors[0]._base is not None:
                self._trace(tensors[0]._base)
        else:
            self._check_without_graph(operation, output, sources)
            self._trace_all(output)

    def _check_without_graph(
        self, operation: Operation, output: Any, sources: list[Tensor]
    ) -> None:
        """Reentrant checkpointing builds no graph at first, so there a layer's input must tell."""
        if operation.name in LAYERS and not torch.is_grad_enabled():
            data = per_token_input(operation, output)
            if data is not None and not any(data is source for source in sources):
                self._report(self._state.stack[-1])

    def _trace_all(self, output: Any) -> None:
        for value in output if isinstance(output, tuple | list) else (output,):
            if isinstance(value, Tensor):
                self._trace(value)

    def _trace(self, tensor: Tensor) -> None:
        self._traced[inner := carrier(tensor)] = True
        for node in (tensor.grad_fn, inner.grad_fn):
            if node is not None:
                self._seen_nodes.add(node._sequence_nr())

    def _is_traced(self, tensor: Tensor) -> bool:
        # An autograd function that passes its input through returns a view of it.
        return tensor in self._traced or (tensor._base is not None and tensor._base in self._traced)

    def _is_seen(self, node: Any) -> bool:
        number = node._sequence_nr()
        return number in self._seen_nodes or number < self._first_node

    def _behind(self, node: Any) -> tuple[list[torch.Size], bool]:
        """The shapes of the activations that went into the unseen nodes that end in this one, and
        whether any of those nodes is more than entrywise arithmetic, as TorchScript's may not be.
        """
        inputs: dict[tuple[Any, int], torch.Size] = {}
        unseen, queue = {node}, [node]
        while queue:
            for earlier, index in queue.pop().next_functions:
                if earlier is None or earlier in unseen or hasattr(earlier, "variable"):
                    continue
                if self._is_seen(earlier):
                    inputs[earlier, index] = torch.Size(earlier._input_metadata[index].shape)
                else:
                    unseen.add(earlier)
                    queue.append(earlier)
        may_hide = any(
            isinstance(one, BackwardCFunction) or _MAY_HIDE_A_SUM.search(one.name())
            for one in unseen
        )
        return list(inputs.values()), may_hide

    def _report(self, call: Call) -> None:
        self._found[call] = None

    def explain(self, call: Call) -> None:
        """What this call computes has been found out in another way."""
        self._found.pop(call, None)

    def finish_forward(self) -> None:
        for call in self._found:
            self._state.collector.add(Key("opaque", call.name, call.index), 1.0)


def _is_custom(operation: Operation) -> bool:
    """An extension's operator is seen as one call, with nothing of what it computes."""
    function = operation.function
    if isinstance(function, torch._ops.HigherOrderOperator):
        return operation.name != "flex_attention"
    if not isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return False
    packet: Any = getattr(function, "overloadpacket", function)
    is_known = packet._qualified_op_name.partition("::")[0] in _KNOWN_NAMESPACES
    return not is_known and operation.name != "grouped_mm"


def _can_hide_attention(inputs: list[torch.Size], outputs: list[Tensor]) -> bool:
    """Not so a fused loss, nor a fused norm or activation, whose gain the sizes around it show."""
    sizes = [shape.numel() for shape in inputs if len(shape) > 1]
    largest = max((output.numel() for output in outputs if output.ndim > 1), default=0)
    return bool(largest and sizes) and (len(sizes) > 1 or sizes[0] > largest)
