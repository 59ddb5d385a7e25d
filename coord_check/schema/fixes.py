"""A fix, as data that can be applied and as an instruction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..._base.names import abbreviate

Setting = Literal["init", "multiplier", "lr", "eps", "weight_decay", "attention_scale"]
OF_STEPS = ("lr", "eps", "weight_decay")
"""The settings that an optimizer holds. The others change the forward pass."""
_SETTINGS = {
    "init": "the initial values",
    "multiplier": "the output",
    "lr": "the learning rate",
    "eps": "the epsilon",
    "weight_decay": "the weight decay",
    "attention_scale": "the attention scale",
}


@dataclass(frozen=True, kw_only=True)
class Fix:
    """Multiply a setting of each of the names by ``(width / base width) ** exponent``.

    A multiplier scales what the named parameter adds to its layer's output. An attention scale, and
    a multiplier that belongs to no parameter, go by a module's name. Along another axis, read that.

    Attributes:
        setting: ``init``, ``multiplier``, ``lr``, ``eps``, ``weight_decay`` or ``attention_scale``.
        use: Which use a multiplier is for, where a tied table has one name for both.
    """

    names: tuple[str, ...]
    setting: Setting
    exponent: float
    use: Literal["", "embedding", "readout"] = ""

    def describe(self, axis: str = "width", base: str = "base") -> str:
        """The fix as an instruction."""
        ratio, power = f"{axis}/{base}", abs(self.exponent)
        factor = {1.0: ratio, 0.5: f"sqrt({ratio})"}.get(power, f"({ratio})^{power:g}")
        verb = "Multiply" if self.exponent > 0 else "Divide"
        names = abbreviate(self.names, limit=len(self.names))
        if self.use:
            names += f", as the {self.use},"
        return f"{verb} {_SETTINGS[self.setting]} of {names} by {factor}."


@dataclass(frozen=True, kw_only=True)
class GradientGrowth:
    """The exponents of width of a parameter's gradient: of each entry, and of their number."""

    name: str
    entry: float
    count: float


@dataclass(frozen=True, kw_only=True)
class Changes:
    """What is changed in the model of each size, and leaves that of the size ``base`` as it is.

    Attributes:
        gradients: With these, clipping goes by the norm that the gradients would have at the base.
    """

    base: float
    fixes: tuple[Fix, ...] = ()
    gradients: tuple[GradientGrowth, ...] = ()
