"""Exchanging values between the ranks of a job. A lone process is a job of one rank."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

_DEVICES: list[torch.device] = []


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


@contextmanager
def exchanging_through(device: torch.device) -> Iterator[None]:
    """NCCL sends objects through the current GPU, which someone else's loop may never have set."""
    _DEVICES.append(device)
    try:
        yield
    finally:
        _DEVICES.remove(device)


def _on_own_device() -> AbstractContextManager[object]:
    is_gpu = bool(_DEVICES) and _DEVICES[-1].type == "cuda"
    return torch.cuda.device(_DEVICES[-1]) if is_gpu else nullcontext()


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    if (size := rank_and_size()[1]) == 1:
        return [value]
    values: list[Any] = [None] * size
    with _on_own_device():
        dist.all_gather_object(values, value)
    return values


def broadcast(value: T, source: int = 0) -> T:
    """One rank's value, on every rank. A gather would hold it once for each rank."""
    values = [value]
    if rank_and_size()[1] > 1:
        with _on_own_device():
            dist.broadcast_object_list(values, src=source)
    return values[0]


def mean_over_ranks(value: Tensor) -> Tensor:
    total = value.detach().to(torch.promote_types(value.dtype, torch.float32), copy=True)
    dist.all_reduce(total)
    return total / dist.get_world_size()
