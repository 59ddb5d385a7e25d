"""The same architecture at another width, depth or vocabulary."""

from __future__ import annotations

import copy
import math
import re
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from transformers import PreTrainedConfig

_INNER_SIZE = re.compile(r"intermediate_size|^n_inner$|ffn_(dim|hidden_size)$|^d_?ff$|^hidden_dim$")
# These grow too, but only where the config has them equal to the width.
_WIDTH_COPY = re.compile(r"^(pooler_output_size|word_embed_proj_dim|embedding_size)$")
_HEAD_SIZES = ("head_dim", "d_kv", "kv_channels")
_GROUP_COUNTS = ("num_key_value_heads", "num_kv_heads")
# Grouped matrix products need aligned rows, and rotary embeddings on a quarter of a head, pairs.
_ALIGNMENT = 8


@dataclass(frozen=True, kw_only=True)
class Heads:
    """The shape of attention at some width.

    Attributes:
        group: Query heads for each key-value head.
        span: The size of all the heads together, over the width.
    """

    count: int
    size: int
    group: int
    span: Fraction

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Heads:
        count = config.num_attention_heads
        size = _first(config, _HEAD_SIZES) or config.hidden_size // count
        group = count // (_first(config, _GROUP_COUNTS) or count)
        return cls(
            count=count, size=size, group=group, span=Fraction(count * size, config.hidden_size)
        )

    def step(self, fixed: str) -> int:
        """Every width must be a multiple of this."""
        if fixed == "head_size":
            return (self.group * self.size / self.span).numerator
        return (self.count * math.gcd(self.size, _ALIGNMENT) / self.span).numerator

    def at(self, width: int, fixed: str) -> Heads:
        step = self.step(fixed)
        if width < 1 or width % step:
            kept = f"{self.count} heads" if fixed == "head_count" else f"heads of size {self.size}"
            raise ValueError(
                f"With {kept}, {self.group} to each key-value head, the width must be a multiple "
                f"of {step}, and {width} is not. Try {max(1, round(width / step)) * step}."
            )
        if fixed == "head_size":
            return replace(self, count=int(width * self.span / self.size))
        return replace(self, size=int(width * self.span / self.count))


def changed(config: PreTrainedConfig, changes: dict[str, Any]) -> PreTrainedConfig:
    """A config made anew, so that what it derives from the changed fields is derived again."""
    fields = copy.deepcopy(config.to_dict())
    fields.update({config.attribute_map.get(key, key): value for key, value in changes.items()})
    try:
        result = type(config).from_dict(fields)
    except Exception as error:  # The validators of transformers raise types of their own.
        raise ValueError(f"{type(config).__name__} refuses {changes}: {error}") from error
    result._attn_implementation = config._attn_implementation
    return result


def width_changes(config: PreTrainedConfig, width: int, heads: Heads) -> dict[str, Any]:
    changes = {"hidden_size": width, "num_attention_heads": heads.count}
    for name, value in config.to_dict().items():
        if type(value) is not int or value < 1:
            continue
        if name in _HEAD_SIZES:
            changes[name] = heads.size
        elif name in _GROUP_COUNTS:
            changes[name] = heads.count // heads.group
        elif _WIDTH_COPY.search(name) and value == config.hidden_size:
            changes[name] = width
        elif _INNER_SIZE.search(name) and width != config.hidden_size:
            changes[name] = _ALIGNMENT * math.ceil(value * width / config.hidden_size / _ALIGNMENT)
    return changes


def depth_changes(config: PreTrainedConfig, depth: int) -> dict[str, Any]:
    """Lists with an entry for each layer, such as ``layer_types``, repeat or are cut."""
    changes: dict[str, Any] = {"num_hidden_layers": depth}
    for name, value in config.to_dict().items():
        if "layer" in name and isinstance(value, list) and len(value) == config.num_hidden_layers:
            changes[name] = [value[index % len(value)] for index in range(depth)]
    return changes


def vocabulary_changes(config: PreTrainedConfig, size: int) -> dict[str, Any]:
    """Special tokens that would fall outside the vocabulary become its last token."""
    changes: dict[str, Any] = {"vocab_size": size}
    for name, value in config.to_dict().items():
        ids = value if isinstance(value, list) else [value]
        if name.endswith("_token_id") and any(type(own) is int and own >= size for own in ids):
            changes[name] = size - 1
    return changes


def _first(config: PreTrainedConfig, names: tuple[str, ...]) -> int | None:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)
