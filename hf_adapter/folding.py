"""Move forward multipliers into the weights of a plain transformers model.

Layers are recognised by their usual names. Nothing rests on that: ``export`` compares the logits.
"""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor, nn

from ..parametrization.attention import head_size
from ..parametrization.trace import call, tensors_in, watch_modules

# In order of preference: a norm after the projection would undo a factor on the projection.
_QUERIES = ("q_norm", "q_layernorm", "q_proj", "q_b_proj", "query", "q_lin", "q", "wq")
_FUSED = re.compile(r"qkv|c_attn|query_key_value", re.IGNORECASE)
_LAST_LAYERS = re.compile(
    r"(^|\.)(o_proj|out_proj|c_proj|down_proj|dense|dense_4h_to_h|fc2|fc_out|wo)(\.|_bias$|$)"
)


class CannotFold(ValueError):
    """No weight of the model can carry a multiplier."""


def fold_weight(model: nn.Module, name: str, factor: float, example: Any) -> None:
    """Into the layer's weight or, where that is tied, into the norm that feeds the layer."""
    weight = model.get_submodule(name).get_parameter("weight")
    if sum(own is weight for _, own in model.named_parameters(remove_duplicate=False)) == 1:
        weight.mul_(factor)
        return
    feeder = _feeder(model, name, example)
    if feeder is None:
        raise CannotFold(f"{name} is tied, and no layer before it can take its multiplier")
    for tensor in feeder.parameters():
        tensor.mul_(factor)


def fold_attention(model: nn.Module, name: str, factor: float, *, interleaved: bool) -> None:
    """Into the queries. A fused projection holds them first, or first within each head."""
    attention = model.get_submodule(name)
    children = {key: own for key, own in attention.named_children() if list(own.parameters())}
    if query := next((key for key in _QUERIES if key in children), None):
        for tensor in children[query].parameters():
            tensor.mul_(factor)
        return
    fused: Any = next((own for key, own in children.items() if _FUSED.search(key)), None)
    size = head_size(attention)
    if fused is None or size is None:
        raise CannotFold(f"{name} has no query projection to take its attention scale")
    for tensor in fused.parameters():
        rows = tensor if isinstance(fused, nn.Linear) else tensor.t()  # Conv1D is (in, out).
        if not interleaved:
            rows[: model.config.num_attention_heads * size].mul_(factor)  # type: ignore[union-attr,operator]
        elif len(rows) % (3 * size) == 0:
            rows.unflatten(0, (-1, 3, size))[:, 0].mul_(factor)


def fold_branch(model: nn.Module, name: str, factor: float) -> None:
    """Into the layers that write the branch's output."""
    branch = model.get_submodule(name)
    is_layer = not list(branch.children())
    tensors = [
        own for key, own in branch.named_parameters() if is_layer or _LAST_LAYERS.search(key)
    ]
    if not tensors:
        raise CannotFold(f"{name} has no last layer to take its residual multiplier")
    for tensor in tensors:
        tensor.mul_(factor)


def _feeder(model: nn.Module, name: str, example: Any) -> nn.Module | None:
    """The layer whose output is the input of layer ``name``."""
    outputs: list[tuple[nn.Module, Tensor]] = []
    inputs: list[Tensor] = []

    def enter(own: str, arguments: Any) -> None:
        if own == name:
            inputs.extend(tensors_in(arguments)[:1])

    def leave(own: str, output: Any) -> None:
        module = model.get_submodule(own)
        if isinstance(output, Tensor) and list(module.parameters(recurse=False)):
            outputs.append((module, output))

    with watch_modules(model, enter, leave):
        call(model, example)
    fed = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    return next((own for own, out in outputs if out.untyped_storage().data_ptr() in fed), None)
