"""What both methods end in: by what power of width each use of a parameter is off."""

from __future__ import annotations

from dataclasses import dataclass

from ..schema.uses import Use
from ..tolerances import PLAIN, SAME
from .readings import Reading


@dataclass(frozen=True, kw_only=True)
class Rule:
    """An optimizer's step goes as ``lr * gradient ** gradient_power * weight ** weight_power``.

    Attributes:
        is_entrywise: Each entry moves against its own gradient, whatever the tensor's size.
        decay_follows_lr: A step shrinks a weight by lr x decay, and not by the decay alone.
    """

    gradient_power: float = 0.0
    weight_power: float = 0.0
    is_entrywise: bool = False
    decay_follows_lr: bool = True

    @classmethod
    def of(cls, values: dict[str, float]) -> Rule:
        """From the quantities that were measured of it."""
        return cls(
            gradient_power=values.get("gradient_power", 0.0),
            weight_power=values.get("weight_power", 0.0),
            is_entrywise="entrywise" in values,
            decay_follows_lr="independent_decay" not in values,
        )

    @property
    def is_sgd(self) -> bool:
        return round(self.gradient_power) == 1

    @property
    def leverage(self) -> float:
        """A multiplier moves the step by this power of itself: 1 under Adam, 2 under SGD."""
        return 1 + self.gradient_power - self.weight_power


@dataclass(frozen=True, kw_only=True)
class Residual:
    """One use of a parameter. Numbers are exponents of width; an error within tolerance is 0.

    Attributes:
        init: By how much the init, times its multipliers, is too large; None for a zero init.
        step: By how much the effective update is too large, once every ``init`` has been repaired
            by rescaling the weight. None if the parameter is not trained.
        epsilon: If epsilon holds the step back, by how much it is too large beside the gradient.
            ``step`` is without its effect.
        multiplier: The scalars that belong to this use, as observed.
        lr: The learning rate at the step that was judged; ``built_lr``, as its group was built.
        weight_decay: The group's setting, if it is above zero and kept apart from the gradient.
        coupled_decay: The same, if it is added to a gradient that the optimizer then normalises.
        real_gain: Of the real models, the size of the layer's output at init.
        real_update: Of the real models, a first update that nothing is known to distort.
        is_exact: The twin measured it.
    """

    use: Use
    init: float | None = 0.0
    step: float | None = None
    epsilon: float = 0.0
    multiplier: float = 0.0
    rule: Rule = Rule()
    lr: float | None = None
    built_lr: float | None = None
    weight_decay: float | None = None
    coupled_decay: float | None = None
    init_evidence: Reading | None = None
    step_evidence: Reading | None = None
    epsilon_evidence: Reading | None = None
    decay_evidence: Reading | None = None
    real_gain: Reading | None = None
    real_update: Reading | None = None
    is_exact: bool = False

    @property
    def is_off(self) -> bool:
        return bool(self.init or self.step or self.epsilon)

    def usual_lr(self, gradient_power: float, multiplier: float) -> float:
        """muP's exponent for the learning rate, from Adam's table (power 0) to SGD's (1)."""
        return gradient_power * (self.use.fan_out - multiplier) - self.use.fan_in - multiplier


@dataclass(frozen=True, kw_only=True)
class ScaleResidual:
    """By how much an attention scale, or a multiplier of no parameter's, is too large."""

    module: str
    error: float
    is_attention: bool
    evidence: Reading
    is_exact: bool = False


def plain_error(use: Use, error: float) -> float:
    """An error that is known exactly, in its plainest form, or 0 if it is within tolerance."""
    error = simplest(error, error_of_half=use.slack + SAME if use.slack else 0.0)
    return error if abs(error) > SAME else 0.0


def simplest(exponent: float, error: float = PLAIN, error_of_half: float = 0.0) -> float:
    """The plainest number within the error of a measured exponent: a half, or else a quarter."""
    half, quarter = (round(parts * exponent) / parts + 0.0 for parts in (2, 4))
    if abs(half - exponent) <= max(error, error_of_half):
        return half
    return quarter if abs(quarter - exponent) <= error else round(exponent, 2)
