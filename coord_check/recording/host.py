"""The l1 of a tensor in main memory, where launches cost nothing and torch's 1-norm is slow."""

from __future__ import annotations

import numpy as np
from scipy.linalg.blas import dasum, sasum
from torch import Tensor

from ..._base.sharding import is_plain
from ..._base.tensors import widened

_CHUNK = 2**20
"""So many terms can be added in fp32 to within 1e-6."""


def is_on_host(x: Tensor) -> bool:
    return x.is_cpu and x.is_floating_point() and is_plain(x)


def mean_abs_on_host(x: Tensor) -> float:
    """BLAS takes one vectorised pass, and a tenth of the time."""
    vector = _in_memory_order(x.detach())
    chunks = vector.split(_CHUNK) if len(vector) > _CHUNK else [vector]
    return sum(map(_sum_abs, chunks)) / len(vector)


def _sum_abs(vector: Tensor) -> float:
    # Not Tensor.numpy, after which the storage could never be resized, as FSDP does.
    values = np.from_dlpack(widened(vector))
    return dasum(values) if values.dtype == np.float64 else sasum(values)


def _in_memory_order(x: Tensor) -> Tensor:
    """As a vector, which is no copy if the tensor is only transposed."""
    if not x.is_contiguous():
        x = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
    return x.reshape(-1)
