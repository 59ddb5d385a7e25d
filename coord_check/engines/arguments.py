"""Checks on the arguments that every way of training takes."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch


def validate_models(models: Any, axis: str = "width") -> None:
    example = f"{{{axis}: lambda: Model({axis})}}"
    if not isinstance(models, Mapping) or not models:
        raise TypeError(f"`models` must map each {axis} to a factory: {example}.")
    plural = axis if axis.endswith("s") else f"{axis}s"
    for size, factory in models.items():
        if isinstance(size, bool) or not isinstance(size, Real) or not 0 < float(size) < np.inf:
            raise ValueError(f"The keys of `models` must be positive {plural}, not {size!r}.")
        if isinstance(factory, torch.nn.Module) or not _takes_no_arguments(factory):
            raise TypeError(f"models[{size}] must build a model from no arguments: {example}.")


def _takes_no_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:  # Some built-in callables have no signature.
        pass
    return True
