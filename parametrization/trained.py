"""Tell trained weights from new ones, before an init is imposed on them.

A plain model keeps no record of what was loaded into it, so the evidence is in the numbers. After
a little training, every tensor still has about the size that the settings gave it, which a plain
init at a larger width has not. After more, the rows of the matrices are correlated.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._base.sharding import full_shape, gathered, whole
from .initialization import size_of
from .names import listed

_SAME_SIZE = 1.03  # Too small a difference to matter in an init.
_NEAR_SIZE = 1.2  # At twice the base width, some tensor of a plain init is off by sqrt(2).
_STANDARD_ERRORS = 8.0
_MATRICES, _ROWS, _FEWEST_ROWS = 8, 1024, 16


class Start(NamedTuple):
    """A tensor, and the init that the settings give it."""

    name: str
    tensor: nn.Parameter
    role: str | None
    std: float


def needs_init(starts: Sequence[Start]) -> bool:
    """False if the weights have their init's size already. Raises if they look trained."""
    trainable = [start for start in starts if start.tensor.requires_grad]
    offset = max(map(_offset, trainable), default=math.inf)
    if offset < math.log(_SAME_SIZE):
        return False
    if correlated := _correlated(trainable):
        evidence = f"the rows of {listed(correlated)} are correlated"
    elif offset < math.log(_NEAR_SIZE):
        evidence = "every tensor is near the size that the settings give it"
    else:
        return True
    raise ValueError(
        f"These weights look trained: {evidence}. The settings' init would rescale them. Pass "
        "trained=True to keep them as they are, or trained=False if they are new."
    )


def _offset(start: Start) -> float:
    """|log(size / init)|, or 0 where sampling explains it."""
    size = size_of(start.tensor)
    offset = abs(math.log(size / start.std)) if size > 0 else 0.0
    error = (2 * math.prod(full_shape(start.tensor))) ** -0.5
    return offset if offset > 4 * error else 0.0


def _correlated(starts: Sequence[Start]) -> list[str]:
    """The matrices with correlated rows, if they are at least half of those that were tried."""
    matrices = [own for own in starts if _is_matrix(full_shape(own.tensor))]
    matrices = [own for own in matrices if own.role == "hidden"] or matrices
    tried = matrices[:: max(len(matrices) // _MATRICES, 1)]
    found = [own.name for own in tried if _row_correlation(own.tensor) > _STANDARD_ERRORS]
    return found if 2 * len(found) >= len(tried) else []


def _is_matrix(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and min(shape[0], math.prod(shape[1:])) >= _FEWEST_ROWS


def _row_correlation(tensor: Tensor) -> float:
    """The sum of squared cosines between rows, in standard errors above that of independent ones.

    For p pairs of rows of n entries, it has the mean p / n and the variance 2 p / n^2.
    """
    with torch.no_grad(), gathered(tensor):
        rows = whole(tensor).flatten(1)[:_ROWS].float()
        rows = nn.functional.normalize(rows - rows.mean(), dim=1)
        total = (rows @ rows.T).triu(1).square().sum().item()
    pairs = math.comb(len(rows), 2)
    return (total * rows.shape[1] - pairs) / math.sqrt(2 * pairs)
