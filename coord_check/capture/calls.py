"""Hearing of a model's outermost calls, with no hook on the model and none in compiled code.

A hook would be pickled and copied with the model, and ``torch.compile`` would trace it. So
``Module.__call__`` is replaced instead, and is put back for the length of each call that is heard.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..._base.isolation import replaced
from ..._base.wrappers import is_a, is_wrapper
from ..tracing.interceptor import is_symbolic

OnCall = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None]


def is_training(module: nn.Module) -> bool:
    """Whether a call now is part of an update: no evaluation, tracing or checkpoint's replay."""
    is_forward = torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1
    return module.training and is_forward and not is_symbolic()


@contextmanager
def before_training_calls(model: nn.Module, listener: OnCall) -> Iterator[None]:
    """Call the listener before the model, or a part of it, is called from outside in training.

    A call from inside a compiled function is not heard.
    """
    _CALLS.listeners.append(entry := (model, set(map(id, model.modules())), listener))
    _CALLS.patch()
    try:
        yield
    finally:
        _CALLS.listeners.remove(entry)
        _CALLS.patch()


def made_since_last_call(inputs: Any) -> set[str]:
    """The names of the autograd nodes behind these inputs that no call that was heard has made."""
    nodes = [leaf.grad_fn for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
    found: set[Any] = set()
    while nodes:
        node: Any = nodes.pop()
        if node is not None and node not in found and node._sequence_nr() >= _CALLS.next_node:
            found.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return {node.name() for node in found}


class _Calls:
    """One patch serves all listeners, which may end in any order."""

    def __init__(self) -> None:
        self.listeners: list[tuple[nn.Module, set[int], OnCall]] = []
        self.next_node = 0
        self._patches = ExitStack()
        self._is_inside = False

    def patch(self) -> None:
        """Bring the patches in line with who is listening."""
        self._patches.close()
        if self._is_inside or not self.listeners:
            return
        # A loop may call `forward` itself.
        methods = {(type(model), "forward") for model, _, _ in self.listeners}
        for owner, name in (*methods, (nn.Module, "__call__")):
            if inspect.isfunction(method := inspect.getattr_static(owner, name)):
                self._patches.enter_context(replaced(owner, name, self._heard(method)))

    def _heard(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def heard(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._concerns(module):
                return method(module, *args, **kwargs)
            self._is_inside = True
            try:
                self.patch()
                self._tell(module, args, kwargs)
                return method(module, *args, **kwargs)
            finally:
                self._is_inside = False
                self.next_node = torch._C._autograd._get_sequence_nr()
                self.patch()

        return heard

    def _concerns(self, module: nn.Module) -> bool:
        """Another compiled module, such as a teacher, must not see the patch either."""
        is_compiled = is_a(module, "OptimizedModule") or module._compiled_call_impl is not None
        is_own = any(id(module) in parts for _, parts, _ in self.listeners)
        return not self._is_inside and (is_own or is_compiled)

    def _tell(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        while is_wrapper(module):
            module = next(module.children())
        if not is_training(module):
            return
        told: list[Any] = []
        # One listener may end itself and start another, which hears of this call too.
        while waiting := [entry for entry in self.listeners if entry not in told]:
            told.append(waiting[0])
            _, parts, listener = waiting[0]
            if id(module) in parts:
                listener(module, args, kwargs)


_CALLS = _Calls()
