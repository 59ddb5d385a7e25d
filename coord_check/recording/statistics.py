"""Statistics of a tensor, and how they pool when the tensor arrives in pieces."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._base.axes import AXES
from ..._base.tensors import is_half

Moments = Sequence[tuple[int, Sequence[float]]]
"""For each piece of a tensor, its number of entries and what ``measure`` returned for it."""


@dataclass(frozen=True)
class Statistic:
    """``measure`` runs on the device, on one piece; ``pool`` joins the pieces exactly.

    Without ``pool``, the pieces themselves are kept and joined before measuring. A statistic
    that a sample of tokens cannot estimate has ``needs_all``.
    """

    measure: Callable[[Tensor], Sequence[Any]]
    pool: Callable[[Moments], float] | None = None
    needs_all: bool = False


def mean_abs(x: Tensor) -> Tensor:
    """In at least fp32."""
    return x.abs().mean(dtype=torch.float32 if is_half(x) else None)


def _l1(x: Tensor) -> list[Tensor]:
    return [mean_abs(x)]


def _rms(x: Tensor) -> Tensor:
    return (x.abs() if x.is_complex() else x).square().mean().sqrt()


def _gram(x: Tensor) -> Tensor:
    """Covariances between the vectors along the last axis."""
    rows = x.reshape(-1, x.shape[-1] if x.ndim else 1)
    return rows @ rows.T / rows.shape[1]


def _off_diagonal(x: Tensor) -> Tensor:
    gram = _gram(x)
    size = len(gram)
    # Rows of size + 1 put the diagonal in the last column. A boolean mask would synchronise.
    return gram.flatten()[1:].view(size - 1, size + 1)[:, :-1]


def _pool_mean(pieces: Moments) -> float:
    return sum(n * values[0] for n, values in pieces) / sum(n for n, _ in pieces)


def _pool_rms(pieces: Moments) -> float:
    return math.sqrt(_pool_mean([(n, [values[0] * values[0]]) for n, values in pieces]))


def _pool_max(pieces: Moments) -> float:
    return max((values[0] for _, values in pieces), key=lambda v: (math.isnan(v), v))


def _pool_std(pieces: Moments) -> float:
    count, centre = sum(n for n, _ in pieces), _pool_mean(pieces)
    squares = sum(n * (var + (mean - centre) * (mean - centre)) for n, (mean, var) in pieces)
    return math.sqrt(squares / (count - 1)) if count > 1 else math.nan


STATISTICS = {
    "l1": Statistic(_l1, _pool_mean),
    "l2": Statistic(lambda x: [_rms(x)], _pool_rms),
    "mean": Statistic(lambda x: [x.mean()], _pool_mean),
    "std": Statistic(lambda x: [x.mean(), x.var(correction=0)], _pool_std),
    "l0": Statistic(lambda x: [x.count_nonzero() / x.numel()], _pool_mean),
    "max": Statistic(lambda x: [x.abs().max()], _pool_max, needs_all=True),
    "covl1": Statistic(lambda x: [mean_abs(_gram(x))]),
    "covl2": Statistic(lambda x: [_rms(_gram(x))]),
    "covoffdiagl1": Statistic(lambda x: [mean_abs(_off_diagonal(x))]),
    "covoffdiagl2": Statistic(lambda x: [_rms(_off_diagonal(x))]),
}
L1 = {"l1": STATISTICS["l1"]}

Choice = str | Callable[[Tensor], Any]
Choices = Iterable[Choice] | Mapping[str, Choice]
_RESERVED = {*AXES, "seed", "t", "quantity", "module", "call", "optimizer", "lr"}


def resolve(choices: Choices | None) -> dict[str, Statistic]:
    """Turn names and callables, in a list or keyed by column, into statistics by column."""
    if isinstance(choices, str):
        choices = [choices]
    if isinstance(choices, Mapping):
        named = list(choices.items())
    else:
        named = [(getattr(choice, "__name__", str(choice)), choice) for choice in choices or ()]
    columns = [column for column, _ in named]
    for column in columns:
        if column in _RESERVED or columns.count(column) > 1:
            raise ValueError(
                f"The column {column!r} is taken. Name the statistics: {{'my_column': function}}."
            )
    return {column: _statistic(choice) for column, choice in named}


def _statistic(choice: Choice) -> Statistic:
    if callable(choice):
        return Statistic(lambda x: [choice(x)])
    if choice not in STATISTICS:
        raise ValueError(
            f"Unknown statistic {choice!r}. Use a callable or one of: {', '.join(STATISTICS)}."
        )
    return STATISTICS[choice]
