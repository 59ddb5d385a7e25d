"""A scaled model's settings as absolute numbers, and back from those to a model and optimizer."""

from __future__ import annotations

import glob
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from fnmatch import filter as matching
from statistics import fmean
from typing import Any

import torch
from torch import nn

from .._base.applying.groups import Group
from .._base.applying.multipliers import Multiplier
from .._base.names import unwrapped
from .._base.sharding import full_shape
from .applying import apply_multipliers
from .folding import folds_in, forget_folds, unfold
from .fused_losses import refuse_skipped_multipliers
from .initialization import Draws, Init, rescale
from .multipliers import Effect, find_scaled
from .names import listed, named_tensors, starred
from .optimizers import defaults_of, groups_of, make_optimizer, mark_scaled, require_known
from .scaled_model import ScaledModel, ScaledTensor
from .stages import refuse_traced_stage, require_stage
from .trained import Start, needs_init
from .update_rules import rule_named

_ALWAYS_GIVEN = ("lr", "weight_decay", "eps", "betas")
_NOT_FOR_THE_OPTIMIZER = ("patterns", "role", "optimizer", "init_std", "shapes")


def absolute_settings(
    scaled: ScaledModel, optimizer: str, decay: str, options: Mapping[str, Any]
) -> dict[str, Any]:
    if scaled.scheme.hidden.init is None:
        raise ValueError(
            "This scheme leaves the init to the model's code, so it has no settings to hand over. "
            "Settings transfer under mup, depth_mup and completep."
        )
    tensors = {tensor.parameter: tensor for tensor in scaled.tensors()}
    names, stds = list(named_tensors(scaled.model)), _init_stds(tensors.values())
    everything = [{"params": list(tensors)}]  # A frozen tensor that grows needs its init too.
    groups = []
    for rule, parts in groups_of(tensors.values(), optimizer, decay, options, everything).items():
        for part in parts:
            members = defaultdict(list)
            for tensor in map(tensors.__getitem__, part.pop("params")):
                members[tensor.base.role, stds.get(tensor.name)].append(tensor)
            settings = {key: defaults_of(rule).get(key) for key in _ALWAYS_GIVEN} | part
            for (role, std), own in members.items():
                patterns = _patterns([name for one in own for name in one.base.names], names)
                about = (patterns, role, rule, std, sorted({one.shape for one in own}))
                groups.append(dict(zip(_NOT_FOR_THE_OPTIMIZER, about, strict=True)) | settings)
    return {"multipliers": _multipliers(scaled), "groups": groups}


def apply_settings(
    model: nn.Module, settings: Mapping[str, Any], *, trained: bool | None = None
) -> torch.optim.Optimizer:
    """Give a plain model its init and multipliers from absolute settings, and make its optimizer.

    Args:
        model: As its own code builds and initializes it at the target's size. It may be sharded,
            or a pipeline stage that has kept its names.
        settings: What ``Parametrization.settings`` returns, or the contents of a ``target.json``.
        trained: True leaves the weights as they are, and False gives them their init. By default
            weights that look trained are refused, unless they still have their init's size.
    """
    if find_scaled(model):
        raise ValueError("This model has its multipliers already. Give a plain one.")
    refuse_traced_stage(model)
    tensors = {unwrapped(name): tensor for name, tensor in model.named_parameters()}
    members = [_matched(group, tensors) for group in settings["groups"]]
    is_stage = _is_stage(model, settings["groups"])
    _require_same_model(tensors, members, settings, is_stage)
    multipliers = _changes(model, settings["multipliers"], is_stage)
    optimizer = _optimizer(settings["groups"], [[tensors[n] for n in own] for own in members])
    if trained:
        unfold(model)
    else:
        _initialize(model, _starts(settings["groups"], members, tensors), is_new=trained is False)
    size = settings["target"]
    apply_multipliers(model, multipliers, size["width"], size["depth"], size.get("experts"))
    refuse_skipped_multipliers(model)
    return optimizer


def _initialize(model: nn.Module, starts: list[Start], *, is_new: bool) -> None:
    if folds_in(model) and not is_new:
        raise ValueError(
            "This model says that multipliers are folded into its weights. Pass trained=True to "
            "take them out again, or trained=False if the weights are new."
        )
    forget_folds(model)
    if is_new or needs_init(starts):
        for start in starts:
            wanted = Init(start.std, 0.0, is_noise=not start.tensor.requires_grad)
            rescale(start.tensor, wanted, 1.0, Draws())


def _changes(
    model: nn.Module, entries: list[dict[str, Any]], is_stage: bool
) -> list[tuple[Multiplier | None, Effect]]:
    """A stage also records the effects in other stages, so that it saves the whole model's note."""
    paths = {unwrapped(name): name for name, _ in model.named_modules()}
    found: list[tuple[Multiplier | None, Effect]] = []
    for entry in entries:
        if not is_stage and (missing := _unmatched(entry, paths)):
            raise ValueError(f"The settings are for another model: this one has no {missing[0]}.")
        fields = {key: entry[key] for key in ("on", "value", "attribute") if key in entry}
        held = _matched(entry, paths)
        if is_stage and entry["kind"] == "layer":  # An nn.Identity may stand in for the head.
            held = [name for name in held if named_tensors(model.get_submodule(paths[name]))]
        for name in dict.fromkeys(held + entry["modules"] if is_stage else held):
            change = Multiplier(module=paths[name], **fields) if name in held else None
            found.append((change, Effect(entry["kind"], name, entry["factor"])))
    return found


