"""Sweeps: train a grid of sizes and learning rates, and judge whether the best one transfers.

Names load on first use, so that judging or loading a stored sweep never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..launch.executor import Resources
    from ..models import CrossEntropy, Distillation
    from .commands.command import Command
    from .commands.sweeping import sweep_command
    from .commands.tuning import tune_command
    from .forecasting.forecaster import forecast
    from .forecasting.report import Forecast, ForecastReport
    from .loading import load
    from .not_passed import CheckNotPassedError
    from .recipe import Recipe
    from .report import Optimum, Prediction, SweepReport, Transfer
    from .scaling_rules import DEFAULT_RULE, RULES, scale_settings
    from .sweeping import sweep
    from .target import Target, build_target, target_settings
    from .tuning.report import TuneReport
    from .tuning.search import tune
    from .tuning.space import Range, default_space
    from .verdict import judge

__all__ = [
    "DEFAULT_RULE",
    "RULES",
    "CheckNotPassedError",
    "Command",
    "CrossEntropy",
    "Distillation",
    "Forecast",
    "ForecastReport",
    "Optimum",
    "Prediction",
    "Range",
    "Recipe",
    "Resources",
    "SweepReport",
    "Target",
    "Transfer",
    "TuneReport",
    "build_target",
    "default_space",
    "forecast",
    "judge",
    "load",
    "scale_settings",
    "sweep",
    "sweep_command",
    "target_settings",
    "tune",
    "tune_command",
]

_HOMES = {
    "forecast": ".forecasting.forecaster",
    "Forecast": ".forecasting.report",
    "ForecastReport": ".forecasting.report",
    "Target": ".target",
    "build_target": ".target",
    "target_settings": ".target",
    "DEFAULT_RULE": ".scaling_rules",
    "RULES": ".scaling_rules",
    "scale_settings": ".scaling_rules",
    "CheckNotPassedError": ".not_passed",
    "Command": ".commands.command",
    "Resources": "..launch.executor",
    "sweep_command": ".commands.sweeping",
    "tune_command": ".commands.tuning",
    "tune": ".tuning.search",
    "Range": ".tuning.space",
    "default_space": ".tuning.space",
    "TuneReport": ".tuning.report",
    "Prediction": ".report",
    "CrossEntropy": "..models",
    "Distillation": "..models",
    "Optimum": ".report",
    "Recipe": ".recipe",
    "SweepReport": ".report",
    "Transfer": ".report",
    "judge": ".verdict",
    "load": ".loading",
    "sweep": ".sweeping",
}


def _load(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # Or a type checker would accept any name.
    __getattr__ = _load
