"""Naming the tensors that an optimizer trains and ``model.parameters()`` does not list."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.names import unwrapped
from ..._base.sharding import is_plain
from ..._base.tensors import is_half

_DEPTH = 3


class UnlistedTensors:
    """Such as a layer in a plain list, or a temperature that belongs to the loss."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names: dict[int, tuple[Tensor, str | None]] = {}

    def name(self, tensor: Tensor) -> str | None:
        """The attribute that holds it, or else a number. None if it stands for a parameter."""
        if id(tensor) not in self._names:
            name = None
            if not any(p is tensor or _is_master(tensor, p) for p in self._model.parameters()):
                count = sum(name is not None for _, name in self._names.values())
                name = self._attribute(tensor) or f"optimizer_tensor_{count}"
            self._names[id(tensor)] = (tensor, name)
        return self._names[id(tensor)][1]

    def _attribute(self, tensor: Tensor) -> str | None:
        for path, module in self._model.named_modules():
            for key, value in vars(module).items():
                rest = next(_paths_to(tensor, value, _DEPTH), None)
                if rest is not None and key != "_modules":
                    return unwrapped(f"{path}.{key}{rest}".lstrip("."))
        return None


def _paths_to(tensor: Tensor, value: Any, depth: int) -> Iterator[str]:
    if value is tensor:
        yield ""
    elif isinstance(value, nn.Module):
        yield from (f".{name}" for name, p in value.named_parameters() if p is tensor)
    elif depth and isinstance(value, list | tuple | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from (f"[{key}]{rest}" for rest in _paths_to(tensor, item, depth - 1))


def _is_master(tensor: Tensor, parameter: Tensor) -> bool:
    """A loop of the user's own may train fp32 copies of half-precision parameters."""
    if not (is_half(parameter) and is_plain(parameter) and is_plain(tensor)):
        return False
    return tensor.shape == parameter.shape and torch.equal(tensor.to(parameter), parameter)