def _starts(
    groups: list[Group], members: list[list[str]], tensors: Mapping[str, nn.Parameter]
) -> list[Start]:
    """A frozen tensor of a fixed size, such as a pretrained part, has no init to be given."""
    return [
        Start(name, tensors[name], group.get("role"), group["init_std"])
        for group, names in zip(groups, members, strict=True)
        if group["init_std"] is not None
        for name in names
        if tensors[name].requires_grad or group.get("role") != "fixed"
    ]


def count_parameters(tensors: Iterable[torch.Tensor]) -> int:
    return sum(math.prod(full_shape(tensor)) for tensor in tensors)


def _init_stds(tensors: Iterable[ScaledTensor]) -> dict[str, float]:
    """Sizes that differ only by sampling error are pooled, so that like tensors share a group."""
    sizes = {
        own: own.init.size * (own.init_factor or math.nan)
        for own in tensors
        if own.parameter.requires_grad or own.base.role != "fixed"
    }
    pools: dict[str, list[list[ScaledTensor]]] = defaultdict(list)
    for tensor in sorted((own for own in sizes if sizes[own] > 0), key=lambda own: own.init.error):
        for pool in pools[tensor.base.role]:
            # A tensor of a fixed size may be pretrained, and keeps exactly the size that it has.
            is_drawn = tensor.init.is_noise and tensor.base.role != "fixed"
            error = math.hypot(tensor.init.error, pool[0].init.error) if is_drawn else 0.0
            if abs(math.log(sizes[tensor] / sizes[pool[0]])) <= max(min(4 * error, 0.05), 1e-5):
                pool.append(tensor)
                break
        else:
            pools[tensor.base.role].append([tensor])
    return {
        tensor.name: std
        for own in pools.values()
        for pool in own
        for std in [float(f"{fmean(map(sizes.__getitem__, pool)):.6g}")]
        for tensor in pool
    }


def _multipliers(scaled: ScaledModel) -> list[dict[str, Any]]:
    alike = defaultdict(list)
    for change, effect in scaled.multipliers():
        key = (effect.kind, effect.factor, change.on, change.value, change.attribute)
        alike[key].append(change.module)
    modules = [name for name, _ in scaled.model.named_modules()]
    return [
        {"patterns": _patterns(names, modules), "on": on, "value": value}
        | ({"attribute": attribute} if attribute else {})
        | {"kind": kind, "factor": factor, "modules": names}
        for (kind, factor, on, value, attribute), names in alike.items()
    ]


def _patterns(names: list[str], among: Collection[str]) -> list[str]:
    """Shell-style patterns that match these names and none of the others."""
    wanted, by_pattern = set(names), defaultdict(list)
    for name in names:
        by_pattern[starred(glob.escape(name))].append(name)
    patterns: list[str] = []
    for pattern, own in by_pattern.items():
        is_exact = len(own) > 1 and wanted.issuperset(matching(among, pattern))
        patterns += [pattern] if is_exact else map(glob.escape, own)
    return patterns


def _matched(entry: Mapping[str, Any], names: Collection[str]) -> list[str]:
    return list(dict.fromkeys(name for own in entry["patterns"] for name in matching(names, own)))


def _unmatched(entry: Mapping[str, Any], names: Collection[str]) -> list[str]:
    return [pattern for pattern in entry["patterns"] if not matching(names, pattern)]


def _is_stage(model: nn.Module, groups: list[Group]) -> bool:
    """Whether it lacks some tensors. Raises if it does, and is no pipeline stage."""
    names = named_tensors(model)
    if not (missing := [pattern for group in groups for pattern in _unmatched(group, names)]):
        return False
    outer = [group for group in groups if group.get("role") in ("input", "tied", "readout")]
    require_stage(model, missing, [p for own in outer for p in own["patterns"] if "*" not in p])
    if not all("shapes" in group for group in groups):
        raise ValueError(
            f"This model has no {listed(missing)}, and the settings have no shapes to confirm that "
            "it is a pipeline stage of theirs. Write them again."
        )
    return True


def _require_same_model(
    tensors: Mapping[str, nn.Parameter],
    members: list[list[str]],
    settings: Mapping[str, Any],
    is_stage: bool,
) -> None:
    size, named = settings["target"], [name for own in members for name in own]
    if odd := [name for name in tensors if named.count(name) != 1]:
        raise ValueError(f"{listed(odd)} must be in exactly one group of the settings.")
    if is_stage:
        for group, names in zip(settings["groups"], members, strict=True):
            shapes = set(map(tuple, group["shapes"]))
            if odd := [name for name in names if full_shape(tensors[name]) not in shapes]:
                raise ValueError(
                    f"The settings are for another model: at width {size['width']}, {odd[0]} "
                    f"does not have the shape {full_shape(tensors[odd[0]])}."
                )
    elif (count := count_parameters(tensors.values())) != size["parameters"]:
        raise ValueError(
            f"The settings are for a model of {size['parameters']:,} parameters, at width "
            f"{size['width']}, and this one has {count:,}."
        )
    if any(tensor.is_meta for tensor in tensors.values()):
        raise ValueError("Call to_empty and the model's own init before applying the settings.")


def _optimizer(groups: list[Group], members: list[list[nn.Parameter]]) -> torch.optim.Optimizer:
    parts = defaultdict(list)
    for group, tensors in zip(groups, members, strict=True):
        require_known(group["optimizer"], group)
        options = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in group.items()
            if key not in _NOT_FOR_THE_OPTIMIZER and value is not None
        }
        if unknown := options.keys() - defaults_of(group["optimizer"]).keys():
            raise ValueError(f"{group['optimizer']} takes no {', '.join(sorted(unknown))}.")
        if trainable := [tensor for tensor in tensors if tensor.requires_grad]:
            parts[group["optimizer"]].append({"params": trainable, **options})
    name = next((own for own in parts if rule_named(own).rest), groups[0]["optimizer"])
    return mark_scaled(make_optimizer(name, parts, {}))
