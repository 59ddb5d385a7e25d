"""Comparing a wide tensor with a narrow one, with no need to know where the copies lie."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._base.sharding import local, unwrapped_tensor, whole
from ..._base.tensors import widened
from ..tolerances import TRACE

_MASKED = -5e3


class Moments(NamedTuple):
    """Means over the entries, which making copies of each does not change."""

    l1: float
    rms: float
    mean: float


def real(tensor: Tensor) -> Tensor:
    """The values in at least fp32, all of a DTensor's. A complex one is the sum of its parts."""
    values = local(whole(unwrapped_tensor(tensor).detach()))
    if values.is_complex():
        return values.real + values.imag
    return widened(values) if values.is_floating_point() else values.double()


def moments(tensor: Tensor) -> Moments:
    values = real(tensor)
    count = max(values.numel(), 1)
    magnitudes = values.abs()
    sums = [magnitudes.sum(), magnitudes.square_().sum(), values.sum()]
    l1, squares, total = torch.stack(sums).tolist()
    if squares > _MASKED**2 and (values < _MASKED).any():  # An attention mask has been added.
        return moments(values.masked_fill(values < _MASKED, 0.0))
    return Moments(l1 / count, math.sqrt(squares / count), total / count)


def unlikeness(wide: Moments, narrow: Moments) -> float:
    """0 if one tensor is a positive multiple of copies of the other, and about 1 if far from it."""
    if not wide.rms or not narrow.rms:  # The squares of a tiny tensor underflow.
        return float(wide.rms != narrow.rms)
    shape = wide.rms / wide.l1 / (narrow.rms / narrow.l1) - 1
    difference = abs(shape) + abs(wide.mean / wide.l1 - narrow.mean / narrow.l1)
    return difference if math.isfinite(difference) else math.inf


def rounded(value: float, unit: float = TRACE) -> float:
    return round(round(value / unit) * unit, 6) + 0.0
