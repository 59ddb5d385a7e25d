"""Turn an ordinary model into a scaled one: its init, multipliers and optimizer groups."""

from .core import Parametrization
from .schemes import SCHEMES, Rule, Scheme

__all__ = ["SCHEMES", "Parametrization", "Rule", "Scheme"]
