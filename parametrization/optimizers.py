"""Parameter groups, and the optimizers that take them."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from .._base.applying.groups import Group, Settings, scaled_settings, split_group
from .._base.wrappers import inner_optimizers, is_a
from .matrices import ONE_MATRIX, SHAPE_FACTORS, matrix_axes
from .scaled_model import ScaledTensor
from .update_rules import UPDATE_RULES, rule_for, rule_named, setting_factors, warn_of_drift

# They say nothing of the rule, in the lower-case name of an optimizer's class.
_AFFIXES = ("deepspeedcpu", "fused", "paged", "8bit", "32bit", "4bit")


def require_known(optimizer: str, options: Mapping[str, Any]) -> None:
    rule_named(optimizer)
    if options.get("adjust_lr_fn") not in SHAPE_FACTORS:
        raise ValueError(
            f"No rule for adjust_lr_fn={options['adjust_lr_fn']!r}; choose from "
            f"{', '.join(filter(None, SHAPE_FACTORS))}."
        )


def groups_of(
    tensors: Iterable[ScaledTensor],
    optimizer: str,
    decay: str,
    options: Mapping[str, Any],
    given: Iterable[Group] | None = None,
) -> dict[str, list[Group]]:
    """For each optimizer, one group for each distinct setting within each of the given groups."""
    settings, by_parameter = _settings(optimizer, options), {t.parameter: t for t in tensors}
    trainable = [parameter for parameter in by_parameter if parameter.requires_grad]
    groups: dict[str, list[Group]] = {name: [] for name in settings}
    for group in [{"params": trainable}] if given is None else given:
        members = _members(group, by_parameter)
        for name, own in settings.items():
            whole = {**own, **group}
            part = [member for member in members if rule_for(member[1], optimizer) == name]
            groups[name] += _split(whole, part, name, decay, defaults_of(name))
    if not any(groups.values()):
        raise ValueError("The model has no trainable parameter.")
    return {name: own for name, own in groups.items() if own}


def make_optimizer(
    optimizer: str, groups: Mapping[str, list[Group]], options: Mapping[str, Any]
) -> Optimizer:
    """One optimizer, from the groups of each of those that ``optimizer`` stands for."""
    parts, settings = [], _settings(optimizer, options)
    for name, own in groups.items():
        parts.append(rule_named(name).implementation(own, **settings[name]))
        vars(parts[-1]).update(rule_named(name).attributes)
    return parts[0] if len(parts) == 1 else Combined(parts)


def scale_in_place(
    tensors: Iterable[ScaledTensor], optimizer: Any, rule: str | None, decay: str
) -> None:
    """Split and scale the groups of an optimizer, or of those that it holds."""
    if not isinstance(getattr(optimizer, "param_groups", None), list):
        raise TypeError(f"Give an optimizer, not a {type(optimizer).__name__}.")
    by_parameter, acting = {tensor.parameter: tensor for tensor in tensors}, _acting(optimizer)
    # All are worked out first, so that a refusal changes nothing.
    scaled = [_scaled_groups(own, by_parameter, rule, decay) for own in acting]
    _replace_groups(optimizer, dict(zip(map(id, acting), scaled, strict=True)))


def _acting(optimizer: Any) -> list[Any]:
    """Those that hold no other, and so take the steps."""
    if getattr(optimizer, "_mupcheck_scaled", False):
        raise ValueError("This optimizer is scaled already.")
    if is_a(optimizer, "ZeroRedundancyOptimizer"):
        raise ValueError(
            "A ZeroRedundancyOptimizer has shared its groups out among the ranks, so they cannot "
            "be split now. Make it from scaled groups: "
            'ZeroRedundancyOptimizer(mup.param_groups(model, "adamw", lr=lr), torch.optim.AdamW).'
        )
    if any("initial_lr" in group for group in optimizer.param_groups):
        raise ValueError("Scale the optimizer before you make its scheduler.")
    return [own for inner in inner_optimizers(optimizer) for own in _acting(inner)] or [optimizer]


def _scaled_groups(
    optimizer: Any, known: Mapping[Any, ScaledTensor], rule: str | None, decay: str
) -> list[Group]:
    rule, groups = rule or _rule_of(optimizer), []
    for group in optimizer.param_groups:
        if group.get("lr") is None or group.get("relative_step"):
            raise ValueError("This optimizer picks its own learning rate. Give it one to scale.")
        parts = defaultdict(list)
        for index, tensor in _members(group, known):
            parts[_rule_in(optimizer, group, tensor, rule)].append((index, tensor))
        for own, members in parts.items():
            require_known(own, group)
            groups += _split(group, members, own, decay, {})
    return groups


def _rule_in(optimizer: Any, group: Group, tensor: ScaledTensor, rule: str) -> str:
    """An optimizer for matrices may hold other tensors too, and step them by another rule."""
    if (rest := rule_named(rule).rest) is None:
        return rule
    if group.get("algorithm") in ("adamw", "lion"):  # As microsoft/dion marks them.
        return group["algorithm"]
    kind = type(optimizer).__name__.lower()
    is_adamw = kind.endswith("adamw") and kind not in rule_named(rule).also_for
    return rule if group.get("use_muon", len(tensor.shape) > 1 and not is_adamw) else rest


def _replace_groups(optimizer: Any, scaled: Mapping[int, list[Group]]) -> None:
    """A container that shows the groups of those inside it goes on showing them."""
    if id(optimizer) in scaled:
        optimizer.param_groups[:] = scaled[id(optimizer)]
    elif inner := inner_optimizers(optimizer):
        before = {id(group) for own in inner for group in own.param_groups}
        is_shared = any(id(group) in before for group in optimizer.param_groups)
        for own in inner:
            _replace_groups(own, scaled)
        if is_shared:
            optimizer.param_groups[:] = [group for own in inner for group in own.param_groups]
    mark_scaled(optimizer)


def mark_scaled(optimizer: Any) -> Any:
    optimizer._mupcheck_scaled = True
    return optimizer


def _members(group: Group, known: Mapping[Any, ScaledTensor]) -> list[tuple[int, ScaledTensor]]:
    if not isinstance(group, dict) or "params" not in group:
        raise ValueError('A group is a dict with its parameters under "params", as torch takes it.')
    given = group["params"]
    parameters = [given] if isinstance(given, torch.Tensor) else list(given)
    parameters = [own[1] if isinstance(own, tuple) else own for own in parameters]
    if odd := [tuple(own.shape) for own in parameters if own not in known]:
        raise ValueError(f"A group holds a tensor of shape {odd[0]} that is not in this model.")
    return [(index, known[parameter]) for index, parameter in enumerate(parameters)]


def _split(
    group: Group,
    members: list[tuple[int, ScaledTensor]],
    rule: str,
    decay: str,
    defaults: Mapping[str, Any],
) -> list[Group]:
    def scaled(tensor: ScaledTensor) -> Settings:
        layout = {}
        if "matrix_axes" in defaults and (axes := matrix_axes(tensor.base)) != ONE_MATRIX:
            layout["matrix_axes"] = group.get("matrix_axes", axes)
        settings = {**defaults, **group, **layout}
        if isinstance(eps := settings.get("eps"), tuple | list) and eps[0] is None:
            # As torch's Adafactor works it out.
            settings["eps"] = (torch.finfo(tensor.parameter.dtype).eps, eps[1])
        return layout | scaled_settings(settings, setting_factors(tensor, rule, decay, settings))

    warn_of_drift([tensor for _, tensor in members], rule, group)
    return split_group(group, [(at, own.parameter, scaled(own)) for at, own in members])


def _rule_of(optimizer: Optimizer) -> str:
    name = type(optimizer).__name__.lower()
    for affix in _AFFIXES:
        name = name.replace(affix, "")
    if name == "adam" and getattr(optimizer, "adam_w_mode", getattr(optimizer, "adamw_mode", 0)):
        return "adamw"  # As DeepSpeed's and apex's are by default.
    known = {kind: own.name for own in UPDATE_RULES.values() for kind in (own.name, *own.also_for)}
    if name not in known:
        raise ValueError(
            f"No rule is known for {type(optimizer).__name__}. If it sizes its steps as one of "
            f'{", ".join(UPDATE_RULES)} does, say so, as in rule="adamw", and confirm with a check.'
        )
    return known[name]


def _settings(optimizer: str, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Check the options, and share them out among the optimizers that ``optimizer`` stands for."""
    require_known(optimizer, options)
    accepted = {optimizer: set(defaults_of(optimizer))}
    if rest := rule_named(optimizer).rest:
        accepted[rest] = {*defaults_of(rest), f"{rest}_lr"}
        if "ns_steps" in accepted[optimizer]:  # A Muon's epsilon is only a floor on a norm.
            accepted[optimizer] -= {"eps"}
    known = set().union(*accepted.values())
    if unknown := sorted(options.keys() - known):
        raise ValueError(
            f"{optimizer} takes no {', '.join(unknown)}; "
            f"its options are {', '.join(sorted(known))}."
        )
    settings = {
        name: dict(rule_named(name).options) | {k: v for k, v in options.items() if k in keys}
        for name, keys in accepted.items()
    }
    if rest and (lr := settings[rest].pop(f"{rest}_lr", None)) is not None:
        settings[rest]["lr"] = lr
    return settings


def defaults_of(optimizer: str) -> dict[str, Any]:
    parameters = inspect.signature(rule_named(optimizer).implementation).parameters.values()
    return {own.name: own.default for own in parameters if own.default is not own.empty}


class Combined(Optimizer):
    """Several optimizers as one, so that a scheduler, a checkpoint or a Trainer sees them all."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.optimizers = optimizers
        groups = [
            {**group, "part": index}
            for index, optimizer in enumerate(optimizers)
            for group in optimizer.param_groups
        ]
        super().__init__(groups, {"lr": optimizers[0].defaults["lr"]})
        self._share()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "optimizers": self.optimizers}

    def _share(self) -> None:
        for index, optimizer in enumerate(self.optimizers):
            optimizer.param_groups = [own for own in self.param_groups if own["part"] == index]
            optimizer.state = self.state

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._share()  # load_state_dict replaces the groups and the state.
        for optimizer in self.optimizers:
            optimizer.step()
        return loss
