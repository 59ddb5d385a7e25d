"""The pass that also follows each operation, for what module hooks cannot see."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..._base.isolation import unseen_by_checkpointing
from ..tracing.graph import Call, Node
from ..tracing.interceptor import Interceptor
from ..tracing.layers import summed_product
from ..tracing.operations import Operation, results
from .attention import AttentionLogits
from .choices import Choices
from .linear_kernels import LinearKernels
from .multipliers import MultiplierTracker, Source
from .opaque import OpaqueKernels
from .output_pass import OutputPass
from .parameters import Parameters
from .plan import RecordingPlan
from .replay import Replay
from .rows import Key
from .state import State
from .updates import Operands, Updates

_UNVERSIONED_WRITES = ("data", "data_ptr", "set")


class _Held(NamedTuple):
    """A product of a weight and data, until the next operation shows whether it is summed."""

    node: Node
    operation: Operation
    operands: Operands
    replay: Replay | None
    output: Tensor


class OperationPass(OutputPass):
    """Shows every operation to the multipliers, the updates and the attention."""

    sees_operations = True

    def __init__(
        self, state: State, plan: RecordingPlan, parameters: Parameters, interceptor: Interceptor
    ) -> None:
        super().__init__(state, plan, "activation")
        self._parameters, self._interceptor = parameters, interceptor
        self._multipliers = MultiplierTracker()
        self._updates = Updates(state, parameters, self._multipliers)
        self._attention = AttentionLogits(state, self._multipliers)
        self._linear_kernels = LinearKernels()
        self._opaque: OpaqueKernels | None = None
        self._sources: list[tuple[Key, Source]] = []
        self._held: _Held | None = None
        self._choices = Choices(state)

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().begin(args, kwargs)
        self._held, self._choices = None, Choices(self._state)
        if self._state.at_init:
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            self._opaque = OpaqueKernels(self._state, tensors)
        else:
            with torch.no_grad():
                self._parameters.prepare_changes()

    def enter(self, call: Call, args: tuple[Any, ...]) -> None:
        self._measuring(self._enter, call, args)

    def run(self, node: Node, operation: Operation) -> Any:
        if self._held and (output := self._summed(operation)) is not None:
            return output
        prepared = self._measuring(self._before, node, operation)
        output = operation.run()
        if prepared:
            self._measuring(self._after, node, operation, output, *prepared)
        return output

    def run_unread(self, operation: Operation) -> Any:
        if operation.name in _UNVERSIONED_WRITES:
            self._state.forget_snapshots()
        return operation.run()

    def leave(self, call: Call, output: Any) -> None:
        with torch.no_grad():
            self._measuring(self._leave, call, self._outputs(call, output))

    def finish(self) -> None:
        with torch.no_grad():
            self._measuring(self._updates.finish_forward)
        self._attention.finish_forward()
        if self._opaque:
            self._opaque.finish_forward()
        for key, source in self._sources:
            self._state.collector.add(key, source.multiplier)
        self._sources, self._opaque = [], None
        self._state.forget_snapshots()
        self._multipliers.clear()

    def _measuring(self, function: Callable[..., Any], *args: Any) -> Any:
        if self._state.failure:
            return None
        try:
            with unseen_by_checkpointing():
                return function(*args)
        except Exception as error:
            return self._state.fail(error)

    def _enter(self, call: Call, args: tuple[Any, ...]) -> None:
        self._release()
        if self._opaque and len(self._state.stack) > 1:
            self._opaque.check(results(args), self._state.stack[-2])
        self._linear_kernels.enter(call, args)
        super().enter(call, args)

    def _before(self, node: Node, operation: Operation) -> tuple[Operands, Replay | None]:
        self._release()
        if operation.name in _UNVERSIONED_WRITES:
            self._state.forget_snapshots()
        self._choices.observe(node, operation)
        operands = self._updates.operands(node, operation)
        if self._opaque:
            self._opaque.check(operation.tensors, self._state.stack[-1])
        return operands, self._replay(operation) if operands else None

    def _after(
        self,
        node: Node,
        operation: Operation,
        output: Any,
        operands: Operands,
        replay: Replay | None,
    ) -> None:
        if self._opaque:
            self._opaque.follow(operation, output, operands)
        if not results(output):
            return
        self._multipliers.follow(operation, output, operands)
        is_product = operation.name == "mul" and len(operation.tensors) == 2
        if is_product and len(node.uses) == 1 and not operation.in_place:
            self._held = _Held(node, operation, operands, replay, output)
            return
        builds_graph = torch.is_grad_enabled()
        with torch.no_grad():
            if operands:
                self._updates.observe(node, operation, operands, replay, output)
            else:
                self._attention.observe(operation, output, builds_graph)

    def _replay(self, operation: Operation) -> Replay | None:
        return None if self._state.at_init else Replay(operation, self._interceptor.trace.buffers)

    def _summed(self, total: Operation) -> Tensor | None:
        """If the operation completes ``(x * W).sum(axis)``, run it and measure a matrix product."""
        node, product, operands, _, entries = self._held  # type: ignore[misc]
        left, right = product.tensors
        if total.tensors[0] is not entries or not (einsum := summed_product(left, right, total)):
            return None
        self._held = None
        output = torch.sum(*total.args, **total.kwargs)
        if self._opaque:
            self._opaque.follow(total, output, ())
        with torch.no_grad():
            replay = self._replay(einsum)
            self._measuring(self._updates.observe, node, einsum, operands, replay, output)
        if total.name == "sum":
            return output
        # A mean is taken as the sum and then a division, which is the layer's multiplier.
        division = Operation(torch.div, (output, entries.numel() / output.numel()), {})
        return self.run(Node(node.site, node.results), division)

    def _release(self) -> None:
        if held := self._held:
            self._held = None
            with torch.no_grad():
                self._updates.observe(*held)

    def _leave(self, call: Call, outputs: list[tuple[str, Tensor]]) -> None:
        self._release()
        tensors = [tensor for _, tensor in outputs]
        if self._opaque:
            self._opaque.check(tensors, call)
        if product := self._linear_kernels.leave(call, tensors, self._updates.used_in(call)):
            node = self._interceptor.trace.node(call, product)
            operands = self._updates.operands(node, product)
            self._updates.observe(node, product, operands, self._replay(product), tensors[0])
            if self._opaque:
                self._opaque.explain(call)
        self._updates.leave(call, tensors)
        self._choices.leave(call, tensors)
        if self._state.at_init:
            for name, tensor in outputs:
                self._sources.append((Key("multiplier", name, call.index), source := Source()))
                self._multipliers.mark(tensor, source)
        self._record(call, outputs)

    def _record_output(self, key: Key, tensor: Tensor) -> None:
        state, collector = self._state, self._state.collector
        # Only here, where writes are seen, is a tensor that was measured before still the same.
        collector.add(key, state.size(tensor) if collector.is_l1(key.quantity) else tensor)
        if change := state.change((key.module, key.call), tensor):
            collector.add_difference(key._replace(quantity="change"), change)
