"""A tensor as a stack of matrices, and the factor that a Muon puts on a matrix for its shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from .._base.applying.groups import Settings
from .roles import TensorRole

MatrixAxes = tuple[int, int]
"""The axes at which the rows and the columns begin. Those before the rows count the matrices."""
ShapeFactor = Callable[[int, int], float]

ONE_MATRIX = (0, 1)

# By adjust_lr_fn. An orthogonalized step has a spectral norm near 1, and then of this.
SHAPE_FACTORS: dict[str | None, ShapeFactor] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
# How pytorch-optimizer and microsoft/dion spell the same choices. The first match holds.
_SPELLINGS = (
    ("update_scale", "match_rms", SHAPE_FACTORS["match_rms_adamw"]),
    ("use_adjusted_lr", True, SHAPE_FACTORS["match_rms_adamw"]),
    ("adjust_lr", "rms_norm", SHAPE_FACTORS["match_rms_adamw"]),
    ("adjust_lr", "spectral_norm", SHAPE_FACTORS["spectral_unclamped"]),
    ("adjust_lr", None, lambda rows, columns: 1.0),
)


def matrix_axes(tensor: TensorRole) -> MatrixAxes:
    """A matrix has summed axes on one side and the others on the other.

    Unsummed axes that come first count the matrices, as long as another is left for a side:
    (experts, out, in) and (experts, in, out) are stacks, and (out, in, height, width) is not.
    """
    is_summed = [axis in tensor.fan_in for axis in range(len(tensor.shape))]
    while len(is_summed) > 2 and tensor.shape[len(is_summed) - 1] == 1:  # As a 1 x 1 kernel has.
        is_summed.pop()
    if len(set(is_summed)) < 2:
        return ONE_MATRIX
    first = min(is_summed.index(True), is_summed.count(False) - 1)
    return first, is_summed.index(not is_summed[first], first)


def axes_in(group: Settings, ndim: int) -> MatrixAxes:
    """How the optimizer that has this group sees a tensor."""
    if group.get("flatten") is False and ndim > 2:
        return ndim - 2, ndim - 1
    return group.get("matrix_axes", ONE_MATRIX)


def shape_factor_in(group: Settings, default: str | None = None) -> ShapeFactor:
    for key, value, factor in _SPELLINGS:
        if key in group and group[key] == value:
            return factor
    return SHAPE_FACTORS[group.get("adjust_lr_fn", default)]


def stack_shape(shape: Sequence[int], axes: MatrixAxes) -> tuple[int, int, int]:
    """The number of matrices, of their rows and of their columns."""
    rows, columns = axes
    return math.prod(shape[:rows]), math.prod(shape[rows:columns]), math.prod(shape[columns:])
