"""The learning rate, epsilon and decay that a parameter really has when it moves."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..engines.base import PendingUpdate
from .update_rule import update_rule

_PATCHING = threading.RLock()
_WRAPPERS = ("DistributedDataParallel", "OptimizedModule")


def settings_of(update: PendingUpdate) -> dict[str, float]:
    """The group's settings and the optimizer's measured rule, by quantity."""
    group, rule = update.group, update_rule(update)
    settings = rule | {key: group.get(key) for key in ("lr", "weight_decay", "ns_steps")}
    if "l2_decay" in rule:
        settings["l2_decay"] = settings.pop("weight_decay")
    if rule.get("gradient_power") == 1:
        settings["momentum"] = group.get("momentum")
    return {quantity: value for quantity, value in settings.items() if value is not None}


def class_name(thing: Any) -> str:
    """What a report calls a model or an optimizer, without the wrappers that engines add."""
    while type(thing).__name__ in _WRAPPERS:
        (thing,) = thing.children()
    return "" if thing is None else type(thing).__name__.removeprefix("FSDP")


@dataclass(frozen=True)
class Decayed:
    """What weight decay alone would have made of a weight of 1."""

    weight: float = 1.0
    velocity: float | None = None

    def after(self, update: PendingUpdate, settings: dict[str, float]) -> Decayed:
        group = update.group
        if not settings.get("weight_decay") or update.gradient is None:
            return self
        pull = velocity = settings["weight_decay"] * self.weight
        if momentum := settings.get("momentum"):  # SGD's decay passes through its momentum.
            if self.velocity is not None:
                velocity = momentum * self.velocity + (1 - group.get("dampening", 0)) * pull
            pull = pull + momentum * velocity if group.get("nesterov") else velocity
        lr = 1.0 if "independent_decay" in settings else float(settings.get("lr", 0.0))
        return Decayed(self.weight - lr * pull, velocity)


@contextmanager
def rates_as_built() -> Iterator[dict[int, float]]:
    """Collect each parameter's lr, by id, as optimizers are constructed inside the block.

    Schedulers write to the groups as soon as they are constructed, often in the same factory, so
    afterwards a group that was built right looks the same as one that never was.
    """
    rates: dict[int, float] = {}
    with _PATCHING:
        add_param_group = torch.optim.Optimizer.add_param_group

        def watched(optimizer: Any, param_group: dict[str, Any]) -> None:
            add_param_group(optimizer, param_group)
            group = optimizer.param_groups[-1]
            if group.get("lr") is not None:
                for parameter in group["params"]:
                    rates.setdefault(id(parameter), float(group["lr"]))

        torch.optim.Optimizer.add_param_group = watched  # type: ignore[method-assign, assignment]
        try:
            yield rates
        finally:
            torch.optim.Optimizer.add_param_group = add_param_group  # type: ignore[method-assign]
