"""The typed config of the ``mupcheck`` command, and its presets."""

from .loader import PRESETS, load_config, revise
from .schema import Config

__all__ = ["PRESETS", "Config", "load_config", "revise"]
