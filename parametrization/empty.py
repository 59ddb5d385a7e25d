"""Build a model for its shapes alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from .._base.random_state import private_rng
from .initialization import outside_zero_init

_WEIGHT_FACTORIES = (torch.empty, torch.zeros, torch.rand, torch.randn)
_FILLS = (Tensor.normal_, Tensor.uniform_, nn.init.normal_, nn.init.kaiming_uniform_)
_LARGE = 2**24
_is_empty = ContextVar("is_empty", default=False)


@contextmanager
def empty_weights() -> Iterator[None]:
    """Inside, a model is built with its parameters on the meta device, and no random state moves.

    Under ``torch.device("meta")``, a rotary table or a mask that the model's code caches would
    have no values either, and would break the next real model. Here such tensors are real.
    """
    replaced = WeakTensorKeyDictionary()  # So that tied parameters stay tied.

    def on_meta(_module: nn.Module, _name: str, tensor: Any) -> nn.Parameter | None:
        if not _is_empty.get() or type(tensor) is not nn.Parameter or tensor.is_meta:
            return None
        if tensor not in replaced:
            replaced[tensor] = nn.Parameter(tensor.detach().to("meta"), tensor.requires_grad)
            vars(replaced[tensor]).update(vars(tensor))
        return replaced[tensor]

    hook = register_module_parameter_registration_hook(on_meta)  # type: ignore[arg-type]
    with hook, on_the_side(is_empty=True), _LargeOnMeta():
        yield


@contextmanager
def on_the_side(*, is_empty: bool = False) -> Iterator[None]:
    """Build and run a model only to look at it, on the CPU, whatever mode the caller is in."""
    token = _is_empty.set(is_empty)
    try:
        with private_rng(), outside_zero_init(), torch.device("cpu"), torch.inference_mode(False):
            yield
    finally:
        _is_empty.reset(token)


def fill_with_zeros(model: nn.Module) -> nn.Module:
    """Make such a model run on the CPU. numpy's zeros take no memory until they are written."""
    filled: dict[Tensor, nn.Parameter] = {}
    for name, tensor in list(model.named_parameters(remove_duplicate=False)):
        if tensor.is_meta and tensor not in filled:
            # A single zero, expanded, would not do: grouped products refuse its strides.
            raw = torch.from_numpy(np.zeros((tensor.numel(), tensor.itemsize), np.uint8))
            zeros = raw.view(tensor.dtype).view(tensor.shape)
            filled[tensor] = nn.Parameter(zeros, tensor.requires_grad)
        module, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(module), leaf, filled.get(tensor, tensor))
    return model


class _LargeOnMeta(TorchFunctionMode):
    """A large weight is not allocated even for the moment before it is registered."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _WEIGHT_FACTORIES and _is_empty.get():
            if (empty := func(*args, **{**kwargs, "device": "meta"})).numel() > _LARGE:
                return empty
        elif func in _FILLS and (filled := args[0] if args else kwargs["tensor"]).is_meta:
            return filled  # On the meta device, torch takes a millisecond to do nothing.
        elif any(isinstance(own, Tensor) and own.is_meta for own in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(Tensor, lambda own: own.to("meta"), (args, kwargs))
        return func(*args, **kwargs)
