"""What an optimizer does with a gradient, measured on a fresh one with a tiny parameter.

Neither its name nor its keys can tell: LAMB, Adadelta and many a Muon have an ``eps``, as Adam has.
"""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..._base.isolation import eager
from ..._base.random_state import random_state_kept
from ..._base.tensors import map_tensors
from ..engines.base import PendingUpdate
from ..tolerances import FELT, HALFWAY, NEAR, SAME_DIRECTION, TRACE, VANISHING

# Gradients far above any epsilon, and far below it.
_LARGE, _TINY = 100.0, 1e-15
_STEPS_TO_SETTLE = 8
_OF_ONE_RUN = ("params", "param_names", "initial_lr")
_WEIGHT = 0.02
_BY_CLASS: WeakKeyDictionary[type, dict[str, dict[str, float]]] = WeakKeyDictionary()
_BY_OPTIMIZER: WeakKeyDictionary[Any, dict[Any, dict[str, float]]] = WeakKeyDictionary()


def update_rule(update: PendingUpdate) -> dict[str, float]:
    """The rule as rows of a frame, or none if this optimizer cannot be built a second time.

    The step goes as ``lr * gradient ** gradient_power * weight ** weight_power``. It is
    ``entrywise`` if each entry moves against its own gradient, whatever the tensor's size. ``eps``
    is the gradient at which a step is halved, and ``l2_decay`` marks decay added to the gradient.
    ``independent_decay`` ignores the learning rate, and ``rank_sensitive`` steps depend on how
    many directions the gradient has. The rule is that of the first step after the ``idle_steps``.
    """
    try:
        rules = _BY_OPTIMIZER.setdefault(update.optimizer, {})
        flags = tuple(own for own in update.group.items() if isinstance(own[1], bool | str))
        place = id(update.parameter), flags, update.group.get("eps")
        if place not in rules:
            probe, rules[place] = _Probe.of(update), {}
            known = _BY_CLASS.setdefault(probe.kind, {})
            if (key := repr(probe)) not in known:
                with _unobserved(probe.device):
                    known[key] = _measure(probe)
            rules[place] = known[key]
    except Exception:  # The optimizer's own code may raise anything. Its updates are still judged.
        return {}
    return rules[place]


@dataclass(frozen=True)
class _Probe:
    kind: type
    arguments: dict[str, Any]
    group: dict[str, Any]
    long_axes: tuple[bool, ...]
    device: torch.device
    idle_steps: int = 0

    @classmethod
    def of(cls, update: PendingUpdate) -> _Probe:
        group = {key: value for key, value in update.group.items() if key not in _OF_ONE_RUN}
        group |= {"lr": 0.1} if group.get("lr") is not None else {}
        group |= {"weight_decay": 0.0} if "weight_decay" in group else {}
        # An argument may be kept as an attribute, as `adamw_mode` is kept as `adam_w_mode`.
        kept = {key.replace("_", ""): v for key, v in (vars(update.optimizer) | group).items()}
        kind, names = (
            type(update.optimizer),
            list(inspect.signature(type(update.optimizer)).parameters),
        )
        arguments = {
            name: kept[key] for name in names[1:] if (key := name.replace("_", "")) in kept
        }
        if not all(
            isinstance(v, int | float | str | tuple | list | None) for v in arguments.values()
        ):
            arguments = {name: value for name, value in arguments.items() if name in group}
        held = update.group.get("params") or [update.parameter]
        return cls(kind, arguments, group, _long_axes(update.parameter.shape), held[0].device)

    def tensor(self, seed: int, size: int = 8) -> Tensor:
        shape = [size if is_long else 1 for is_long in self.long_axes]
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
        return (values + values.sign()).to(self.device, torch.float32)

    def copies(self, tensor: Tensor, count: int) -> Tensor:
        """As a twin holds it."""
        for axis, is_long in enumerate(self.long_axes):
            tensor = tensor.repeat_interleave(count if is_long else 1, axis)
        return tensor

    def step(self, weight: Tensor, gradient: Tensor, steps: int = 1, **changes: float) -> Tensor:
        """The last of some steps of a new optimizer."""
        parameter = torch.nn.Parameter(weight.clone())
        # An optimizer may count in a tensor or a list of its group, which is the real run's.
        group, arguments = map_tensors(torch.clone, (self.group, self.arguments))
        optimizer = self.kind([group | changes | {"params": [parameter]}], **arguments)
        # A basis that was taken from the gradient itself would make it diagonal.
        other = gradient.flip(list(range(gradient.ndim)))
        for own in [other] * self.idle_steps + [gradient] * steps:
            before, parameter.grad = parameter.detach().clone(), own.clone()
            optimizer.step()
        return parameter.detach() - before


def _long_axes(shape: torch.Size) -> tuple[bool, ...]:
    """Those that the probe's tensor has too, so that a stack of matrices stays one."""
    if len(shape) <= 3:
        return (True,) * max(len(shape), 1)
    longest = sorted(range(len(shape)), key=lambda axis: -shape[axis])[:2]
    return tuple(axis in longest for axis in range(len(shape)))


def _measure(probe: _Probe) -> dict[str, float]:
    """SOAP and ADOPT only fill their state from the first gradient."""
    weight, gradient = _WEIGHT * probe.tensor(0), _LARGE * probe.tensor(1)
    idle = next(n for n in range(_STEPS_TO_SETTLE) if probe.step(weight, gradient, n + 1).any())
    rule = _rule(replace(probe, idle_steps=idle), weight, gradient)
    return rule | ({"idle_steps": float(idle)} if idle else {})


