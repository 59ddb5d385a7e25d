"""Parameter names and shapes as the model's code made them, whatever has wrapped it since."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from .._base.names import unwrapped

Shape = tuple[int, ...]
T = TypeVar("T")


def named_tensors(model: nn.Module) -> dict[str, nn.Parameter]:
    """Each parameter under every name that it has."""
    tensors = model.named_parameters(remove_duplicate=False)
    return {unwrapped(name): tensor for name, tensor in tensors}


def layer_of(name: str) -> tuple[str, str]:
    """A parameter's module and attribute. A weight norm's direction stands for the weight."""
    if found := re.fullmatch(r"(.*?)\.?parametrizations\.(\w+)\.original1?", name):
        return found[1], found[2]
    module, _, leaf = name.rpartition(".")
    return module, re.sub(r"^(weight\w*)_(v|orig)$", r"\1", leaf)


def direction_of(name: str) -> str | None:
    """If this is the name of a weight norm's magnitude, that of its direction."""
    direction = re.sub(r"(\.original)0$", r"\g<1>1", re.sub(r"(weight\w*)_g$", r"\1_v", name))
    return None if direction == name else direction


def match(patterns: Mapping[str, T], names: Collection[str], option: str) -> dict[str, T]:
    """Give each name the value of the last shell-style pattern that matches it."""
    values = {}
    for pattern, value in patterns.items():
        matched = [name for name in names if fnmatchcase(name, pattern)]
        if not matched:
            nearest = difflib.get_close_matches(pattern, names, n=1, cutoff=0)
            raise ValueError(
                f"The pattern {pattern!r} in {option}= matches nothing in the model. "
                f"The nearest name is {nearest[0]!r}."
            )
        values.update(dict.fromkeys(matched, value))
    return values


def starred(name: str) -> str:
    """A pattern that matches this name in every block."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def listed(names: Iterable[str], limit: int = 5) -> str:
    patterns = list(dict.fromkeys(starred(name) or "the model" for name in names))
    rest = f" and {len(patterns) - limit} more" if len(patterns) > limit else ""
    return ", ".join(patterns[:limit]) + rest
