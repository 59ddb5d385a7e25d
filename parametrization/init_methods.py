"""Find out which init a model was given after it left the meta device.

It may not be the constructor's: torchtitan's models, for one, have theirs in ``init_weights``.
The rules start from the base model's init, so it must be the same one.
"""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from .empty import on_the_side
from .initialization import Draws, Init, measure, size_of
from .names import listed
from .scaled_model import ScaledModel, ScaledTensor

Build = Callable[[int, bool], nn.Module]
"""From a multiple of the base width, and whether to take the other base sizes, to a plain model."""

_METHOD = re.compile(r"_?((re)?init|reset)\w*(weight|param)\w*|init|initiali[sz]e")
# Of a size, as a logarithm, beyond its sampling error.
_TOLERANCE = 0.2


def find_init(scaled: ScaledModel, build: Build) -> tuple[ScaledModel, bool]:
    """``scaled`` with the base init that its weights came from, and whether they are unscaled."""
    sizes = {tensor.name: size_of(tensor.parameter) for tensor in _matrices(scaled)}
    unlike = _unlike(scaled, sizes, _inits(build, None, 2))
    if not unlike or _is_scaled(scaled, sizes):
        return scaled, not unlike
    for method in filter(_METHOD.fullmatch, dir(type(scaled.model))):
        try:
            narrow = replace(scaled.narrow, inits=_inits(build, method, 1))
        except Exception:  # It may need arguments, or be no init at all.
            continue
        base = replace(scaled.base, inits=_inits(build, method, 1, at_base=True))
        inits = narrow.inits | base.inits if scaled.narrow.mixtures else narrow.inits
        few_experts = replace(scaled.few_experts, inits=inits)
        other = replace(scaled, narrow=narrow, few_experts=few_experts, base=base)
        is_unscaled = not _unlike(other, sizes, _inits(build, method, 2))
        if is_unscaled or _is_scaled(other, sizes):
            warnings.warn(
                f"These weights come from {method}(), and are scaled from what it gives at the "
                "base width. build does not call it, so a check of model() saw another init of "
                f"{listed(unlike)}. Call {method}() inside build.",
                stacklevel=3,
            )
            return other, is_unscaled
    warnings.warn(
        f"The init of {listed(unlike)} is not the one that build gives, which is the one that the "
        "rules start from and that a check sees. The weights are scaled to build's. To keep yours, "
        "call it inside build.",
        stacklevel=3,
    )
    return scaled, False


def _matrices(scaled: ScaledModel) -> list[ScaledTensor]:
    return [tensor for tensor in scaled.tensors() if sum(n > 1 for n in tensor.shape) > 1]


def _inits(
    build: Build, method: str | None, ratio: int, *, at_base: bool = False
) -> dict[str, Init]:
    with on_the_side():
        with Draws() as draws:
            model = build(ratio, at_base)
            if method:
                with torch.no_grad():
                    getattr(model, method)()
        return {name: measure(tensor, draws) for name, tensor in model.named_parameters()}


def _unlike(scaled: ScaledModel, sizes: dict[str, float], double: dict[str, Init]) -> list[str]:
    """Those whose size this init cannot have given, from how it changes as the width doubles."""
    octaves, names = math.log2(scaled.width_ratio), []
    for tensor in _matrices(scaled):
        size, one, two = sizes[tensor.name], scaled.narrow.inits[tensor.name], double[tensor.name]
        if not (size > 0 and one.size > 0 and two.size > 0):
            names += [tensor.name] if (size > 0) != (one.size > 0) else []
            continue
        slope = math.log(two.size / one.size)
        # With one fixed fan, Xavier's and the orthogonal init fall faster as the other outgrows it.
        may_bend = len(tensor.base.growing) == 1 and (one.error or slope < -1e-3)
        steepest = min(slope, -math.log(2) / 2) if may_bend else slope
        low, high = sorted([slope * octaves, steepest * octaves])
        slack = _TOLERANCE + 4 * (_error(tensor) + one.error * (1 + 2 * abs(octaves)))
        if not low - slack <= math.log(size / one.size) <= high + slack:
            names.append(tensor.name)
    return names


def _is_scaled(scaled: ScaledModel, sizes: dict[str, float]) -> bool:
    """Whether the weights have their wanted sizes already, as at a second call."""
    for tensor in _matrices(scaled):
        size, wanted = sizes[tensor.name], tensor.init.size * (tensor.init_factor or math.nan)
        slack = _TOLERANCE + 4 * (_error(tensor) + tensor.init.error)
        if size > 0 and wanted > 0 and abs(math.log(size / wanted)) > slack:
            return False
    return True


def _error(tensor: ScaledTensor) -> float:
    return (2 * math.prod(tensor.shape)) ** -0.5