def _rule(probe: _Probe, weight: Tensor, gradient: Tensor) -> dict[str, float]:
    step = probe.step(weight, gradient)

    def power(doubled: Tensor, plain: Tensor = step) -> float:
        ratio = doubled.square().mean() / plain.square().mean()
        return round(6 * math.log2(ratio)) / 12

    rule = {
        "gradient_power": power(probe.step(weight, 2 * gradient)),
        "weight_power": power(probe.step(2 * weight, gradient)),
    }
    larger = _WEIGHT * probe.tensor(0, 64), _LARGE * probe.tensor(1, 64)
    if _follows_signs(probe) and abs(power(probe.step(*larger))) < -VANISHING:
        rule["entrywise"] = 1.0
    elif len(probe.long_axes) > 1 and (_is_rank_sensitive(probe) or _differs_on_a_twin(probe)):
        rule["rank_sensitive"] = 1.0
    if "weight_decay" in probe.group and _has_independent_decay(probe):
        rule["independent_decay"] = 1.0
    if round(rule["gradient_power"]) == 1:
        later = [probe.step(weight, k * gradient, _STEPS_TO_SETTLE) for k in (2, 1)]
        return rule | ({"starts_as_sgd": 1.0} if round(power(*later)) == 0 else {})
    if "weight_decay" in probe.group:
        small = _WEIGHT * probe.tensor(1)
        added = probe.step(weight, small + weight)
        if (
            probe.step(weight, small, weight_decay=1.0) - added
        ).norm() < SAME_DIRECTION * added.norm():
            rule["l2_decay"] = 1.0
    if "entrywise" in rule and not rule["gradient_power"] and not rule["weight_power"]:
        rule["eps"] = _epsilon(probe, gradient.sign())
        if _is_sized_by_eps(probe, weight, gradient):
            rule["sized_by_eps"] = 1.0
    return rule


def _is_sized_by_eps(probe: _Probe, weight: Tensor, gradient: Tensor) -> bool:
    """Adadelta's ``eps`` is the size of its steps, and no guard against a division by zero."""
    if not isinstance(probe.group.get("eps"), float):
        return False
    plain, without = (probe.step(weight, gradient, eps=own) for own in (probe.group["eps"], _TINY))
    return bool(without.norm() < (1 - NEAR) * plain.norm())


def _follows_signs(probe: _Probe) -> bool:
    """On a gradient of nearly rank one, where an orthogonalized step does not."""
    gradient = _LARGE * probe.tensor(1).abs()
    for axis in range(gradient.ndim):
        gradient.movedim(axis, 0)[1::2] *= -1
    return bool((probe.step(_WEIGHT * probe.tensor(0), gradient) * gradient < 0).all())


def _differs_on_a_twin(probe: _Probe) -> bool:
    """Whether a twin's step has another direction, as where Dion adds some that no gradient has."""
    # Shampoo's epsilon hides the rounding errors of a small gradient.
    weight, gradient = _WEIGHT * probe.tensor(0), _WEIGHT * probe.tensor(1)
    narrow = probe.copies(probe.step(weight, gradient), 2)
    wide = probe.step(probe.copies(weight, 2), probe.copies(gradient, 2))
    return bool(torch.cosine_similarity(narrow.flatten(), wide.flatten(), 0) < 1 - NEAR)


def _is_rank_sensitive(probe: _Probe) -> bool:
    """Whether a faint tail of further directions changes the step along the main ones.

    A twin's gradient has only the narrow model's rank, and a real one has that tail.
    """
    weight, tail = _WEIGHT * probe.tensor(0, 32), probe.tensor(2, 32)
    main = probe.copies(probe.tensor(1, 4), 8)
    plain, tailed = ((probe.step(weight, main + k * tail) * main).sum() for k in (0, NEAR))
    return bool(abs(math.log(abs(tailed / plain), 8)) > HALFWAY)


def _has_independent_decay(probe: _Probe) -> bool:
    weight, gradient = _WEIGHT * probe.tensor(0), _LARGE * probe.tensor(1)

    def decay(lr: float) -> float:
        steps = [probe.step(weight, gradient, lr=lr, weight_decay=own) for own in (0.1, 1e-20)]
        return float(((steps[0] - steps[1]) * weight).sum() / weight.square().sum())

    return abs(first := decay(1e-3)) > FELT and math.isclose(first, decay(2e-3), rel_tol=NEAR)


def _epsilon(probe: _Probe, signs: Tensor) -> float:
    """From ``step = full * gradient / (gradient + eps)``. Under Adam it is the group's own."""
    full, held = (probe.step(0 * signs, k * signs).abs().mean().item() for k in (_LARGE, _TINY))
    measured, own = _TINY * max(full / held - 1, 0) if held else math.nan, probe.group.get("eps")
    if isinstance(own, float) and (
        not held or math.isclose(measured, own, rel_tol=TRACE, abs_tol=1e-18)
    ):
        return own
    return measured if held else 0.0


class _NoCollectives(TorchDispatchMode):
    """Other ranks may not be probing, and would never answer."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("The optimizer talks to other ranks.")
        return func(*args, **(kwargs or {}))


@contextmanager
def _unobserved(device: torch.device) -> Iterator[None]:
    """Keep the probe from the run's random numbers, its other ranks, and global step hooks."""
    scope = vars(inspect.getmodule(torch.optim.Optimizer.step))
    hooks = {
        name: scope[name]
        for name in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
    }
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    scope.update({name: {} for name in hooks})
    try:
        with (
            random_state_kept(device),
            eager(),  # Another shape would make a compiled step recompile for dynamic ones.
            torch.autocast(device.type, enabled=False),
            warnings.catch_warnings(),
            _NoCollectives() if has_ranks else nullcontext(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        scope.update(hooks)
