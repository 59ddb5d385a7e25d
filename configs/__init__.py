"""The typed config of the ``mupcheck`` command, and its presets."""

from .documents import parse, read_document
from .engine import EngineConfig
from .loader import PRESETS, load_config, revise, to_document, value_of
from .schema import Config, DataConfig, RulesConfig
from .sweep import LR_KEY, STAND_INS, listed_values
from .tune import TuneConfig, rising_range
from .validation import require_choice, suggestion

__all__ = [
    "LR_KEY",
    "PRESETS",
    "STAND_INS",
    "Config",
    "DataConfig",
    "EngineConfig",
    "RulesConfig",
    "TuneConfig",
    "listed_values",
    "load_config",
    "parse",
    "read_document",
    "require_choice",
    "revise",
    "rising_range",
    "suggestion",
    "to_document",
    "value_of",
]
