"""Tell an attention module, and the number and size of its heads, by its attributes."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from .._base.sharding import full_shape

HEAD_SIZES = (
    *("qk_head_dim", "head_dim", "head_size", "attention_head_size", "dim_head", "d_head"),
    *("key_value_proj_dim", "d_k"),
)
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "nhead", "num_attention_heads", "heads")


def is_attention(module: nn.Module) -> bool:
    named = re.search("attention|attn", type(module).__name__, re.IGNORECASE)
    return bool(named) or first_int(module, HEAD_SIZES + _HEAD_COUNTS) is not None


def head_count(module: nn.Module) -> int | None:
    config: Any = getattr(module, "config", None)
    return first_int(module, _HEAD_COUNTS) or first_int(config, _HEAD_COUNTS)


def head_size(module: nn.Module) -> int | None:
    """As the module states it, or else its narrowest projection over its head count."""
    if size := first_int(module, HEAD_SIZES):
        return size
    heads = first_int(module, _HEAD_COUNTS)
    sizes = [shape[1] for p in module.parameters() if len(shape := full_shape(p)) == 2]
    return min(sizes) // heads if heads and sizes and min(sizes) % heads == 0 else None


def attention_with_growing_heads(base: nn.Module, wide: nn.Module) -> set[str]:
    """Those that may have them, since their head size is unknown, are included."""
    return {
        name
        for name, module in base.named_modules()
        if name and is_attention(module)
        if head_size(module) is None or head_size(module) != head_size(wide.get_submodule(name))
    }


def first_int(module: nn.Module, names: tuple[str, ...]) -> int | None:
    values = (getattr(module, name, None) for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)
