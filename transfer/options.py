"""Checks of the arguments that sweeps and searches share."""

from __future__ import annotations

from collections.abc import Sequence

from .._base.arguments import require_count
from .._base.axes import AXES
from .grid import is_number

_COLUMNS = ("parametrization", "seed", "loss", "step", "split", "rate", *AXES)


def require_key(key: str, axis: str) -> None:
    if not isinstance(key, str) or not key.strip() or key in (*_COLUMNS, axis):
        raise ValueError(f"`key` names a column, so it cannot be {key!r}. Choose another name.")


def require_sizes(name: str, sizes: Sequence[int]) -> None:
    if len(sizes) == 0:
        raise ValueError(f"`{name}` is empty.")
    for size in sizes:
        require_count(name, size, 1)
    if len(set(sizes)) < len(sizes):
        raise ValueError(f"`{name}` lists one twice: {sizes}.")


def require_figures(figures: Sequence[str]) -> None:
    if isinstance(figures, str) or not {*figures} <= {"png", "svg", "pdf"}:
        raise ValueError(f"`figures` must list formats among png, svg and pdf, not {figures!r}.")


def require_budget(
    trials: int, minutes: float | None, finalists: int, seeds: int, seed: int
) -> None:
    for name, count in {"trials": trials, "finalists": finalists, "seeds": seeds}.items():
        require_count(name, count, 1)
    require_count("seed", seed, 0)
    if minutes is not None and not (is_number(minutes) and minutes > 0):
        raise ValueError(f"`minutes` must be a number above 0, not {minutes!r}.")
