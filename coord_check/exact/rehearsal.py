"""A step's forward pass, made again: the model's call, and that of a head which the loss calls."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..._base.names import parent_of
from ..._base.sharding import gathered, is_plain, whole
from ..._base.tensors import activations, map_batch, map_tensors
from ..tracing.graph import Call
from ..tracing.interceptor import Interceptor, Pass

_MOST_ROWS = 256
"""A loss is fused because the logits of a whole batch would not fit."""


@dataclass(frozen=True, kw_only=True)
class Head:
    """A part of the model that the loop applies to the model's output, perhaps chunk by chunk.

    Attributes:
        path, name: In the model, and as the user spells it.
        source: The name of that output.
        rows: The shape of the first chunk, without its last axis.
        others: The other arguments and keywords of that call, such as labels.
        weight: If the loop only reads its weight, as a fused loss does: that parameter's name.
        factor: What the loop multiplies the output by, relative to the narrow model's loop.
    """

    path: str
    name: str
    source: str
    rows: tuple[int, ...]
    dtype: torch.dtype | None = None
    others: tuple[tuple[Any, ...], dict[str, Any]] = field(default_factory=lambda: ((), {}))
    weight: str | None = None
    factor: float = 1.0

    @classmethod
    def of(
        cls, call: Call, path: str, args: Any, kwargs: Any, outputs: dict[str, tuple[int, ...]]
    ) -> Head | None:
        """The head that this call shows, given the shapes of the model's outputs."""
        chunk, others = args[0] if args else None, (args[1:], kwargs)
        if not isinstance(chunk, Tensor) or not chunk.is_floating_point() or not chunk.ndim:
            return None
        if not all(map(_is_alike_at_every_width, tree_leaves(others))):
            return None
        for source, shape in outputs.items():
            if shape[-1:] == chunk.shape[-1:] and math.prod(shape) >= chunk.numel():
                return cls(
                    path=path,
                    name=call.name,
                    source=source,
                    rows=tuple(chunk.shape[:-1]),
                    dtype=chunk.dtype,
                    others=map_tensors(lambda tensor: tensor.to("cpu", copy=True), others),
                )
        return None

    @classmethod
    def of_weight(
        cls, path: str, name: str, weight: Tensor, outputs: dict[str, tuple[int, ...]]
    ) -> Head | None:
        """For the ``weight`` of a module that nothing calls, if it fits an output of the model."""
        for source, shape in outputs.items():
            if weight.ndim == 2 and len(shape) > 1 and shape[-1] == weight.shape[-1]:
                rows = (min(math.prod(shape[:-1]), _MOST_ROWS),)
                return cls(path=path, name=parent_of(name), source=source, rows=rows, weight=name)
        return None

    def __call__(self, model: nn.Module, output: Any) -> Any:
        hidden = dict(activations(output, "", ":out"))[self.source]
        chunk = hidden.flatten(end_dim=-2)[: math.prod(self.rows)].reshape(*self.rows, -1)
        module: Any = model.get_submodule(self.path)
        chunk = chunk.to(self.dtype or chunk.dtype) * self.factor
        if self.weight:
            with gathered(module.weight):
                return F.linear(whole(chunk), whole(module.weight).to(chunk.dtype))
        args, kwargs = map_tensors(lambda tensor: tensor.to(hidden.device), self.others)
        return module(chunk, *args, **kwargs)


def _is_alike_at_every_width(value: Any) -> bool:
    if isinstance(value, Tensor):
        return is_plain(value) and not value.is_floating_point()
    return isinstance(value, int | str | None)


class FirstCall:
    """The call that begins a step, which can be made again on copies of its inputs."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.module, self._inputs = module, map_batch(torch.clone, (args, kwargs))

    def repeat(self, interceptor: Interceptor, chosen: Pass, head: Head | None) -> None:
        args, kwargs = map_batch(torch.clone, self._inputs)
        with interceptor.under(chosen), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The real pass gives its own.
            if head is None:
                self.module(*args, **kwargs)
                return
            model = interceptor.model
            interceptor.as_one_call(
                chosen,
                Call(model.get_submodule(head.path), head.name, -1),
                lambda: head(model, self.module(*args, **kwargs)),
            )
