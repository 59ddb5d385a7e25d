"""Turn an ordinary model into a scaled one: its init, multipliers and optimizer groups."""

from .._base.random_state import private_rng
from .absolute import apply_settings
from .core import Parametrization
from .empty import empty_weights
from .folding import fold_multipliers
from .fused_losses import move_multiplier
from .scaled_model import ScaledTensor
from .schemes import SCHEMES, Rule, Scheme
from .update_rules import UPDATE_RULES, UpdateRule

__all__ = [
    "SCHEMES",
    "UPDATE_RULES",
    "Parametrization",
    "Rule",
    "ScaledTensor",
    "Scheme",
    "UpdateRule",
    "apply_settings",
    "empty_weights",
    "fold_multipliers",
    "move_multiplier",
    "private_rng",
]
