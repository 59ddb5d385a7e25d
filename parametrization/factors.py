"""From a role and a rule to the numbers for one tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from .names import Shape
from .roles import TensorRole
from .schemes import Exponent, Rule, Scheme


@dataclass(frozen=True, kw_only=True)
class Factors:
    """Factors on the base model's values. None leaves a value as the model or optimizer has it.

    Attributes:
        multiplier: What the hooks at the tensor's sites apply.
        input_multiplier: The same, at its sites as an input.
        folded: A multiplier that had no site, and has gone into the other factors.
    """

    init: float | None
    multiplier: float
    adam_lr: float
    sgd_lr: float
    eps: float
    muon_norm: float | None
    input_multiplier: float = 1.0
    folded: float = 1.0

    def fold(self, factor: float) -> Factors:
        """The equivalent form that stores the tensor ``factor`` times as large."""
        if factor == 1:
            return self
        return replace(
            self,
            init=None if self.init is None else self.init * factor,
            adam_lr=self.adam_lr * factor,
            sgd_lr=self.sgd_lr * factor**2,
            eps=self.eps / factor,
            folded=self.folded * factor,
        )

    def on_reading(self, tensor: TensorRole, factor: float) -> Factors:
        """With a further multiplier where the tensor is summed over the width."""
        if tensor.sites:
            return replace(self, multiplier=self.multiplier * factor)
        undone = factor if tensor.role == "tied" else 1.0  # Its use as an input must not change.
        return replace(self.fold(factor), input_multiplier=self.input_multiplier / undone)

    def on_input(self, tensor: TensorRole, factor: float) -> Factors:
        """With a further multiplier where the tensor is an input, a gain or a bias."""
        if tensor.input_sites:
            return replace(self, input_multiplier=self.input_multiplier * factor)
        undone = factor if tensor.role == "tied" else 1.0
        return replace(self.fold(factor), multiplier=self.multiplier / undone)


def width_factors(scheme: Scheme, tensor: TensorRole, shape: Shape) -> Factors:
    fan_in, fan_out = tensor.ratios(shape)
    if tensor.role == "tied":
        return _tied(scheme, tensor, fan_out)
    factors = _evaluate(getattr(scheme, tensor.role), tensor.role, fan_in, fan_out)
    return factors if tensor.sites else replace(factors.fold(factors.multiplier), multiplier=1.0)


def with_depth(factors: Factors, alpha: float, depth_ratio: float) -> Factors:
    """Inside a block, the branch multiplier shrinks both the gradient and a step's effect.

    These make up for it, so that each block moves the stream by 1/depth.
    """
    step = depth_ratio ** (alpha - 1)
    return replace(
        factors,
        adam_lr=factors.adam_lr * step,
        sgd_lr=factors.sgd_lr * step * depth_ratio**alpha,
        eps=factors.eps * depth_ratio**-alpha,
        muon_norm=None if factors.muon_norm is None else factors.muon_norm * step,
    )


def with_experts(factors: Factors, count_ratio: float, top_k_ratio: float, step: float) -> Factors:
    """For an expert or a router, whose step is to be ``step`` times as large.

    A token's gradient is shared among its top-k experts. An expert's is the sum over the tokens
    that it sees, top-k / count of all, and goes as the root of their number.
    """
    gradient = (count_ratio * top_k_ratio) ** -0.5
    return replace(
        factors,
        adam_lr=factors.adam_lr * step,
        sgd_lr=factors.sgd_lr * step / gradient,
        eps=factors.eps * gradient,
        muon_norm=None if factors.muon_norm is None else factors.muon_norm * step,
    )


def _tied(scheme: Scheme, tensor: TensorRole, ratio: float) -> Factors:
    """The input's rule, and the multiplier that makes its step the size of a readout's."""
    embedding = _evaluate(scheme.input, "input", 1.0, ratio)
    embedding = embedding.fold(embedding.multiplier)
    readout = _evaluate(scheme.readout, "readout", ratio, 1.0)
    multiplier = readout.multiplier * readout.adam_lr / embedding.adam_lr
    embedding = replace(embedding, multiplier=1.0)
    return embedding if math.isclose(multiplier, 1) else embedding.on_reading(tensor, multiplier)


def _evaluate(rule: Rule, role: str, fan_in: float, fan_out: float) -> Factors:
    def power(exponent: Exponent) -> float:
        if isinstance(exponent, tuple):
            return fan_in ** exponent[0] * fan_out ** exponent[1]
        return float((fan_in if role in ("hidden", "readout") else fan_out) ** exponent)

    return Factors(
        init=None if rule.init is None else power(rule.init),
        multiplier=power(rule.multiplier),
        adam_lr=power(rule.adam_lr),
        sgd_lr=power(rule.sgd_lr),
        eps=power(rule.eps),
        muon_norm=None if rule.muon_norm is None else power(rule.muon_norm),
    )
