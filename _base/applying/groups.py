"""Factors on an optimizer's settings, for each parameter: for good, or step by step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.compiler import disable
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..wrappers import inner_optimizers

Group = dict[str, Any]
Settings = Mapping[str, Any]
SettingFactors = dict[str, Any]
"""By the name of a group's setting, the factor on it; a pair of factors for a pair."""


def scaled_settings(settings: Settings, factors: SettingFactors) -> dict[str, Any]:
    """Those of the settings that have a factor, scaled."""
    scaled = {}
    for key, factor in factors.items():
        if (value := settings.get(key)) is None:
            continue
        if isinstance(factor, tuple):
            scaled[key] = tuple(own * by for own, by in zip(value, factor, strict=True))
        else:
            scaled[key] = value * factor
    return scaled


def split_group(group: Group, members: Iterable[tuple[int, Tensor, Settings]]) -> list[Group]:
    """One group for each distinct setting. A member is an index, a parameter and its settings."""
    parts: dict[str, Group] = {}
    for index, parameter, settings in members:
        lists: Group = {key: [] for key in ("params", "param_names") if key in group}
        part = parts.setdefault(_rounded(settings), {**group, **settings, **lists})
        part["params"].append(parameter)
        if "param_names" in group:
            part["param_names"].append(group["param_names"][index])
    return list(parts.values())


def _rounded(settings: Mapping[str, Any]) -> str:
    pairs = {key: own if isinstance(own, tuple) else (own,) for key, own in settings.items()}
    return " ".join(f"{key}={float(value):.12g}" for key, own in pairs.items() for value in own)


class ScaledSteps:
    """Inside the block, every torch optimizer steps these parameters with scaled settings.

    The factors multiply whatever a scheduler or the loop has written. Between steps the groups are
    the loop's own, so it may index them, overwrite them and save them.

    Attributes:
        unreached: The parameters that no optimizer has stepped yet.
    """

    def __init__(self, factors: Mapping[Tensor, SettingFactors]) -> None:
        self._factors, self.unreached = factors, set(factors)
        self._stepping: dict[int, list[tuple[Group, list[Group]]]] = {}
        self._hooks = ExitStack()

    def __enter__(self) -> ScaledSteps:
        self._hooks.callback(register_optimizer_step_pre_hook(disable(self._before)).remove)
        self._hooks.callback(register_optimizer_step_post_hook(disable(self._after)).remove)
        return self

    def __exit__(self, *exception: object) -> None:
        self._hooks.close()

    def _before(self, optimizer: Any, *_: Any) -> None:
        self._after(optimizer)  # Its last step may have raised.
        held = {p for group in optimizer.param_groups for p in group["params"]}
        if inner_optimizers(optimizer) or held.isdisjoint(self._factors):
            return
        self.unreached -= held
        split = [(group, self._split(group)) for group in optimizer.param_groups]
        self._stepping[id(optimizer)] = split
        optimizer.param_groups[:] = [part for _, parts in split for part in parts]

    def _split(self, group: Group) -> list[Group]:
        members = [
            (index, parameter, scaled_settings(group, self._factors.get(parameter, {})))
            for index, parameter in enumerate(group["params"])
        ]
        return split_group(group, members)

    def _after(self, optimizer: Any, *_: Any) -> None:
        if (split := self._stepping.pop(id(optimizer), None)) is None:
            return
        # A check takes epsilon and decay out of a step, and puts them back in the parts alone.
        ours = {"params", "param_names", "eps", "weight_decay"}.union(*self._factors.values())
        for group, parts in split:
            for part in parts[:1]:  # An optimizer may count its steps in the group.
                group.update({key: value for key, value in part.items() if key not in ours})
        optimizer.param_groups[:] = [group for group, _ in split]
