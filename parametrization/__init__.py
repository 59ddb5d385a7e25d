"""Turn an ordinary model into a scaled one: its init, multipliers and optimizer groups."""

from .absolute import apply_settings
from .core import Parametrization
from .empty import empty_weights
from .folding import fold_multipliers
from .fused_losses import move_multiplier
from .initialization import private_rng
from .schemes import SCHEMES, Rule, Scheme

__all__ = [
    "SCHEMES",
    "Parametrization",
    "Rule",
    "Scheme",
    "apply_settings",
    "empty_weights",
    "fold_multipliers",
    "move_multiplier",
    "private_rng",
]
