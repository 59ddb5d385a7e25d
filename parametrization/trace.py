"""Record one forward pass, to learn what a model's structure does not show.

A raw ``(n, width)`` parameter may be a position table or a router, and an embedding may double as
the readout with no module to say so. Only the use of a tensor tells. The trace is a list of events
that holds no tensor; roles, attention scales and residual branches are all read from it.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from .._base.applying.multipliers import is_flex
from .._base.isolation import eager


class Value(NamedTuple):
    """A tensor at one moment. Its views have the same ``storage``.

    ``stride`` is in bytes, which a complex view of real numbers leaves as they are.
    """

    storage: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Event(NamedTuple):
    """An ATen operator, or "enter" or "leave" for a module, or "sdpa" with its scale in ``args``.

    Attributes:
        running: The names of the modules that are running, the innermost last.
        args: The positional arguments, with a ``Value`` for each tensor. A constant factor is a
            number, even where the model keeps it in a tensor. Those of "baddbmm" end in its alpha.
    """

    op: str
    running: tuple[str, ...]
    inputs: list[Value]
    outputs: list[Value]
    args: tuple = ()
    is_view: bool = False

    @property
    def module(self) -> str:
        return self.running[-1]

    @property
    def attends(self) -> bool:
        return "softmax" in self.op or "attention" in self.op


class Trace(NamedTuple):
    inputs: list[Value]
    parameters: dict[str, Value]
    events: list[Event]


def trace(model: nn.Module, example: Any) -> Trace:
    tracer = _Tracer(model, example)
    with ExitStack() as hooks, eager(), _SdpaCalls(tracer), tracer:
        for name, module in model.named_modules():
            enter = partial(tracer.enter, name)
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(tracer.leave))
        call(model, example)
    return tracer.trace


def call(model: nn.Module, example: Any) -> Any:
    """A dict is keyword arguments, a tuple positional ones, and anything else the only one."""
    with torch.no_grad():
        if isinstance(example, Mapping):
            return model(**example)
        return model(*example) if isinstance(example, tuple) else model(example)


def scaling_of(event: Event) -> tuple[Value | None, float | None]:
    """The tensor and the constant that multiplies it, if that is what happened."""
    if event.op not in ("mul", "div"):
        return None, None
    tensor, number = event.args[:2]
    if event.op == "mul" and isinstance(number, Value):
        tensor, number = number, tensor
    if not (isinstance(tensor, Value) and isinstance(number, int | float) and number):
        return None, None
    return tensor, abs(number) ** (1 if event.op == "mul" else -1)


def tensors_in(value: Any) -> list[Tensor]:
    leaves = tree_leaves(dict(value) if isinstance(value, Mapping) else value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


class _Tracer(TorchDispatchMode):
    def __init__(self, model: nn.Module, example: Any) -> None:
        super().__init__()
        self.running: tuple[str, ...] = ("",)
        self._storages: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._count = itertools.count()
        parameters = {name: self._values(own)[0] for name, own in model.named_parameters()}
        self.trace = Trace(self._values(example), parameters, [])
        self._variable = {own.storage for own in (*self.trace.inputs, *parameters.values())}

    def enter(self, name: str, _module: nn.Module, args: tuple, kwargs: dict) -> None:
        self.running += (name,)
        self.record("enter", (args, kwargs))

    def leave(self, _module: nn.Module, _args: tuple, output: Any) -> None:
        self.record("leave", (), output)
        self.running = self.running[:-1]

    def record(self, op: str, inputs: Any, outputs: Any = (), **details: Any) -> Event:
        event = Event(op, self.running, self._values(inputs), self._values(outputs), **details)
        self.trace.events.append(event)
        return event

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = func.overloadpacket.__name__.rstrip("_")
        given = tuple(self._argument(op, argument) for argument in args)
        if op == "baddbmm":
            given += ((kwargs or {}).get("alpha", 1),)
        output = func(*args, **(kwargs or {}))
        self.record_operator(op, (args, kwargs), output, args=given, is_view=func.is_view)
        return output

    def record_operator(self, op: str, inputs: Any, outputs: Any, **details: Any) -> None:
        event = self.record(op, inputs, outputs, **details)
        if any(value.storage in self._variable for value in event.inputs):
            self._variable.update(value.storage for value in event.outputs)

    def _argument(self, op: str, argument: Any) -> Any:
        if not (values := self._values(argument)):
            return argument
        is_constant = isinstance(argument, Tensor) and values[0].storage not in self._variable
        is_factor = op in ("mul", "div") and is_constant and argument.numel() == 1
        return abs(argument.item()) if is_factor else values[0]

    def _values(self, tensors: Any) -> list[Value]:
        return [
            Value(
                self._storages.setdefault(tensor.untyped_storage(), next(self._count)),
                tuple(tensor.shape),
                tuple(step * tensor.element_size() for step in tensor.stride()),
            )
            for tensor in tensors_in(tensors)
        ]


class _SdpaCalls(TorchFunctionMode):
    """Below this level, a call may have been taken apart into matrix products."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            operands = [*args[:2], *(kwargs[name] for name in ("query", "key")[len(args) :])]
            self.tracer.record("sdpa", operands, args=(kwargs.get("scale"),))
        elif is_flex(func, args):  # It does not run under a dispatch mode.
            self.tracer.record("sdpa", args[:2], args=(args[5],))
            with _disable_current_modes():
                output = func(*args, **kwargs)
            self.tracer.record_operator("flex_attention", args[:3], output[0])
            return output
        return func(*args, **kwargs)
