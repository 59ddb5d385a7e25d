"""What a parameter is to its model. The judge and the converter infer it apart, in these words."""

from __future__ import annotations

from enum import Enum


class Role(str, Enum):
    """By which of a tensor's fans grow with width."""

    INPUT = "input"  # The fan-out of a matrix or a table.
    HIDDEN = "hidden"  # Both.
    READOUT = "readout"  # The fan-in: the last layer, or an inner one such as a router.
    VECTOR = "vector"  # The size of a bias or a gain.
    FIXED = "fixed"  # None.


ROLES = tuple(role.value for role in Role)
