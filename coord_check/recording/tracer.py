"""Watching a forward pass operation by operation, for what module hooks cannot see."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..._base.isolation import unseen_by_checkpointing
from .attention import AttentionLogits
from .layers import meets_data, summed_product
from .multipliers import MultiplierTracker, Source
from .opaque import OpaqueKernels
from .operations import Operation, Replay, names, results
from .parameters import Parameters
from .rows import Key
from .state import Call, State
from .updates import Operands, Updates

_QUESTIONS = names("device dim dtype is_contiguous is_nested ndim numel requires_grad shape size")
_UNVERSIONED_WRITES = names("data data_ptr set")


def _opened(function: Any) -> Callable[..., Any]:
    """The function without its hand-over to modes, so that the operations inside it are seen."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    opened = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)
    opened.__kwdefaults__ = function.__kwdefaults__
    return opened


MULTI_HEAD_ATTENTION = _opened(F.multi_head_attention_forward)


class Tracer(TorchFunctionMode):
    """Runs every operation, and shows it to the multipliers, updates and attention."""

    def __init__(self, state: State, parameters: Parameters) -> None:
        super().__init__()
        self._state = state
        self._parameters = parameters
        self._multipliers = MultiplierTracker()
        self._updates = Updates(state, parameters, self._multipliers)
        self._attention = AttentionLogits(state, self._multipliers)
        self._opaque: OpaqueKernels | None = None
        self._outputs: list[tuple[Key, Source]] = []
        self._held: tuple[Operation, Operands, Replay | None, Tensor] | None = None
        """A product of a weight and data, until the next operation shows whether it is summed."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is F.multi_head_attention_forward:
            with self:
                return MULTI_HEAD_ATTENTION(*args, **(kwargs or {}))
        operation = Operation(function, args, kwargs or {})
        if operation.name in _QUESTIONS or not operation.tensors or self._state.failure:
            return operation.run()
        if self._held and (output := self._summed(operation)) is not None:
            return output
        return self._run(operation)

    def _run(self, operation: Operation) -> Any:
        prepared = self._measuring(self._before, operation)
        output = operation.run()
        if prepared:
            self._measuring(self._after, operation, output, *prepared)
        return output

    def _measuring(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            with unseen_by_checkpointing():
                return function(*args)
        except Exception as error:
            return self._state.fail(error)

    def _before(self, operation: Operation) -> tuple[Operands, Replay | None]:
        self._release()
        if operation.name in _UNVERSIONED_WRITES:
            self._state.forget_snapshots()
        operands = self._updates.operands(operation)
        if self._opaque:
            self._opaque.check(operation.tensors)
        return operands, self._replay(operation) if operands else None

    def _after(
        self, operation: Operation, output: Any, operands: Operands, replay: Replay | None
    ) -> None:
        if self._opaque:
            self._opaque.follow(operation, output, operands)
        if not results(output):
            return
        self._multipliers.follow(operation, output, operands)
        if self._may_be_summed(operation, operands):
            self._held = (operation, operands, replay, output)
            return
        builds_graph = torch.is_grad_enabled()
        with torch.no_grad():
            if operands:
                self._updates.observe(operation, operands, replay, output)
            else:
                self._attention.observe(operation, output, builds_graph)

    def _replay(self, operation: Operation) -> Replay | None:
        return None if self._state.at_init else Replay(operation, self._updates.buffers)

    def _may_be_summed(self, operation: Operation, operands: Operands) -> bool:
        is_product = operation.name == "mul" and len(operation.tensors) == 2
        is_product = is_product and len(operands) == 1 and not operation.in_place
        return is_product and meets_data(operation, operands, self._updates.buffers)

    def _summed(self, total: Operation) -> Tensor | None:
        """If the operation completes ``(x * W).sum(axis)``, run it and measure a matrix product."""
        product, operands, _, entries = self._held  # type: ignore[misc]
        left, right = product.tensors
        if total.tensors[0] is not entries or not (einsum := summed_product(left, right, total)):
            return None
        self._held = None
        output = torch.sum(*total.args, **total.kwargs)
        if self._opaque:
            self._opaque.follow(total, output, ())
        with torch.no_grad():
            self._measuring(self._updates.observe, einsum, operands, self._replay(einsum), output)
        if total.name == "sum":
            return output
        # A mean is taken as the sum and then a division, which is the layer's multiplier.
        return self._run(Operation(torch.div, (output, entries.numel() / output.numel()), {}))

    def _release(self) -> None:
        if held := self._held:
            self._held = None
            with torch.no_grad():
                self._updates.observe(*held)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hide the recorder's own arithmetic, and keep its failures from a watched run."""
        with torch._C.DisableTorchFunction(), unseen_by_checkpointing():
            try:
                yield
            except Exception as error:
                self._state.fail(error)

    def begin_forward(self, model: nn.Module, inputs: Any) -> None:
        self._held = None
        self._updates.buffers = {id(buffer) for buffer in model.buffers()}
        if self._state.at_init:
            tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
            self._opaque = OpaqueKernels(self._state, tensors)
        else:
            with torch.no_grad():
                self._parameters.prepare_changes()

    def before_enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Settle what belongs to the running module, before another one starts."""
        self._release()
        if self._opaque and self._state.stack:
            self._opaque.check(results(args))
        self._parameters.refresh(module)

    def before_leave(self, outputs: list[tuple[str, Tensor]]) -> None:
        self._release()
        if self._opaque:
            self._opaque.check(tensor for _, tensor in outputs)

    def leave(self, call: Call, outputs: list[tuple[str, Tensor]]) -> None:
        self._updates.leave(call, [tensor for _, tensor in outputs])
        for name, tensor in outputs if self._state.at_init else ():
            self._outputs.append((Key("multiplier", name, call.index), source := Source()))
            self._multipliers.mark(tensor, source)

    def finish_forward(self) -> None:
        self._updates.finish_forward()
        self._attention.finish_forward()
        for key, source in self._outputs:
            self._state.collector.add(key, source.multiplier)
        self._outputs, self._opaque = [], None
        self._state.forget_snapshots()
        self._multipliers.clear()
