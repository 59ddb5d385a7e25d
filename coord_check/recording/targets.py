"""Comparing a model's logits with and without targets, where it computes its own loss.

Such a ``forward`` has two branches, and a multiplier in only one of them trains well and then
generates from logits of the wrong scale.
"""

from __future__ import annotations

import inspect
import re
from typing import Any

from torch import Size, Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._base.tensors import activations
from ..tracing.graph import Node
from ..tracing.interceptor import Interceptor, Pass
from ..tracing.operations import Operation, is_loss
from .output_pass import OutputPass
from .plan import RecordingPlan
from .reductions import Pending, Reducer
from .rows import Key
from .sampling import values_of
from .state import State

_TARGET = re.compile("label|target|^y$", re.IGNORECASE)
_PROBABILITIES = ("softmax", "log_softmax", "sigmoid")


def without_targets(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> inspect.BoundArguments | None:
    """The call without its optional arguments that are named as targets, if it has any."""
    try:
        call = inspect.signature(model.forward).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return None
    optional = [n for n in call.arguments if call.signature.parameters[n].default is None]
    targets = [n for n in optional if _TARGET.search(n) and call.arguments[n] is not None]
    call.arguments.update(dict.fromkeys(targets))
    return call if targets else None


class TargetsPass(OutputPass):
    """Records a call in eval mode, and then repeats it without its targets."""

    sees_operations = True

    def __init__(
        self,
        state: State,
        plan: RecordingPlan,
        interceptor: Interceptor,
        call: inspect.BoundArguments,
    ) -> None:
        super().__init__(state, plan, "eval_activation")
        self._interceptor, self._call = interceptor, call
        self._logits = _Logits(state.collector.reducer)

    def run(self, node: Node, operation: Operation) -> Any:
        return self._logits.run(node, operation)

    def finish(self) -> None:
        if not self._logits.in_losses:
            return
        # The largest, and so not a router's.
        shape, in_loss = max(self._logits.in_losses, key=lambda loss: loss[0].numel())
        try:
            with self._interceptor.under(self._logits):
                output = self._interceptor.model(*self._call.args, **self._call.kwargs)
        except (TypeError, ValueError, AttributeError, AssertionError):
            return  # The targets only look optional.
        for _, tensor in activations(output, ""):
            if tensor.ndim and (tensor.shape[-1] in shape[1:] or tensor.numel() == shape.numel()):
                ratio = self._logits.size(tensor).over(in_loss, otherwise=1.0)
                self._state.collector.add(Key("without_targets", ""), ratio)
                return


class _Logits(Pass):
    """Finds the shapes and the sizes of the logits that go into losses."""

    def __init__(self, reducer: Reducer) -> None:
        self.in_losses: list[tuple[Size, Pending]] = []
        self._reducer, self._logits_of = reducer, WeakIdKeyDictionary()

    def run(self, node: Node, operation: Operation) -> Any:
        is_watched = is_loss(operation.name) or operation.name in _PROBABILITIES
        if not is_watched or not operation.tensors[0].numel():
            return operation.run()
        logits = operation.tensors[0]
        size = self.size(logits)
        output = operation.run()
        if is_loss(operation.name):
            self.in_losses.append((logits.shape, size))
        if operation.name in _PROBABILITIES:
            self._logits_of[output] = size
        return output

    def size(self, tensor: Tensor) -> Pending:
        """For probabilities, the size of the logits that they came from."""
        return self._logits_of.get(tensor) or self._reducer.now(values_of(tensor))
