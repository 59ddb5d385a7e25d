"""Finding tensors in what modules and data loaders pass around."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


def activations(value: Any, name: str, marker: str = "") -> Iterator[tuple[str, Tensor]]:
    """The floating-point tensors in a value, named as mup names them: ``attn:out[0]``.

    Masks, token ids, caches, None and plain numbers are not activations, and are passed over.
    """
    if isinstance(value, Tensor):
        if (value.is_floating_point() or value.is_complex()) and value.numel():
            yield name, value
        return
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, tuple | list):
        items = enumerate(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
    for key, item in items:
        yield from activations(item, f"{name}{marker}[{key}]")


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of nested tuples, lists and mappings with ``function`` applied to each tensor."""
    return _mapped(function, value, lambda other: other)


def map_batch(function: Callable[[Tensor], Any], batch: Any) -> Any:
    """As ``map_tensors``, but objects of any other class are copied too, and keep their class."""

    def copied(value: Any) -> Any:
        try:
            with _OnDeepCopy(function):
                return copy.deepcopy(value)
        except (TypeError, copy.Error) as error:
            raise TypeError(
                f"Every width needs its own copy of a batch, and a {type(value).__name__} cannot "
                f"be copied ({error}). Pass its tensors as a tuple or a dict."
            ) from error

    return _mapped(function, batch, copied, keep_class=True)


def _mapped(
    function: Callable[[Tensor], Any],
    value: Any,
    other: Callable[[Any], Any],
    keep_class: bool = False,
) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    is_object = keep_class and isinstance(value, MutableMapping) and type(value) is not dict
    if isinstance(value, Mapping) and not is_object:
        return {key: _mapped(function, item, other, keep_class) for key, item in value.items()}
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = (_mapped(function, item, other, keep_class) for item in value)
        return getattr(value, "_make", type(value))(items)
    return other(value)


class _OnDeepCopy(TorchFunctionMode):
    """Makes ``copy.deepcopy``, which can walk any object, apply a function to its tensors."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        self._function = function

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return self._function(args[0])
        return func(*args, **(kwargs or {}))


def is_half(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() < 4


def widened(tensor: Tensor) -> Tensor:
    """The tensor in at least fp32."""
    return tensor.float() if is_half(tensor) else tensor
