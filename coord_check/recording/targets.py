"""Comparing a model's logits with and without targets, where it computes its own loss.

Such a ``forward`` has two branches, and a multiplier in only one of them trains well and then
generates from logits of the wrong scale.
"""

from __future__ import annotations

import inspect
import re
from typing import Any

from torch import Size, Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..._base.tensors import activations
from .operations import Operation, is_loss
from .reductions import Pending, Reducer
from .sampling import values_of

_TARGET = re.compile("label|target|^y$", re.IGNORECASE)
_PROBABILITIES = ("softmax", "log_softmax", "sigmoid")


class TargetFreeCall(TorchFunctionMode):
    """Watches a call with targets for the logits that its loss gets, then repeats it without."""

    def __init__(self, model: nn.Module, call: inspect.BoundArguments, reducer: Reducer) -> None:
        super().__init__()
        self._model, self._call, self._reducer = model, call, reducer
        self._losses: list[tuple[Size, Pending]] = []
        self._logits_of = WeakIdKeyDictionary()

    @classmethod
    def of(
        cls, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], reducer: Reducer
    ) -> TargetFreeCall | None:
        """None unless the call has an optional argument that is named as a target."""
        try:
            call = inspect.signature(model.forward).bind(*args, **kwargs)
        except (TypeError, ValueError):
            return None
        optional = [n for n in call.arguments if call.signature.parameters[n].default is None]
        targets = [n for n in optional if _TARGET.search(n) and call.arguments[n] is not None]
        call.arguments.update(dict.fromkeys(targets))
        return cls(model, call, reducer) if targets else None

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        operation = Operation(function, args, kwargs or {})
        is_watched = is_loss(operation.name) or operation.name in _PROBABILITIES
        if not is_watched or not operation.tensors or not operation.tensors[0].numel():
            return operation.run()
        logits = operation.tensors[0]
        size = self._size(logits)
        output = operation.run()
        if is_loss(operation.name):
            self._losses.append((logits.shape, size))
        if operation.name in _PROBABILITIES:
            self._logits_of[output] = size
        return output

    def ratio(self) -> Pending | None:
        """The size of the logits without targets, over that of the logits in the loss."""
        if not self._losses:
            return None
        shape, in_loss = max(self._losses, key=lambda loss: loss[0].numel())  # Not a router's.
        try:
            with self:
                output = self._model(*self._call.args, **self._call.kwargs)
        except (TypeError, ValueError, AttributeError, AssertionError):
            return None  # The targets only look optional.
        for _, tensor in activations(output, ""):
            if tensor.ndim and (tensor.shape[-1] in shape[1:] or tensor.numel() == shape.numel()):
                return self._size(tensor).over(in_loss, otherwise=1.0)
        return None

    def _size(self, tensor: Tensor) -> Pending:
        """For probabilities, the size of the logits that they came from."""
        return self._logits_of.get(tensor) or self._reducer.now(values_of(tensor))
