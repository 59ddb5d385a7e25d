"""What a search does after its trials, whether it trains recipes or launches a command."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import pandas as pd

from ..._base.storage.fingerprints import fingerprint
from ..._base.versions import versions
from ..grid import Cell, Outcome, label
from .space import Space, nearby

Finish = Callable[[list[tuple[dict[str, Any], int]], str], list[Outcome]]
"""From pairs of values and seed, and a title for the progress, to their outcomes."""


def require_optuna() -> None:
    if find_spec("optuna") is None:
        raise ValueError("Tuning needs Optuna, which the extra `tune` has: pip install optuna")


def search_versions() -> dict[str, str]:
    return {**versions(), "optuna": version("optuna")}


def cell_of(size: float, values: dict[str, Any], seed: int = 0) -> Cell:
    """Every trial has seed 0, so that their losses differ by their values alone."""
    return Cell("trial", size, fingerprint(label(values)), seed)


def rerun(finish: Finish, finalists: Mapping[int, dict[str, Any]], seeds: int) -> pd.DataFrame:
    """The best of many noisy losses is partly luck, so fresh seeds pick the winner."""
    plan = [(index, seed) for index in finalists for seed in range(1, seeds + 1)]
    runs = finish([(finalists[index], seed) for index, seed in plan], "fresh seeds")
    rows = [(*place, run.steps, run.loss) for place, run in zip(plan, runs, strict=True)]
    return pd.DataFrame(rows, columns=["trial", "seed", "steps", "loss"])


def vary(finish: Finish, space: Space, best: dict[str, Any]) -> pd.DataFrame:
    """The trials cannot tell what matters, since the sampler crowds even an idle value."""
    changes = nearby(space, best) if best else []
    runs = finish([(best | {name: value}, 1) for name, value in changes], "nearby values")
    rows = [(n, label(v), run.steps, run.loss) for (n, v), run in zip(changes, runs, strict=True)]
    return pd.DataFrame(rows, columns=["key", "value", "steps", "loss"])
