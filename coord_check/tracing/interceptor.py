"""Standing between a model and torch: each module call and each operation goes to one pass."""

from __future__ import annotations

import threading
import types
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from ..._base.isolation import Uncopied, replaced
from ..._base.names import unwrapped
from .graph import Call, Node, Trace
from .names import ParameterNames, Rename
from .operations import KERNEL, Operation, reads_values

_PATCHING = threading.RLock()


def _opened(function: Any) -> Callable[..., Any]:
    """The function without its hand-over to modes, so that the operations inside it are seen."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    opened = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)
    opened.__kwdefaults__ = function.__kwdefaults__
    return opened


_MULTI_HEAD_ATTENTION = _opened(F.multi_head_attention_forward)


def is_symbolic() -> bool:
    """Whether a tracer is calling the model, as for an export, a diagram or a count of FLOPs."""
    keys = torch._C._TorchDispatchModeKey
    is_faked = any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))
    return is_faked or torch._C._is_tracing() or torch.fx._symbolic_trace.is_fx_symbolic_tracing()


class Pass:
    """An analysis of one forward pass, made while it runs. This one changes nothing.

    Attributes:
        sees_operations: Otherwise it sees only modules, and no graph is made.
        opens_kernels: Otherwise a custom ``autograd.Function`` is one operation, ``KERNEL``.
        spans_parts: If the loop calls a part of the model, all until its backward pass is one call.
    """

    sees_operations = True
    opens_kernels = True
    spans_parts = False

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The outermost call is about to be made."""

    def enter(self, call: Call, args: tuple[Any, ...]) -> None:
        """A module's ``forward`` is about to run. Its own hooks have."""

    def run(self, node: Node, operation: Operation) -> Any:
        return operation.run()

    def run_unread(self, operation: Operation) -> Any:
        """For an operation that reads no values, such as ``x.data_ptr()``, and so has no node."""
        return operation.run()

    def added(self, node: Node, operation: Operation, tensors: list[Tensor]) -> None:
        """The node has entered the graph, with these results."""

    def leave(self, call: Call, output: Any) -> None:
        """A module has returned. It is still on the stack."""

    def finish(self) -> None:
        """The outermost call is over."""


Choose = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Pass | None]
"""Gives the pass for an outermost call of the model or of a part of it, or None to leave it be."""


