"""The constants that muP leaves free. Like the learning rate, they are tuned at the base width."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Real

from .._base.roles import ROLES
from .names import match
from .roles import TensorRole

SCALARS = ("init_scale", "embedding_multiplier", "output_multiplier", "attention_multiplier")


@dataclass(frozen=True, kw_only=True)
class Tunables:
    """See ``Parametrization``, whose arguments these are."""

    init_scale: float = 1.0
    embedding_multiplier: float = 1.0
    output_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    lr_factors: Mapping[str, float] = field(default_factory=dict)
    no_decay: Sequence[str] = ()

    def __post_init__(self) -> None:
        values = {name: getattr(self, name) for name in SCALARS}
        values |= {f"lr_factors[{key!r}]": value for key, value in self.lr_factors.items()}
        for name, value in values.items():
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if not (is_number and 0 < value < math.inf):
                raise ValueError(f"{name} must be a number above 0, not {value!r}.")
        patterns = (self.no_decay,) if isinstance(self.no_decay, str) else tuple(self.no_decay)
        object.__setattr__(self, "no_decay", patterns)
        object.__setattr__(self, "lr_factors", dict(self.lr_factors))

    def lr_factor(self, tensor: TensorRole) -> float:
        return math.prod(own for key, own in self.lr_factors.items() if _selects(key, tensor))

    def decays(self, tensor: TensorRole) -> bool:
        return not any(_selects(key, tensor) for key in self.no_decay)

    def require_effect(self, roles: Iterable[TensorRole], available: Sequence[str]) -> None:
        """Refuse a setting that would change nothing in this model."""
        for name in SCALARS:
            if getattr(self, name) != 1 and name not in available:
                raise ValueError(f"{name} would have no effect: {_MISSING[name]}")
        tensors = list(roles)
        names = [name for tensor in tensors for name in tensor.names]
        for option, keys in (("lr_factors", self.lr_factors), ("no_decay", self.no_decay)):
            for key in keys:
                if key not in ROLES:
                    match({key: None}, names, option)
                elif not any(_selects(key, tensor) for tensor in tensors):
                    raise ValueError(f"{option}= names the role {key!r}, which no tensor has.")


_MISSING = {
    "init_scale": "no weight matrix starts at random.",
    "embedding_multiplier": "found no embedding and no first layer whose output grows with width.",
    "output_multiplier": 'found no readout. Name it, as in overrides={"head.weight": "readout"}.',
    "attention_multiplier": "found no softmax attention. Name its modules with attention=.",
}


def _selects(key: str, tensor: TensorRole) -> bool:
    """A key is a role or a pattern. A tied tensor follows the input's rule, and counts as one."""
    if key in ROLES:
        return key == ("input" if tensor.role == "tied" else tensor.role)
    return any(fnmatchcase(name, key) for name in tensor.names)
