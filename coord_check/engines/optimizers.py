"""What an optimizer factory may return, and what lies inside an optimizer's wrappers."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn


def unpack_optimizers(built: Any) -> tuple[list[Any], list[Any]]:
    """Sort what an optimizer factory returned into optimizers and schedulers."""
    parts = _flattened(built)
    optimizers = [part for part in parts if hasattr(part, "param_groups")]
    schedulers = [part for part in parts if not hasattr(part, "param_groups")]
    if not optimizers or not all(hasattr(part, "step") for part in parts):
        raise TypeError(
            "`optimizer(model)` must return an optimizer, a list of optimizers and schedulers, or "
            f"what Lightning's configure_optimizers does, but returned {type(built).__name__}."
        )
    return optimizers, schedulers


def _flattened(built: Any) -> list[Any]:
    if isinstance(built, tuple | list):
        return [part for item in built for part in _flattened(item)]
    if isinstance(built, Mapping) and "optimizer" in built:
        schedule = built.get("lr_scheduler")
        if schedule is None:
            return [built["optimizer"]]
        config = schedule if isinstance(schedule, Mapping) else {"scheduler": schedule}
        return [built["optimizer"], *_flattened(config)]
    if isinstance(built, Mapping) and "scheduler" in built:
        return _lightning_scheduler(built)
    return [built]


def _lightning_scheduler(config: Mapping[str, Any]) -> list[Any]:
    if config.get("interval", "epoch") != "step":
        warnings.warn(
            f"Lightning steps this {type(config['scheduler']).__name__} once an epoch. There are "
            "no epochs here, so it stays at its first value. For every step, set interval='step'.",
            stacklevel=1,
        )
        return []
    if config.get("frequency", 1) != 1:
        raise ValueError(
            f"A scheduler is stepped after every update, not with frequency={config['frequency']}. "
            "Use 1, or step it in a loop body of your own, passed as `step`."
        )
    return [config["scheduler"]]


def set_mode(optimizer: Any, *, training: bool) -> None:
    """A schedule-free optimizer keeps one set of weights for training and one for evaluation."""
    switch = getattr(optimizer, "train" if training else "eval", None)
    if callable(switch) and not isinstance(optimizer, nn.Module):
        switch()
