"""Standing between a model and torch, so that each operation can be seen, and run differently."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._base.names import unwrapped
from ..recording.operations import Operation
from ..recording.tracer import MULTI_HEAD_ATTENTION

KERNEL = "kernel"
"""The name given to a custom ``autograd.Function``, which is taken as one operation."""

_PATCHING = threading.RLock()


class Site(NamedTuple):
    """An operation's place in a forward pass, which is the same at every width."""

    module: str
    operation: str
    operands: int
    number: int
    call: int

    @property
    def in_any_call(self) -> Site:
        return self._replace(call=0)


class Handler:
    """What is done during a forward pass. This one changes nothing."""

    def run(self, site: Site, operation: Operation) -> Any:
        return operation.run()

    def leave(self, module: str, output: Any, is_model: bool) -> None:
        """A module has returned."""


class Interceptor(TorchFunctionMode):
    """Gives a model's operations to ``handler``, if there is one. Dropout is switched off."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.handler: Handler | None = None
        self.before_forward: Callable[[nn.Module, Any, Any], None] | None = None
        self.dropout: dict[str, float] = {}
        """By module, the probability that was switched off."""
        self._model = model
        self._stack: list[tuple[nn.Module, str, int, Counter[Any]]] = []
        self._calls: Counter[str] = Counter()
        self._names: dict[int, tuple[Tensor, str]] = {}
        self._in_forward = ExitStack()
        self._is_handling = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for path, module in self._model.named_modules():
                if isinstance(module, torch.jit.RecursiveScriptModule):
                    continue
                if isinstance(module, nn.RNNBase):  # Its dropout is inside the kernel.
                    hooks.callback(setattr, module, "dropout", module.dropout)
                    module.dropout = 0.0
                enter = partial(self._enter, unwrapped(path))
                hook = module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                hooks.callback(hook.remove)
                hooks.callback(module.register_forward_hook(self._leave, always_call=True).remove)
            hooks.callback(self._in_forward.close)
            yield

    def parameter_name(self, tensor: Tensor) -> str | None:
        """FSDP puts other tensors in the parameters' places while their module runs."""
        if not isinstance(tensor, nn.Parameter):
            return None
        if id(tensor) not in self._names:
            self._names |= {id(p): (p, name) for name, p in named_parameters(self._model).items()}
        return self._names.get(id(tensor), (tensor, None))[1]

    def spelling(self, name: str) -> str:
        """A tied parameter's name in the module that is running."""
        module, path, *_ = self._stack[-1]
        for key, parameter in module._parameters.items():
            if parameter is not None and self.parameter_name(parameter) == name:
                return f"{path}.{key}" if path else key
        return name

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._stack:
            if self.before_forward:
                self.before_forward(module, args, kwargs)
            if self.handler is None:
                return
            self._calls.clear()
            self._in_forward.enter_context(self._kernels_as_operations())
            self._in_forward.enter_context(self)
        self._stack.append((module, name, self._calls[name], Counter()))
        self._calls[name] += 1

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._stack or self._stack[-1][0] is not module or self.handler is None:
            return
        name = self._stack.pop()[1]
        if not self._stack:
            self._in_forward.close()
        if output is not None:
            with torch._C.DisableTorchFunction():
                self.handler.leave(name, output, is_model=not self._stack)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.multi_head_attention_forward and not self._is_handling:
            with self:
                return MULTI_HEAD_ATTENTION(*args, **kwargs)
        return self._handle(Operation(function, args, kwargs))

    def _handle(self, operation: Operation) -> Any:
        if self._is_handling or not operation.tensors or self.handler is None:
            return operation.run()
        if "dropout" in operation.name and operation.name != "native_dropout":
            self.dropout.setdefault(self._stack[-1][1], operation.argument(1, "p", 0.5))
            return operation.tensors[0]
        if operation.name == "scaled_dot_product_attention":
            args = operation.args
            operation.args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            operation.kwargs.pop("dropout_p", None)
        operation.in_place |= bool(operation.kwargs.get("inplace"))
        _, module, call, counts = self._stack[-1]
        kind = (operation.name, len(operation.tensors))
        counts[kind] += 1
        self._is_handling = True
        try:
            return self.handler.run(Site(module, *kind, counts[kind], call), operation)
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

            torch.autograd.Function.apply = classmethod(apply)  # type: ignore[method-assign, assignment]
            try:
                yield
            finally:
                torch.autograd.Function.apply = original  # type: ignore[method-assign]


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {unwrapped(name): parameter for name, parameter in model.named_parameters()}


def replaced(operation: Operation, operands: Mapping[int, Tensor]) -> Operation:
    """The operation with other tensors at these positions among its own."""
    if not operands:
        return operation
    positions = iter(range(len(operation.tensors)))

    def swap(value: Any, is_nested: bool = False) -> Any:
        if type(value) in (tuple, list) and not is_nested:
            return type(value)(swap(item, True) for item in value)
        return operands.get(next(positions), value) if isinstance(value, Tensor) else value

    args = tuple(map(swap, operation.args))
    other = Operation(operation.function, args, {k: swap(v) for k, v in operation.kwargs.items()})
    other.name, other.in_place = operation.name, operation.in_place
    return other


def floats(output: Any) -> list[Tensor]:
    """The real or complex tensors that an operation returned."""
    values = output if isinstance(output, tuple | list) else (output,)
    return [
        v for v in values if isinstance(v, Tensor) and (v.is_floating_point() or v.is_complex())
    ]
