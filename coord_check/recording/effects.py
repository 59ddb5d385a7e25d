"""One parameter's share of an operation's output: ``f(W_t, x_t) - f(W_0, x_t)``.

Where ``f`` is linear in the parameter, that is ``f(W_t - W_0, x_t)``. This form costs one product
instead of two, and subtracts no rounded outputs, so it is as good in TF32 and bf16 as in fp32
however small the update. Where ``f`` treats each token alone, only the sampled tokens are run.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial

import torch
from torch import Tensor

from ..._base.isolation import without_cudnn
from ..._base.sharding import is_plain
from ..._base.tensors import is_half, widened
from ..tracing.layers import added_bias, linear_factors, per_token_input
from ..tracing.operations import (
    BIASED_PRODUCTS,
    CONVOLUTIONS,
    LAYERS,
    NORMS,
    PRODUCTS,
    RECURRENT,
    Operation,
    results,
)
from .replay import Replay
from .rows import Difference
from .sampling import values_of
from .state import State

Swap = dict[int, Tensor]
"""By id, the values that operands would have with one parameter as at init."""

_NUDGE = 1 / 32
_ENTRYWISE = ("add", "sub", "mul", "div")
_CHANNELS_FIRST = ("batch_norm", "group_norm", "instance_norm")


class Effects:
    """The effective updates in one operation that has just run.

    Args:
        change: Gives an operand less its earlier value.
    """

    def __init__(
        self,
        state: State,
        operation: Operation,
        replay: Replay,
        output: Tensor,
        change: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        self._state, self._operation, self._replay, self._output = state, operation, replay, output
        self._change = change
        self._operands = {id(tensor): tensor for tensor in operation.tensors}
        self._bias = _bias(operation)

    def of(self, moved: Mapping[str, Swap]) -> dict[str, Difference]:
        """Each moved parameter's share of the output's sample."""
        terms: dict[str, tuple[Tensor, ...]]
        if self._operation.name in RECURRENT:
            terms = {name: (effect,) for name, effect in self._linearised(moved)}
        else:
            terms = {name: self._terms(swap) for name, swap in moved.items()}
        values = values_of(self._output)
        rows = self._state.sampler.count(values)
        shape = (rows, values.shape[-1]) if rows else values.shape
        return {name: Difference(parts, shape, values.numel()) for name, parts in terms.items()}

    def _terms(self, swap: Swap) -> tuple[Tensor, ...]:
        (identity, initial), *others = swap.items()
        operand = self._operands[identity]
        if not others and sum(tensor is operand for tensor in self._operation.tensors) == 1:
            if operand is self._bias:
                return (self._broadcast(self._change(operand, initial)),)
            if any(operand is factor for factor in linear_factors(self._operation)):
                return (self._applied_to(identity, self._change(operand, initial)),)
        terms = self._current, self._run(swap, widened if self._is_rounded else None)
        return tuple(term.nan_to_num(math.nan, math.inf, 0.0) for term in terms)  # Masked logits.

    def _applied_to(self, identity: int, change: Tensor) -> Tensor:
        """The operation on a weight's change, without its bias."""
        name, dtype = self._operation.name, self._output.dtype
        # Not so in fp16, where small changes underflow.
        if dtype == torch.bfloat16 and (name in LAYERS or name in PRODUCTS):
            convert: Callable[[Tensor], Tensor] = partial(_converted, dtype)
        else:
            convert = widened
        if name in BIASED_PRODUCTS:
            return self._run({identity: change}, convert, beta=0)
        no_bias = {} if self._bias is None else {id(self._bias): None}
        return self._run({identity: change, **no_bias}, convert)

    def _broadcast(self, change: Tensor) -> Tensor:
        """A bias's change, such that it broadcasts to the output's sample."""
        name, output, sampler = self._operation.name, self._output, self._state.sampler
        if name in CONVOLUTIONS:
            change = change.view(-1, *[1] * (self._operation.argument(1, "weight").ndim - 2))
        elif name in _CHANNELS_FIRST:
            change = change.view(-1, *[1] * (output.ndim - 2))
        if is_plain(change) and (change.ndim <= 1 or not sampler.count(values_of(output))):
            return change
        return sampler.sample(change.expand_as(output))

    @cached_property
    def _is_rounded(self) -> bool:
        is_exact = self._operation.name == "embedding"
        return not is_exact and any(map(is_half, [self._output, *self._operation.tensors]))

    @cached_property
    def _current(self) -> Tensor:
        # A difference of two half-precision outputs would be mostly rounding.
        return self._run({}, widened) if self._is_rounded else self._state.sample(self._output)

    def _run(
        self,
        swap: Mapping[int, Tensor | None],
        convert: Callable[[Tensor], Tensor] | None,
        **options: float,
    ) -> Tensor:
        """The sample of what the operation returns with these operands."""
        sampled = self._sampled_operands(swap)
        result = results(self._replay({**swap, **sampled}, convert, **options))[0]
        if not sampled and result.shape != self._output.shape:  # A sum that kept its axes.
            result = result.reshape(self._output.shape)
        return result if sampled else self._state.sampler.sample(result)

    def _sampled_operands(self, swap: Mapping[int, Tensor | None]) -> Swap:
        """The operands with which the operation returns just the output's sample, if any do."""
        operation, output, sampler = self._operation, self._output, self._state.sampler
        count = sampler.count(output)
        if count is None or operation.in_place or not all(map(is_plain, operation.tensors)):
            return {}
        if operation.name in _ENTRYWISE:
            values = {i: swap.get(i, tensor) for i, tensor in self._operands.items()}
            wide = {i: v for i, v in values.items() if v is not None and v.ndim > 1}
            return {i: sampler.rows(v.expand_as(output), count) for i, v in wide.items()}
        data = per_token_input(operation, output)
        if data is None or id(data) in swap:
            return {}
        if data.shape[:-1] == output.shape[:-1] and sampler.count(data) == count:
            return {id(data): self._state.sample(data)}  # The layer before has often taken it.
        return {id(data): data[sampler.index(data, output.shape[:-1], count)]}

    def _linearised(self, moved: Mapping[str, Swap]) -> Iterator[tuple[str, Tensor]]:
        """First-order effects at init. A recurrent kernel's gates would flatten a large update."""
        start = {identity: value for swap in moved.values() for identity, value in swap.items()}
        with without_cudnn(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part of")
            base = self._run(start, widened)
            for name, swap in moved.items():
                nudged = {
                    i: widened(old).lerp(widened(self._operands[i]), _NUDGE)
                    for i, old in swap.items()
                }
                yield name, (self._run(start | nudged, widened) - base) / _NUDGE


def _converted(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _bias(operation: Operation) -> Tensor | None:
    return operation.kwargs.get("bias") if operation.name in NORMS else added_bias(operation)
