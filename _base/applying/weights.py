"""A factor on a parameter's values."""

from __future__ import annotations

import torch
from torch import Tensor

from ..sharding import gathered, read_master, read_parameter, write_parameter


def scale_values(parameter: Tensor, factor: float) -> None:
    """However it is sharded, and with any master copy. Every rank must call this."""
    if read_master(parameter) is not None:
        write_parameter(parameter, read_parameter(parameter) * factor)
        return
    with torch.no_grad(), gathered(parameter, written=True):
        parameter.mul_(factor)
