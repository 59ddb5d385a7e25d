"""The surveyed base model, set against one model of another size."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from .factors import Factors, width_factors, with_depth
from .initialization import Draws, Init, rescale
from .multipliers import scale_output, scale_weight
from .names import Shape, full_shape, is_within, listed, named_tensors
from .roles import TensorRole
from .schemes import Scheme
from .stamp import Multipliers
from .survey import Survey


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One parameter of the model, with what it is in the base model and how it differs."""

    name: str
    tensor: nn.Parameter
    base: TensorRole
    init: Init
    factors: Factors

    @property
    def shape(self) -> Shape:
        return full_shape(self.tensor)

    @property
    def init_factor(self) -> float | None:
        """Chosen values are left alone, except that they take a folded multiplier."""
        if self.init.is_noise or self.factors.init is None:
            return self.factors.init
        return self.factors.folded if self.factors.folded != 1 and self.init.size else None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a scheme does to ``model``.

    Attributes:
        survey: The base width, at the model's depth.
        base: The base width, at the base depth.
    """

    model: nn.Module
    scheme: Scheme
    survey: Survey
    base: Survey
    width_ratio: float
    depth_ratio: float

    def entries(self) -> list[Entry]:
        tensors, roles = named_tensors(self.model), self.survey.roles
        known = {tensors[name] for name in roles if name in tensors}
        odd = [name for name, tensor in tensors.items() if tensor not in known]
        if odd := odd + [name for name in roles if name not in tensors]:
            raise ValueError(
                f"This model and the one that build makes differ in {listed(odd)}. Rules are kept "
                "by name: add, rename or untie parameters inside build."
            )
        return [self._entry(name, tensors[name]) for name in roles]

    def _entry(self, name: str, tensor: nn.Parameter) -> Entry:
        role, shape = self.survey.roles[name], full_shape(tensor)
        fixed = [axis for axis in range(len(role.shape)) if axis not in role.growing]
        if len(shape) != len(role.shape) or any(shape[a] != role.shape[a] for a in fixed):
            raise ValueError(
                f"{name} has the shape {shape}, against {role.shape} in the base model, and "
                "differs in a size that seemed not to grow. If that size is rounded, take a "
                "larger base_width; if the tensor is flattened, make the optimizer first."
            )
        factors, init = width_factors(self.scheme, role, shape), self.survey.inits[name]
        if self.scheme.depth_alpha is not None:
            # From the base depth, or an init that shrinks with depth would count it twice.
            init = self.base.inits.get(self.survey.counterpart(name, self.base), init)
            if self.survey.block_of(name) is not None:
                on_stream = any(is_within(name, norm) for norm in self.survey.stream_norms)
                alpha = 0.0 if on_stream else self.scheme.depth_alpha  # No multiplier follows it.
                factors = with_depth(factors, alpha, self.depth_ratio)
        return Entry(name=name, tensor=tensor, base=role, init=init, factors=factors)

    @property
    def is_base(self) -> bool:
        return self.width_ratio == 1 and (self.depth_ratio == 1 or self.scheme.depth_alpha is None)

    @property
    def branch_multiplier(self) -> float:
        return self.depth_ratio ** -(self.scheme.depth_alpha or 0.0)

    def _lookup_multiplier(self, name: str) -> float:
        weight = self.model.get_parameter(f"{name}.weight")
        entry = next(entry for entry in self.entries() if entry.tensor is weight)
        return (entry.shape[1] / entry.base.shape[1]) ** -self.survey.lookups[name]

    def rescale_init(self, draws: Draws) -> None:
        for entry in self.entries():
            if not self.is_base and entry.init_factor is not None and not entry.tensor.is_meta:
                rescale(entry.tensor, entry.init, entry.init_factor, draws)

    def attach_multipliers(self) -> Multipliers:
        entries, done = self.entries(), Multipliers()
        if self.is_base:
            return done
        for entry in entries:
            for site in entry.base.sites:
                scale_weight(self.model.get_submodule(site), entry.factors.multiplier)
                done.weights[site] = entry.factors.multiplier
        for name in self.survey.lookups:
            scale_weight(self.model.get_submodule(name), factor := self._lookup_multiplier(name))
            done.weights[name] = done.weights.get(name, 1.0) * factor
        for name, scale in self.survey.attention.items():
            module = self.model.get_submodule(name)
            ratio = scale.head_ratio(module, self.width_ratio)
            done.attention[name] = scale.apply(module, ratio, self.scheme.attention or 0.0)
        for name in self.survey.branches:
            scale_output(self.model.get_submodule(name), self.branch_multiplier)
            done.branches[name] = self.branch_multiplier
        return done

    def module_rows(self) -> list[dict[str, Any]]:
        """For ``explain``: the multipliers that belong to no tensor."""
        rows = []
        for name, power in self.survey.lookups.items():
            factor, note = self._lookup_multiplier(name), f"cancels the model's width^{power:g}"
            rows.append({"name": name, "role": "lookup", "multiplier": factor, "note": note})
        for name, scale in self.survey.attention.items():
            ratio = scale.head_ratio(self.model.get_submodule(name), self.width_ratio)
            factor = ratio ** (self.scheme.attention or 0.0)
            note = "" if math.isnan(scale.scale) else f"scale {scale.scale * factor:.4g}"
            rows.append({"name": name, "role": "attention", "multiplier": factor, "note": note})
        for name in self.survey.branches:
            factor = self.branch_multiplier
            rows.append({"name": name, "role": "residual", "multiplier": factor, "note": ""})
        return rows
