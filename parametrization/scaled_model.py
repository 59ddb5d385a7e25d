"""The base model, set against one model of another size."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from torch import nn

from .._base.applying.multipliers import Multiplier
from .._base.names import is_within
from .._base.sharding import full_shape
from .base_model import BaseModel
from .factors import Factors, width_factors, with_depth, with_experts
from .initialization import Draws, Init, rescale
from .multipliers import Effect
from .names import Shape, listed, named_tensors
from .roles import TensorRole
from .schemes import Scheme
from .stages import require_stage
from .tunables import Tunables


@dataclass(frozen=True, kw_only=True, eq=False)
class ScaledTensor:
    """One parameter of the model, with what it is in the base model and how it differs.

    Attributes:
        base: Its ``role``, ``shape`` and ``fan_in`` axes in the base model.
        factors: On the base model's ``init``, ``adam_lr``, ``sgd_lr``, ``eps`` and ``muon_norm``.
        init_scale: The tuned factor on its init.
        tuned_size: The factor that all the tunables put on its values, with any that are folded in.
        scales_lr: False under a scheme with one learning rate for all tensors.
    """

    name: str
    parameter: nn.Parameter
    base: TensorRole
    init: Init
    factors: Factors
    init_scale: float
    tuned_size: float
    lr_factor: float
    decays: bool
    scales_lr: bool

    @property
    def shape(self) -> Shape:
        return full_shape(self.parameter)

    @property
    def init_factor(self) -> float | None:
        """Chosen values are left alone, except that they take a folded multiplier."""
        if self.init.is_noise or self.base.direction or self.factors.init is None:
            return self.factors.init
        return self.factors.folded if self.factors.folded != 1 and self.init.size else None


@dataclass(frozen=True, kw_only=True)
class ScaledModel:
    """What a scheme does to ``model``.

    Attributes:
        narrow: The base width, at the model's depth and number of experts.
        few_experts: The same, with the base number of experts.
        base: The base size along every axis.
        gate_multiplier: On each expert's output. It is folded into the expert's last layer.
        is_stage: Whether the model may have lost some tensors, as a pipeline stage has.
    """

    model: nn.Module
    scheme: Scheme
    tunables: Tunables
    narrow: BaseModel
    few_experts: BaseModel
    base: BaseModel
    width_ratio: float
    depth_ratio: float
    gate_multiplier: float
    is_stage: bool = False

    def tensors(self) -> list[ScaledTensor]:
        named, roles = named_tensors(self.model), self.narrow.roles
        missing = [name for role in roles.values() for name in role.names if name not in named]
        for name, role in roles.items():  # The last stage knows a tied table by its other name.
            if held := [alias for alias in role.names if alias in named]:
                named[name] = named[held[0]]
        known = {named[name] for name in roles if name in named}
        odd = [name for name, tensor in named.items() if tensor not in known]
        if not self.is_stage:
            odd += missing
        if odd:
            raise ValueError(
                f"This model and the one that build makes differ in {listed(odd)}. Rules are kept "
                "by name: add, rename or untie parameters inside build."
            )
        if missing:
            ends = [role for role in roles.values() if role.is_first or role.is_last]
            require_stage(self.model, missing, [name for role in ends for name in role.names])
        return [self._tensor(name, named) for name in roles if name in named]

    def _tensor(self, name: str, named: dict[str, nn.Parameter]) -> ScaledTensor:
        role, shape = self.narrow.roles[name], full_shape(named[name])
        fixed = [axis for axis in range(len(role.shape)) if axis not in role.growing]
        if len(shape) != len(role.shape) or any(shape[a] != role.shape[a] for a in fixed):
            raise ValueError(
                f"{name} has the shape {shape}, against {role.shape} in the base model, and "
                "differs in a size that seemed not to grow. If that size is rounded, take a "
                "larger base_width; if the tensor is flattened, make the optimizer first."
            )
        factors, init = self._by_size(name, named), self._base_init(name)
        weight = self.narrow.inits[role.direction or name]
        scale = self.tunables.init_scale if weight.is_random_matrix else 1.0
        tuned = self._tuned(role, factors)
        return ScaledTensor(
            name=name,
            parameter=named[name],
            base=role,
            init=replace(init, is_noise=False) if role.direction else init,
            factors=replace(tuned, init=None if tuned.init is None else tuned.init * scale),
            init_scale=scale,
            tuned_size=scale * tuned.folded / factors.folded,
            lr_factor=self.tunables.lr_factor(role),
            decays=self.tunables.decays(role),
            scales_lr=self.scheme.hidden.adam_lr != 0,
        )

    def _base_init(self, name: str) -> Init:
        """At the base size, or an init that follows depth or experts would count them twice."""
        init, mixtures = self.narrow.inits[name], self.narrow.mixtures
        if mixtures:
            name = name if name in self.few_experts.inits else mixtures.experts[name]
            init = self.few_experts.inits[name]
        if self.scheme.depth_alpha is None:
            return init
        return self.base.inits.get(self.narrow.counterpart(name, self.base), init)

    def _by_size(self, name: str, named: dict[str, nn.Parameter]) -> Factors:
        role, shape = self.narrow.roles[name], full_shape(named[name])
        factors = width_factors(self.scheme, role, shape)
        if role.direction and factors.init is not None:
            # A weight norm's magnitude is a gain, stored times the norm of its direction.
            whole, base = full_shape(named[role.direction]), self.narrow.roles[role.direction]
            count = math.prod(whole) / math.prod(base.shape) / math.prod(role.ratios(shape))
            size = self._by_size(role.direction, named).init or 1.0
            factors = factors.fold(size * math.sqrt(count))
        for site, power in self.narrow.builtin.items():
            if site.name == name:
                ratio = role.growth(shape) or self.width_ratio
                factors = _cancelled(factors, role, site.place, ratio**-power)
        if self.scheme.depth_alpha is not None and self.narrow.block_of(name) is not None:
            on_stream = any(is_within(name, norm) for norm in self.narrow.stream_norms)
            alpha = 0.0 if on_stream else self.scheme.depth_alpha  # No multiplier follows it.
            factors = with_depth(factors, alpha, self.depth_ratio)
        return self._along_experts(name, factors)

    def _along_experts(self, name: str, factors: Factors) -> Factors:
        own, base = self.narrow.mixtures, self.base.mixtures
        if own is None or base is None or not (name in own.experts or name in own.routers):
            return factors
        count, top_k = own.count / base.count, own.top_k / base.top_k
        step = (top_k / count) ** (self.scheme.expert_lr or 0.0) if name in own.experts else 1.0
        factors = with_experts(factors, count, top_k, step)
        return factors.fold(self.gate_multiplier) if name in own.last else factors

    def _tuned(self, role: TensorRole, factors: Factors) -> Factors:
        if role.is_first:
            factors = factors.on_input(role, self.tunables.embedding_multiplier)
        if role.is_last:
            factors = factors.on_reading(role, self.tunables.output_multiplier)
        return factors

    @property
    def is_base(self) -> bool:
        is_deep = self.depth_ratio != 1 and self.scheme.depth_alpha is not None
        has_other_experts = self.narrow.mixtures != self.few_experts.mixtures
        return self.width_ratio == 1 and not is_deep and not has_other_experts

    @property
    def branch_multiplier(self) -> float:
        return self.depth_ratio ** -(self.scheme.depth_alpha or 0.0)

    def rescale_init(self, draws: Draws, *, is_own_init: bool = True) -> None:
        """``is_own_init``: whether the weights are as ``build`` makes them."""
        for tensor in self.tensors():
            is_measured = not (self.is_base and is_own_init)
            wanted = None
            if is_measured and tensor.init_factor is not None and tensor.init.size > 0:
                wanted = replace(tensor.init, size=tensor.init.size * tensor.init_factor)
            if not tensor.parameter.is_meta and (wanted or tensor.tuned_size != 1):
                rescale(tensor.parameter, wanted, tensor.tuned_size, draws)

    def multipliers(self) -> list[tuple[Multiplier, Effect]]:
        """Each change that the forward pass of the plain model needs, and what it amounts to."""
        found = []
        for tensor in self.tensors():
            factors = dict.fromkeys(tensor.base.sites, tensor.factors.multiplier)
            factors |= dict.fromkeys(tensor.base.input_sites, tensor.factors.input_multiplier)
            for name, factor in factors.items():
                # Scaling a linear layer's input scales its weight and spares its bias.
                is_table = isinstance(self.model.get_submodule(name), nn.Embedding)
                change = Multiplier(module=name, on="output" if is_table else "input", value=factor)
                found.append((change, Effect("layer", name, factor)))
        for name, scale in self.narrow.attention.items():
            module, tuned = self.model.get_submodule(name), self.tunables.attention_multiplier
            ratio = scale.head_ratio(module, self.width_ratio)
            change, factor = scale.multiplier(name, module, ratio, self.scheme.attention, tuned)
            found.append((change, Effect("attention", name, factor)))
        for name in self.narrow.branches:
            change = Multiplier(module=name, on="output", value=self.branch_multiplier)
            found.append((change, Effect("residual", name, self.branch_multiplier)))
        return [
            (change, effect)
            for change, effect in found
            # What an "sdpa" module's own scale is at this width is not known.
            if not math.isclose(effect.factor, 1) or (change.on == "sdpa" and not self.is_base)
        ]


def _cancelled(factors: Factors, role: TensorRole, place: str, factor: float) -> Factors:
    """A factor of the model's own is undone on its own side, so that no activation grows."""
    if place == "output" and role.role not in ("readout", "tied"):
        return factors.fold(factor)
    if place == "embedding" or role.role not in ("hidden", "readout", "tied"):
        return factors.on_input(role, factor)
    return factors.on_reading(role, factor)
