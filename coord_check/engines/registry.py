"""Engines by name. They are entry points, so that this package need not know the adapters."""

from __future__ import annotations

import inspect
from importlib.metadata import entry_points
from typing import Any

import torch

from .base import Engine


def engine_named(name: str, device: str | torch.device | None = None, **options: Any) -> Engine:
    known = {entry.name: entry for entry in entry_points(group="mupcheck.engines")}
    if not known:
        raise ImportError("Engines by name need mupcheck to be installed: run `pip install .`.")
    if name not in known:
        raise ValueError(f"Unknown engine {name!r}. Use one of: {', '.join(sorted(known))}.")
    kind = known[name].load()
    try:
        inspect.signature(kind).bind(device, **options)
    except TypeError as error:
        raise ValueError(f"The engine {name!r} does not take these settings: {error}.") from None
    return kind(device, **options)
