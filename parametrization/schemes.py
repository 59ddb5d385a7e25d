"""Scaling rules, as data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from types import MappingProxyType

from .._base.roles import ROLES

Exponent = float | tuple[float, float]


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


@dataclass(frozen=True, kw_only=True)
class Rule:
    """How one kind of tensor scales, as exponents of its size over its size in the base model.

    A number is an exponent of the fan-in ratio for hidden and readout weights, and of the fan-out
    ratio for the rest. A pair gives both: ``(-1, 1)`` is the fan-out ratio over the fan-in ratio.

    Attributes:
        init: The standard deviation at init. None leaves the model's own init alone.
        multiplier: The factor on the tensor in the forward pass.
        adam_lr: The learning rate under Adam and AdamW.
        sgd_lr: The learning rate under SGD.
        eps: Adam's epsilon.
        muon_norm: The spectral norm of Muon's step, whichever ``adjust_lr_fn`` is in use.
            None leaves Muon's learning rate alone.
    """

    init: Exponent | None = None
    multiplier: Exponent = 0.0
    adam_lr: Exponent = 0.0
    sgd_lr: Exponent = 0.0
    eps: Exponent = 0.0
    muon_norm: Exponent | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            parts = value if isinstance(value, tuple) and len(value) == 2 else (value,)
            if not (value is None and field.default is None) and not all(map(_is_number, parts)):
                raise ValueError(
                    f"Rule.{field.name} must be an exponent or a (fan-in, fan-out) pair of them, "
                    f"not {value!r}."
                )
        if self.init is None and self.multiplier:
            raise ValueError(
                "A Rule with a multiplier needs an init too: 0 keeps the base model's."
            )


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """A rule for each role, and for what lies between the tensors.

    Attributes:
        input: Weights whose fan-out grows and whose fan-in does not, embeddings included.
        hidden: Weights between two growing sizes, and key and value projections of any size.
        readout: Weights whose fan-in grows and whose fan-out does not, routers included.
        vector: Biases and gains that grow.
        fixed: Tensors that do not grow.
        attention: The attention scale, as an exponent of the head size. None keeps the model's.
        depth_alpha: Residual branches take ``depth ** -alpha``, and the tensors in their blocks
            the learning rates and epsilon that go with it. None applies no rule along depth.
        expert_lr: An expert's learning rate, as an exponent of the share of tokens that it sees.
            With any number, the gates are scaled to keep their sum, and epsilon and SGD's learning
            rate follow the experts' gradients. None applies no rule along experts.
    """

    input: Rule = Rule()
    hidden: Rule = Rule()
    readout: Rule = Rule()
    vector: Rule = Rule()
    fixed: Rule = Rule()
    attention: float | None = None
    depth_alpha: float | None = None
    expert_lr: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in ROLES and not isinstance(value, Rule):
                raise ValueError(f"Scheme.{field.name} must be a Rule, not {value!r}.")
            if field.name not in ROLES and value is not None and not _is_number(value):
                raise ValueError(f"Scheme.{field.name} must be a number or None, not {value!r}.")


# Gradient entries of every tensor that grows fall as 1/width, and epsilon follows them.
_MUP = Scheme(
    input=Rule(init=0, sgd_lr=1, eps=-1),
    hidden=Rule(init=-0.5, adam_lr=-1, sgd_lr=(-1, 1), eps=(0, -1), muon_norm=(-0.5, 0.5)),
    readout=Rule(init=0, multiplier=-1, sgd_lr=1, eps=-1),
    vector=Rule(init=0, sgd_lr=1, eps=-1),
    fixed=Rule(init=0),
    attention=-1,
    expert_lr=0,
)


def _one_lr(matrix: Rule) -> Scheme:
    constant = Rule(init=0)
    return Scheme(input=constant, hidden=matrix, readout=matrix, vector=constant, fixed=constant)


SCHEMES: Mapping[str, Scheme] = MappingProxyType(
    {
        "mup": _MUP,
        "sp": Scheme(),
        "sp_fan_in": _one_lr(Rule(init=-0.5)),
        "sp_constant": _one_lr(Rule(init=0)),
        "ntk": _one_lr(Rule(init=0, multiplier=-0.5)),
        "depth_mup": replace(_MUP, depth_alpha=0.5),
        "completep": replace(_MUP, depth_alpha=1.0),
    }
)
