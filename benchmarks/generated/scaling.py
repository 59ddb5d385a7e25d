"""muP by algebra: what each tensor's settings should be, and how far given ones are from that.

A tensor acts as its values times its multiplier. That product starts at `Weight.size`, and a step
changes its layer's output by the same amount at every width. All numbers are factors on the base
width's, and m is width / base width.
"""

import math
from dataclasses import dataclass, replace

FORMS = {
    "output multiplier": {"readout": -1, "inner": -1},
    "no multipliers": {},
    "unit init": {"hidden": -0.5, "readout": -1, "inner": -1},
    "one init": {"input": 0.5, "readout": -0.5, "inner": -0.5},
}
"""Equivalent forms of muP, as the power of m in each role's multiplier."""


@dataclass(frozen=True)
class Size:
    """The length of an axis, and the factor by which the rules take it to have grown."""

    n: int
    ratio: float = 1.0

    def __mul__(self, times):
        return Size(self.n * times, self.ratio)


@dataclass(frozen=True, kw_only=True)
class Weight:
    """What a layer declares of a parameter.

    Attributes:
        role: input, hidden, readout, inner (a readout inside the model), latent (the same, but
            at full size from the start), vector or fixed.
        fan_in: The growth of the axis that is summed over. `fan_out` is that of the others.
        std: With `mean`, its init at the base width.
        takes_multiplier: Its layer applies one, of any size.
        implied: The multiplier that its layer has by construction, as under weight norm.
        is_normed: A norm undoes its size, so only its step beside its init matters.
    """

    role: str
    fan_in: float = 1.0
    fan_out: float = 1.0
    std: float = 0.0
    mean: float = 0.0
    is_matrix: bool = False
    takes_multiplier: bool = False
    implied: float = 1.0
    is_normed: bool = False

    @property
    def size(self):
        """Independent entries add up in quadrature, and a readout's, which align, in full."""
        return self.fan_in ** (-0.5 if self.role in ("hidden", "latent") else -1)

    @property
    def starts_at_zero(self):
        return not (self.std or self.mean)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One tensor's, under the names that a fix has for them."""

    init: float
    multiplier: float
    lr: float = 1.0
    eps: float = 1.0
    weight_decay: float = 1.0

    def times(self, powers, m):
        return replace(self, **{key: getattr(self, key) * m**own for key, own in powers.items()})


def right_settings(weight, rule, form, m):
    """With the same shrinkage in each step at every width, and epsilon following the gradient."""
    multiplier = m ** FORMS[form].get(weight.role, 0) if weight.takes_multiplier else weight.implied
    settings = Settings(init=weight.size / multiplier, multiplier=multiplier)
    lr = 1 / rule.effect(weight, settings)
    return replace(settings, lr=lr, eps=gradient(weight, settings), weight_decay=1 / lr)


def gradient(weight, settings):
    """The size of its entries. The units that a tensor feeds share the loss's gradient."""
    return settings.multiplier / weight.fan_out


def errors(weight, rule, settings, m):
    """The powers of m by which these settings are too large. All are 0 in muP."""
    if weight.is_normed:
        settings = replace(settings, multiplier=weight.size / settings.init)
    factors = {
        "init": 1.0 if weight.starts_at_zero else settings.init * settings.multiplier / weight.size,
        "step": settings.lr * rule.effect(weight, settings),
        "eps": settings.eps / gradient(weight, settings),
        "shrinkage": settings.lr * settings.weight_decay,
    }
    return {key: math.log(factor, m) for key, factor in factors.items()}