class Interceptor(TorchFunctionMode):
    """Its hooks exist only inside ``attached``.

    Attributes:
        stack: The modules that are running, the outermost first.
        trace: The graph of the latest forward pass.
    """

    def __init__(self, model: nn.Module, choose: Choose, rename: Rename = unwrapped) -> None:
        super().__init__()
        self.model, self._choose, self._rename = model, choose, rename
        self.names = ParameterNames(model, rename)
        self.stack: list[Call] = []
        self.trace = Trace(self.names, set())
        self._pass = Pass()
        self._skipped: nn.Module | None = None
        self._calls: Counter[str] = Counter()
        self._in_forward, self._across_parts = ExitStack(), ExitStack()
        self._is_handling = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        # A wrapper and what it wraps get the same name. The inner one comes later, and wins.
        modules = {self._rename(path): module for path, module in self.model.named_modules()}
        with ExitStack() as hooks:
            for name, module in modules.items():
                if name is None or isinstance(module, torch.jit.RecursiveScriptModule):
                    continue  # TorchScript takes no hooks.
                push = Uncopied(partial(self._push, name))
                for hook in (
                    module.register_forward_pre_hook(push, prepend=True, with_kwargs=True),
                    module.register_forward_pre_hook(Uncopied(self._enter)),
                    module.register_forward_hook(Uncopied(self._leave), always_call=True),
                ):
                    hooks.callback(hook.remove)
            hooks.callback(self.reset)
            yield

    @contextmanager
    def under(self, chosen: Pass | None) -> Iterator[None]:
        """Calls inside the block, which are our own, go to this pass."""
        with replaced(self, "_choose", lambda *_: chosen):
            yield

    def as_one_call(self, chosen: Pass, call: Call, function: Callable[[], Any]) -> None:
        """Show the pass all that the function does as this outermost call, and so in one graph."""
        self._begin(chosen, (), {})
        self.stack.append(call)
        output = None
        try:
            output = function()
        finally:
            self._leave(call.module, (), output)

    def end_parts(self) -> None:
        """End a call that spans the model's parts, if one is open."""
        self._across_parts.close()

    def reset(self) -> None:
        """Forget a forward pass that an interruption has left unfinished."""
        self.end_parts()
        self._in_forward.close()
        self.stack.clear()
        self._skipped = None

    def _push(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._skipped is not None:
            return
        if not self.stack:
            if is_symbolic() or (chosen := self._choose(module, args, kwargs)) is None:
                self._skipped = module
                return
            self._begin(chosen, args, kwargs)
            if chosen.spans_parts and module is not self.model:
                self._span_parts()
        self.stack.append(Call(module, name, self._calls[name]))
        self._calls[name] += 1

    def _begin(self, chosen: Pass, args: Any, kwargs: Any) -> None:
        self._pass = chosen
        self._calls.clear()
        if chosen.sees_operations:
            self.trace = Trace(self.names, set(map(id, self.model.buffers())))
        chosen.begin(args, kwargs)
        if not chosen.opens_kernels:
            self._in_forward.enter_context(self._kernels_as_operations())
        if chosen.sees_operations:
            self._in_forward.enter_context(self)

    def _span_parts(self) -> None:
        """A loop may call the model's parts, or ``forward`` itself, which no hook sees."""

        def ending(backward: Callable[..., Any]) -> Callable[..., Any]:
            def end_first(*args: Any, **kwargs: Any) -> Any:
                self.end_parts()
                return backward(*args, **kwargs)

            return end_first

        self.stack.append(Call(self.model, "", 0))
        self._across_parts.callback(self._leave, self.model, (), None)
        for owner in (Tensor, torch.autograd):
            self._across_parts.enter_context(replaced(owner, "backward", ending(owner.backward)))

    def _is_running(self, module: nn.Module) -> bool:
        return self._skipped is None and bool(self.stack) and self.stack[-1].module is module

    def _enter(self, module: nn.Module, args: Any) -> None:
        if self._is_running(module):
            with torch._C.DisableTorchFunction():
                self._pass.enter(self.stack[-1], args)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if module is self._skipped:
            self._skipped = None
        elif self._is_running(module):
            if len(self.stack) == 1:
                self._in_forward.close()
            with torch._C.DisableTorchFunction():
                self._pass.leave(self.stack[-1], output)
            self.stack.pop()
            if not self.stack:
                self._pass.finish()

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.multi_head_attention_forward and not self._is_handling:
            with self:
                return _MULTI_HEAD_ATTENTION(*args, **kwargs)
        return self._handle(Operation(function, args, kwargs))

    def _handle(self, operation: Operation) -> Any:
        if self._is_handling or not operation.tensors or not self.stack:
            return operation.run()
        if not reads_values(operation) or any(map(is_lazy, operation.tensors)):
            return self._pass.run_unread(operation)
        self._is_handling = True
        try:
            node = self.trace.node(self.stack[-1], operation)
            output = self._pass.run(node, operation)
            if tensors := self.trace.add(node, operation, output):
                self._pass.added(node, operation, tensors)
            return output
        finally:
            self._is_handling = False

    @contextmanager
    def _kernels_as_operations(self) -> Iterator[None]:
        """Torch shows a mode neither that a custom function is called, nor always what it does."""
        thread = threading.get_ident()
        with _PATCHING:
            original = torch.autograd.Function.__dict__["apply"]

            def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
                function = original.__get__(None, kind)
                runs_modules = any(map(callable, args))  # As activation checkpointing does.
                if threading.get_ident() != thread or runs_modules or self._is_handling:
                    return function(*args, **kwargs)
                operation = Operation(function, args, kwargs)
                operation.name = KERNEL
                return self._handle(operation)

            with replaced(torch.autograd.Function, "apply", classmethod(apply)):
                yield
