"""Find embeddings that the model's own code multiplies by a power of the width.

The original Transformer and Gemma take the square root. A scheme's rules assume no such factor,
so it is held at its base value.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .names import listed
from .trace import call, watch_modules


def lookup_exponents(
    base: nn.Module, wider: Callable[[], nn.Module], example: Any
) -> dict[str, float]:
    """By embedding, the power of the width that multiplies its output, where that is not 0."""
    narrow = _Gains(base)
    narrow.run(example)
    if not narrow.gains:
        return {}
    # The buffers are real, since one may hold the factor. So the pass may fail after the lookup.
    with register_module_parameter_registration_hook(_on_meta):  # type: ignore[arg-type]
        wide = _Gains(wider())
    with suppress(Exception):
        wide.run(tree_map_only(Tensor, lambda tensor: tensor.to("meta"), example))
    if unseen := [name for name in narrow.gains if name not in wide.gains]:
        warnings.warn(
            f"The output of {listed(unseen)} is multiplied by a number, which is taken to be the "
            "same at every width. If it is not, hold it at its base value in the model's code.",
            stacklevel=2,
        )
    exponents = {}
    for name in narrow.gains.keys() & wide.gains.keys():
        small, large = (own.model.get_parameter(f"{name}.weight").numel() for own in (narrow, wide))
        if large > small:
            exponents[name] = round(
                math.log(wide.gains[name] / narrow.gains[name], large / small), 2
            )
    return {name: exponents[name] for name in sorted(exponents) if exponents[name]}


def _on_meta(_module: nn.Module, _name: str, tensor: nn.Parameter | None) -> nn.Parameter | None:
    if tensor is None or tensor.is_meta:  # Tying registers the same tensor again.
        return None
    return nn.Parameter(tensor.to("meta"), tensor.requires_grad)


class _Gains(TorchDispatchMode):
    """The product of the numbers that multiply each embedding's output before anything else."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.running = model, [""]
        self.gains: dict[str, float] = {}
        self.looked_up: WeakKeyDictionary[UntypedStorage, tuple[str, float]] = WeakKeyDictionary()

    def run(self, example: Any) -> None:
        enter, leave = lambda name, _: self.running.append(name), lambda *_: self.running.pop()
        with watch_modules(self.model, enter, leave), self:
            call(self.model, example)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        op, name = func.overloadpacket.__name__.rstrip("_"), self.running[-1]
        if op == "embedding" and isinstance(self.model.get_submodule(name), nn.Embedding):
            self.looked_up[output.untyped_storage()] = (name, 1.0)
        elif op in ("mul", "div"):
            self._scale(args[0], args[1], -1 if op == "div" else 1, output)
            if op == "mul":
                self._scale(args[1], args[0], 1, output)
        return output

    def _scale(self, tensor: Any, number: Any, power: int, output: Tensor) -> None:
        if not isinstance(tensor, Tensor) or tensor.untyped_storage() not in self.looked_up:
            return
        if isinstance(number, Tensor) and (number.numel() > 1 or number.is_meta):
            return
        if not isinstance(number, nn.Parameter) and float(number):
            name, gain = self.looked_up[tensor.untyped_storage()]
            self.gains[name] = gain * abs(float(number)) ** power
            self.looked_up[output.untyped_storage()] = (name, self.gains[name])
