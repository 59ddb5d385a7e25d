"""Watch one forward pass, to learn what a model's structure does not show.

A raw ``(n, width)`` parameter may be a position table or a router, and an embedding may double as
the readout with no module to say so. Only the use of a tensor tells.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# For each product, where its two operands start among the arguments.
_PRODUCTS = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "_grouped_mm", "grouped_mm_fallback"], 0),
    **dict.fromkeys(["addmm", "baddbmm", "addmv"], 1),
}


class Use(NamedTuple):
    """A tensor met an activation in ``module``, and was summed over ``fan_in`` (often no axis)."""

    module: str
    fan_in: frozenset[int]


class Sdpa(NamedTuple):
    """A call of ``scaled_dot_product_attention``."""

    head_size: int
    scale: float | None


@dataclass
class Trace:
    """``after_attention``: for each tensor, the modules that had attended before its first use."""

    uses: dict[str, set[Use]] = field(default_factory=lambda: defaultdict(set))
    sdpa: dict[str, Sdpa] = field(default_factory=dict)
    after_attention: dict[str, frozenset[str]] = field(default_factory=dict)


def trace(model: nn.Module, example: Any) -> Trace:
    result, running = Trace(), [""]
    with (
        watch_modules(model, lambda name, _: running.append(name), lambda *_: running.pop()),
        _SdpaCalls(result, running),
        _ParameterUses(result, running, model, example),
    ):
        call(model, example)
    return result


def call(model: nn.Module, example: Any) -> Any:
    """A dict is keyword arguments, a tuple positional ones, and anything else the only one."""
    with torch.no_grad():
        if isinstance(example, Mapping):
            return model(**example)
        return model(*example) if isinstance(example, tuple) else model(example)


def tensors_in(value: Any) -> list[Tensor]:
    leaves = tree_leaves(dict(value) if isinstance(value, Mapping) else value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


@contextmanager
def watch_modules(
    model: nn.Module, enter: Callable[[str, Any], object], leave: Callable[[str, Any], object]
) -> Iterator[None]:
    """Call ``enter(name, arguments)`` and ``leave(name, output)`` around every module."""

    def before(name: str, _module: nn.Module, args: tuple, kwargs: dict) -> None:
        enter(name, (args, kwargs))

    def after(name: str, _module: nn.Module, _args: tuple, output: Any) -> None:
        leave(name, output)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(
                module.register_forward_pre_hook(partial(before, name), with_kwargs=True)
            )
            hooks.enter_context(module.register_forward_hook(partial(after, name)))
        yield


class _SdpaCalls(TorchFunctionMode):
    def __init__(self, result: Trace, running: list[str]) -> None:
        super().__init__()
        self.result, self.running = result, running

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            query = args[0] if args else kwargs["query"]
            self.result.sdpa[self.running[-1]] = Sdpa(query.shape[-1], kwargs.get("scale"))
        return func(*args, **kwargs)


class _Origin(NamedTuple):
    """Memory that holds a parameter or a copy. A view's strides show which axes it runs along."""

    name: str
    axes_by_stride: dict[int, frozenset[int]]

    def axes(self, view: Tensor, dim: int) -> frozenset[int]:
        stride, size = view.stride(dim), view.size(dim)
        if size == 1 or stride == 0:
            return frozenset()
        start = max((own for own in self.axes_by_stride if own <= stride), default=stride)
        spanned = [
            axes for own, axes in self.axes_by_stride.items() if start <= own < stride * size
        ]
        return frozenset().union(*spanned)


def _origin(name: str, tensor: Tensor, axes: list[frozenset[int]]) -> _Origin:
    dims = zip(tensor.shape, tensor.stride(), axes, strict=True)
    return _Origin(name, {stride: own for size, stride, own in dims if size > 1})


class _ParameterUses(TorchDispatchMode):
    """Follows each parameter through views and copies, up to where it meets an activation."""

    def __init__(self, result: Trace, running: list[str], model: nn.Module, example: Any) -> None:
        super().__init__()
        self.result, self.running = result, running
        self.attended: frozenset[str] = frozenset()
        self.activations = WeakSet(tensor.untyped_storage() for tensor in tensors_in(example))
        self.origins: WeakKeyDictionary[UntypedStorage, _Origin] = WeakKeyDictionary()
        for name, tensor in model.named_parameters():
            axes = [frozenset({axis}) for axis in range(tensor.ndim)]
            self.origins[tensor.untyped_storage()] = _origin(name, tensor, axes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        op, inputs = func.overloadpacket.__name__, tensors_in((args, kwargs))
        if "softmax" in op or "attention" in op:
            self.attended |= set(self.running)
        active = [tensor for tensor in inputs if tensor.untyped_storage() in self.activations]
        weights = [tensor for tensor in inputs if tensor.untyped_storage() in self.origins]
        # Picking experts by index yields weights still, though the index came from the data.
        if weights and (not active or (op == "index" and weights[0].ndim > 2)):
            if op not in _PRODUCTS:
                self._follow(weights[0], output)
        elif active:
            for weight in weights:
                origin = self.origins[weight.untyped_storage()]
                axes = (origin.axes(weight, dim) for dim in _summed_dims(op, args, weight))
                self.result.uses[origin.name].add(Use(self.running[-1], frozenset().union(*axes)))
                self.result.after_attention.setdefault(origin.name, self.attended)
            for tensor in tensors_in(output):
                self.activations.add(tensor.untyped_storage())
                self.origins.pop(tensor.untyped_storage(), None)
        return output

    def _follow(self, weight: Tensor, output: Any) -> None:
        origin = self.origins[weight.untyped_storage()]
        for copy in tensors_in(output)[:1]:
            if copy.ndim == weight.ndim and copy.untyped_storage() not in self.origins:
                axes = [origin.axes(weight, dim) for dim in range(weight.ndim)]
                self.origins[copy.untyped_storage()] = _origin(origin.name, copy, axes)


def _summed_dims(op: str, args: tuple, weight: Tensor) -> list[int]:
    if op == "convolution" and weight is args[1]:
        transposed = args[6]
        return [0 if transposed else 1, *range(2, weight.ndim)]
    if op in _PRODUCTS:
        left, right = args[_PRODUCTS[op] :][:2]
        if weight is left:
            return [-1]
        if weight is right:
            return [-2 if weight.ndim > 1 else -1]
    return []
