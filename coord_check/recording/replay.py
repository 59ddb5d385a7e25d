"""Running an operation again with other operands, without side effects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._base.random_state import generator_state, set_generator_state
from ..tracing.operations import EMBEDDINGS, LAYERS, NORMS, PRODUCTS, VIEWS, Operation, names

_DETERMINISTIC = LAYERS | PRODUCTS | EMBEDDINGS | NORMS | VIEWS | names("add sub mul div")


class Replay:
    """Runs an operation again with other operands, leaving no trace. Make it before the real run.

    Each replay starts from the real run's random state, so that dropout draws the same mask, and
    works on copies of whatever the operation may write to.
    """

    def __init__(self, operation: Operation, buffers: set[int]) -> None:
        self._operation = operation
        self._device = operation.tensors[0].device
        self._random = None if operation.name in _DETERMINISTIC else generator_state(self._device)
        written = [tensor for tensor in operation.tensors if id(tensor) in buffers]
        if operation.in_place:
            written.append(operation.tensors[0])
        self._before = {id(tensor): tensor.detach().clone() for tensor in written}

    def __call__(
        self,
        replacements: Mapping[int, Tensor | None],
        convert: Callable[[Tensor], Tensor] | None = None,
        **options: Any,
    ) -> Any:
        """Run with the tensors of these ids replaced, and ``convert`` applied to every tensor."""

        def replace(tensor: Tensor) -> Tensor | None:
            value = replacements.get(id(tensor), self._before.get(id(tensor), tensor))
            if value is None:
                return None
            value = value.clone() if id(tensor) in self._before else value
            return convert(value) if convert else value

        if self._random is None:
            return self._operation.run_with(replace, **options)
        with _random_state_at(self._random, self._device):
            return self._operation.run_with(replace, **options)


@contextmanager
def _random_state_at(state: Tensor, device: torch.device) -> Iterator[None]:
    current = generator_state(device)
    set_generator_state(state, device)
    try:
        yield
    finally:
        set_generator_state(current, device)
