"""Measure the scale that a model's own code gives each tensor, and change it."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.applying.weights import scale_values
from .._base.sharding import gathered, whole

# A sample's size is taken for its distribution's unless they differ by this many standard errors.
_STANDARD_ERRORS = 4.0


@contextmanager
def outside_zero_init() -> Iterator[None]:
    """Inside ``deepspeed.zero.Init``, even a model built only to be looked at would be sharded."""
    zero = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    if zero is None or not getattr(zero.top_level_context, "patched", False):
        yield
        return
    zero.shutdown_init_context()
    try:
        yield
    finally:
        zero.restore_init_context()


class Draws(TorchDispatchMode):
    """Watches a model being built, to know the size of each tensor's distribution exactly.

    The size of a ten-element bias says little about the distribution that it came from. So each
    normal or uniform draw notes its sampling error, its size over the size that was asked for,
    and scalings and copies pass that on. The draws themselves are not touched.
    """

    def __init__(self) -> None:
        super().__init__()
        self._errors: WeakKeyDictionary[UntypedStorage, float | None] = WeakKeyDictionary()

    def sampling_error(self, tensor: Any) -> float | None:
        return self._errors.get(tensor.untyped_storage()) if _is_whole(tensor) else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func.is_view or not _is_plain(output):
            return output
        op = func.overloadpacket.__name__
        asked = _asked_std(op, args)
        if _is_whole(output):
            ratio = _rms(output) / asked if asked else self.sampling_error(_scaled_source(op, args))
            self._errors[output.untyped_storage()] = ratio or None
        elif not _is_zeroing(op, args):  # Clearing a padding row leaves the rest as drawn.
            self._errors[output.untyped_storage()] = None
        return output


def _asked_std(op: str, args: tuple) -> float | None:
    """The standard deviation of the distribution that an operation draws from, if its mean is 0."""
    if op in ("randn", "randn_like"):
        return 1.0
    if op not in ("normal_", "uniform_"):
        return None
    a, b = args[1:] + (0.0, 1.0)[len(args) - 1 :]
    mean, std = (a, b) if op == "normal_" else (a + b, (b - a) / math.sqrt(12))
    return None if mean else std


def _is_zeroing(op: str, args: tuple) -> bool:
    return op == "zero_" or (op == "fill_" and not args[1])


def _scaled_source(op: str, args: tuple) -> Any:
    if op == "copy_":
        return args[1]
    by_number = op.rstrip("_") in ("mul", "div") and not getattr(args[1], "ndim", 0)
    return args[0] if by_number or op in ("clone", "_to_copy") else None


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (Tensor, nn.Parameter)
        and value.layout == torch.strided
        and value.is_floating_point()
        and not value.is_meta
    )


def _is_whole(value: Any) -> bool:
    return _is_plain(value) and 0 < value.nbytes == value.untyped_storage().nbytes()


def _rms(tensor: Tensor) -> float:
    """By rows, since one long float32 sum loses digits. Sharded tensors are summed over ranks."""
    rows = torch.linalg.vector_norm(
        tensor.detach(), dim=-1, dtype=torch.promote_types(tensor.dtype, torch.float32)
    )
    return whole(rows).cpu().double().norm().item() / math.sqrt(max(tensor.numel(), 1))


@dataclass(frozen=True)
class Init:
    """A tensor at init in the base model.

    Attributes:
        size: The root mean square, which for noise is the standard deviation.
        error: The relative standard error of ``size``.
        is_noise: False for zeros, constants, and vectors set to chosen values.
        is_random_matrix: Whether it is a trained matrix that starts as noise around zero.
    """

    size: float
    error: float
    is_noise: bool
    is_random_matrix: bool = False


def measure(tensor: Tensor, draws: Draws) -> Init:
    size, error = _size(tensor, draws)
    if not tensor.is_floating_point() or not size > 0:
        return Init(size, error, is_noise=False)
    values = tensor.detach().float()
    is_centred = draws.sampling_error(tensor) is not None or bool(values.min() < 0 < values.max())
    is_trained = is_centred and tensor.requires_grad and tensor.ndim > 1
    if sum(n > 1 for n in tensor.shape) > 1:
        return Init(size, error, bool(values.min() < values.max()), is_trained)
    # Gains near one, gate biases and decay rates are chosen values, even where they are jittered.
    return Init(size, error, is_centred, is_trained)


def rescale(tensor: Tensor, wanted: Init | None, scale: float, draws: Draws) -> None:
    """Multiply a tensor by ``scale``, or by what gives it the wanted size if that would not."""
    if wanted:
        with torch.no_grad(), gathered(tensor):
            size, error = _size(tensor, draws)
        noise = _STANDARD_ERRORS * math.hypot(error, wanted.error) if wanted.is_noise else 0.0
        if size > 0 and abs(math.log(wanted.size / size / scale)) > max(noise, 1e-5):
            scale = wanted.size / size
    if scale != 1:
        scale_values(tensor, scale)


def size_of(tensor: Tensor) -> float:
    """The root mean square of the whole tensor, even where it is sharded."""
    with torch.no_grad(), gathered(tensor):
        return _rms(tensor)


def _size(tensor: Tensor, draws: Draws) -> tuple[float, float]:
    if not tensor.is_floating_point():
        return math.nan, 0.0
    if ratio := draws.sampling_error(tensor):
        return _rms(tensor) / ratio, 0.0
    return _rms(tensor), (2 * max(tensor.numel(), 1)) ** -0.5
