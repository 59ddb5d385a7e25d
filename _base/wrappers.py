"""Recognising other libraries' classes without importing them."""

from __future__ import annotations

from typing import Any

from torch import nn


def is_a(value: Any, *names: str) -> bool:
    """``isinstance`` by name, for classes of libraries that may not be installed."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def is_deepspeed(value: Any) -> bool:
    return is_a(value, "DeepSpeedEngine")


def is_wrapper(module: nn.Module) -> bool:
    """It only distributes, compiles or casts the model inside it."""
    parallel = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")
    return is_a(module, *parallel, "OptimizedModule", "_FabricModule", "Float16Module")


def inner_optimizers(optimizer: Any) -> list[Any]:
    """The optimizers that a wrapper or a container holds, alone or in a list or a dict."""
    found = {}
    for value in getattr(optimizer, "__dict__", {}).values():
        held = value.values() if isinstance(value, dict) else value
        for item in held if isinstance(value, dict | list | tuple) else [value]:
            if item is not optimizer and is_optimizer(item):
                found[id(item)] = item
    return list(found.values())


def is_optimizer(value: Any) -> bool:
    return callable(getattr(type(value), "step", None)) and hasattr(value, "param_groups")
