"""The factors of a layer's output, which let the judge tell one cause from another."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from ..._base.sharding import unwrapped_tensor
from ..._base.tensors import is_half
from ..tracing.graph import Call
from ..tracing.layers import Matrix
from .multipliers import Source
from .reductions import Factor, constant_part, norm
from .rows import Difference, Key
from .sampling import values_of, weight_rows
from .state import State


@dataclass(eq=False, kw_only=True)
class ParameterUse(Source):
    """One operation's use of one parameter, held until the module around it returns."""

    name: str
    call: int
    caller: Call
    scaled: dict[str, Factor | Difference] = field(default_factory=dict)
    """Quantities in the units of the operation's output, which the module may yet rescale."""
    inner: Factor = 1.0
    input_multiplier: Factor = 1.0

    def key(self, quantity: str) -> Key:
        return Key(quantity, self.name, self.call)


def describe(
    state: State, use: ParameterUse, weight: Tensor, matrix: Matrix | None, output: Tensor
) -> None:
    collector = state.collector
    if state.at_init:  # These rows also give the judge the order of the layers.
        collector.add(use.key("fan_out"), matrix.fan_out if matrix else weight.numel())
        collector.add(use.key("output_size"), output.numel())
        if (rows := weight_rows(weight)).numel():
            use.scaled["init_rms"] = norm(rows, 2) * rows.numel() ** -0.5
    if matrix is None:
        return
    if state.at_init:
        collector.add(use.key("fan_in"), matrix.fan_in)
    if matrix.input is not None:
        collector.add(use.key("layer_input"), state.size(matrix.input))
    describe_signal(state, use.key("layer_gradient"), output)


def describe_signal(state: State, key: Key, output: Tensor) -> None:
    """The backward signal has met every multiplier, also those that could not be followed.

    In fp16 it has met a loss scale too, which may differ between widths.
    """
    collector = state.collector
    output = unwrapped_tensor(output)
    if output.requires_grad and output.dtype != torch.float16:
        output.register_hook(lambda signal: None if signal is None else collector.add(key, signal))


def describe_change(
    state: State, use: ParameterUse, rows: Tensor, initial: Tensor, is_summed: bool, decay: float
) -> None:
    """Describe a weight's change from some of its ``rows``, and the same rows at init.

    ``decay`` is the share of its initial value that weight decay has taken from the weight.
    """
    if not rows.numel():
        return
    reducer = state.collector.reducer
    size = reducer.later(rows)
    if is_summed:
        use.scaled["weight_change"] = size
    if decay:
        undecayed = reducer.later(rows, initial, times=-decay)
        state.collector.add(use.key("gradient_share"), undecayed.over(size, otherwise=1.0))


def describe_precision(state: State, use: ParameterUse, weight: Tensor, has_master: bool) -> None:
    """1 if the weight that is stepped has digits beyond half precision's, by its first row."""
    row, beyond = values_of(weight)[:1], cast(Factor, float(has_master))
    if row.numel() and row.is_floating_point() and not is_half(row) and not has_master:
        rest = state.collector.reducer.later(row - row.bfloat16())
        beyond = rest.over(rest, otherwise=0.0)
    state.collector.add(use.key("beyond_half"), beyond)


def describe_multipliers(state: State, use: ParameterUse) -> None:
    """Once the forward pass is over, and all of them are known."""
    collector = state.collector
    if state.at_init:
        collector.add(use.key("inner_multiplier"), use.inner)
        collector.add(use.key("multiplier"), use.multiplier)
        if use.reaches_norm:
            collector.add(use.key("reaches_norm"), 1.0)
        if use.settled is not None:
            collector.add(use.key("settled_multiplier"), use.settled)
    if state.follows_constants:
        total = use.input_multiplier * use.multiplier
        collector.add(use.key("constant_multiplier"), constant_part(total))
        collector.add(use.key("total_multiplier"), total)  # With tensors, which may be learned.
