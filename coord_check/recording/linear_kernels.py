"""Linear layers whose product cannot be seen, as in fp8 or inside TransformerEngine."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._base.sharding import is_plain
from ..tolerances import QUANTIZED
from ..tracing.graph import Call
from ..tracing.operations import Operation

_ROWS = 16


class LinearKernels:
    """Takes such a layer for ``F.linear``, if its first output is what that would have given."""

    def __init__(self) -> None:
        self._inputs: dict[Call, Tensor] = {}
        self._is_linear: dict[str, bool] = {}

    def enter(self, call: Call, args: tuple[Any, ...]) -> None:
        weight = call.module._parameters.get("weight")
        if weight is None or weight.ndim != 2 or not args or not isinstance(args[0], Tensor):
            return
        if args[0].is_floating_point() and args[0].shape[-1:] == weight.shape[-1:]:
            self._inputs[call] = args[0]

    def leave(self, call: Call, outputs: list[Tensor], seen: set[int]) -> Operation | None:
        """The product that the call stands for. ``seen`` has the ids of parameters seen in use."""
        data, module = self._inputs.pop(call, None), call.module
        if data is None or not outputs or id(module._parameters["weight"]) in seen:
            return None
        if call.name not in self._is_linear:
            self._is_linear[call.name] = _is_linear(module, data, outputs[0])
        if not self._is_linear[call.name]:
            return None
        bias = _bias(module)
        return Operation(F.linear, (data, module.weight, None if id(bias) in seen else bias), {})


def _bias(module: nn.Module) -> Tensor | None:
    bias = module._parameters.get("bias")
    return bias if bias is not None and bias.numel() else None


def _is_linear(module: Any, data: Tensor, output: Tensor) -> bool:
    weight, bias = module.weight, _bias(module)
    if output.shape != (*data.shape[:-1], len(weight)) or not all(map(is_plain, (data, output))):
        return False
    rows, found = (own.reshape(-1, own.shape[-1])[:_ROWS].float() for own in (data, output))
    with torch.autocast(output.device.type, enabled=False):
        expected = F.linear(rows, weight.float(), None if bias is None else bias.float())
    return bool((found - expected).norm() <= QUANTIZED * expected.norm())
