"""What each key of a config means to a sweep or a search."""

from dataclasses import replace
from typing import Any

from ..configs.loader import revise
from ..configs.schema import Config
from ..configs.sweep import LR_KEY
from .arguments import SIZE_KEYS

SWEPT = "swept"
"""Stands for the swept key's value in a report's config."""
CHECK_ONLY = ("method", "max_seeds", "fix_data", "statistics", "waive")
OF_THE_GRID = (
    "values",
    "parametrizations",
    "batch_sizes",
    "tokens",
    "rules",
    "tolerance",
    "extend",
)
"""The keys of the section ``sweep`` that choose the runs and judge them."""
OF_THE_JOB = ("checkpoint_every", "threads", "wandb")
NOT_FOR_A_SEARCH = (
    *("seeds", "control", "max_seeds", "fix_data", "statistics"),
    *(f"sweep.{name}" for name in ("key", *OF_THE_GRID, "checkpoint_every", "wandb")),
)

_NOT_OF_A_RUN = (
    *SIZE_KEYS,
    *("axis", "seeds", "parametrization"),
    *("control", "engine.name", "engine.device", "sweep.key", "tune", *CHECK_ONLY),
    *(f"sweep.{name}" for name in (*OF_THE_GRID, *OF_THE_JOB, "log_every", "validate_every")),
)


def require_setting_of_a_run(subject: str, key: str) -> None:
    if any(f"{key}.".startswith(f"{name}.") for name in _NOT_OF_A_RUN):
        raise ValueError(f"{subject} cannot be {key}: it is no setting of a single run.")
    if key == "loss":
        raise ValueError(f"{subject} cannot be loss: two kinds of loss cannot be ranked.")


def usual_lr(config: Config) -> float:
    """The middle of the learning rates that are tried by default."""
    return config.optimizer.lr or (2**-3 if config.optimizer.name == "sgd" else 2**-7)


def at_value(config: Config, value: Any) -> Config:
    changes = {config.sweep.key: value}
    if changes == {"sweep.schedule": "constant"}:
        changes["sweep.warmup"] = None
    elif config.sweep.key == "steps":
        changes["sweep.epochs"] = None
    try:
        if config.sweep.key == LR_KEY and type(value) in (int, float):  # A full revision is slow.
            return replace(config, optimizer=replace(config.optimizer, lr=float(value)))
        return revise(config, changes)
    except ValueError as error:
        raise ValueError(f"With {config.sweep.key}={value} from sweep.values: {error}") from None
