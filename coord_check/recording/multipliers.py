"""Following tensors to the scalars that multiply them.

``head(x) / m`` and ``head(x / m)`` are the same model, so a layer's output means little until
the multipliers that come after it are known.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._base.sharding import carrier
from ..tracing.graph import Node, Origin
from ..tracing.operations import VIEWS, Operation, names, results
from .reductions import Factor, Pending, norm
from .sampling import values_of

# Scaling the first argument of these scales the result alike.
_HOMOGENEOUS = VIEWS | names(
    "abs amax cumsum dropout dropout1d dropout2d dropout3d flip gather interpolate masked_fill "
    "mean neg pad pixel_shuffle roll sum tril triu"
)
_HOMOGENEOUS |= {
    f"{kind}_pool{axes}d" for kind in names("avg max adaptive_avg adaptive_max") for axes in "123"
}
# So do the collectives by which a DTensor's shards are rearranged.
_HOMOGENEOUS |= {"all_gather_into_tensor", "all_reduce", "all_to_all_single", "wait_tensor"}
_HOMOGENEOUS |= {"reduce_scatter_tensor", "wrap_tensor_autograd"}
_HOMOGENEOUS |= {"detach"}  # ZeRO-3 passes every output through it.
_RECTIFIERS = names("relu leaky_relu gelu silu mish elu softplus")  # Homogeneous, or nearly so.
_JOINS = {"add", "sub", "cat", "stack", "where"}
_SQUARES = names("pow square var std normalize")  # How a norm that is written out begins.
_TO_UNIT_LENGTH = names("normalize weight_norm")
_CAPS = {"tanh", "clamp", "clip", "max", "maximum"}


@dataclass(eq=False)
class Source:
    """A tensor worth following, and the product of the scalars that it has met so far."""

    multiplier: Factor = 1.0
    settled: Factor | None = None
    """The multiplier when the tensor was added to another, so that no later layer can undo it."""
    size: int = 0
    passes_caps: bool = False
    """Follow it through a soft cap or a clamp, as attention logits may meet before the softmax."""
    is_summed: bool = False
    """It was added to another tensor of its size, as a branch is to the residual stream."""
    reaches_norm: bool = False
    """A norm read it before any such sum."""


Trail = dict[Source, Factor]
"""The sources that a tensor is made of, each with its factor."""


class MultiplierTracker:
    def __init__(self) -> None:
        self.clear()

    def latest(self, tensor: Tensor) -> Factor:
        """The scalars that the tensor has met since the last layer, sum or nonlinearity."""
        return self._latest.get(carrier(tensor), 1.0)

    def trail(self, tensor: Tensor) -> Trail:
        return self._trails.get(carrier(tensor)) or {}

    def mark(self, tensor: Tensor, source: Source, factor: Factor = 1.0) -> None:
        self._trails[carrier(tensor)] = self.trail(tensor) | {source: factor}

    def clear(self) -> None:
        self._trails, self._latest = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def follow(self, operation: Operation, output: Any, weights: Container[int]) -> None:
        """Hand the operands' trails on to the output, if the operation preserves scale.

        ``weights`` holds the ids of the operands that are parameters, or made from them alone.
        """
        if operation.name in _SQUARES or operation.name.endswith("norm"):
            for source in self.trail(operation.tensors[0]):
                source.reaches_norm |= not source.is_summed
        if scaling := _scaling(operation, weights):
            tensor, scalar = scaling
            trail, latest = _times(self.trail(tensor), scalar), self.latest(tensor) * scalar
        else:
            trail = self._passed_on(operation)
            latest = self.latest(operation.tensors[0]) if operation.name in _HOMOGENEOUS else 1.0
        for result in map(carrier, results(output)):
            if trail or operation.in_place:
                self._trails[result] = trail
            if not is_one(latest) or operation.in_place:
                self._latest[result] = latest

    def _passed_on(self, operation: Operation) -> Trail:
        name, tensors = operation.name, operation.tensors
        if name in _HOMOGENEOUS or name in _RECTIFIERS:
            return self.trail(tensors[0])
        if name in ("add", "sub") and len(tensors) == 2:
            first, second = map(self.trail, tensors)
            if "alpha" in operation.kwargs:
                second = _times(second, abs(operation.kwargs["alpha"]))
            if min(map(_size, tensors)) > 1:
                _settle(first, tensors[0].numel(), second)
                _settle(second, tensors[1].numel(), first)
            if _size(tensors[0]) == _size(tensors[1]):
                for source in first.keys() ^ second.keys():
                    source.is_summed = True
            return first | second
        if name in _JOINS:
            return {s: factor for tensor in tensors for s, factor in self.trail(tensor).items()}
        if name in _CAPS:
            return {s: factor for s, factor in self.trail(tensors[0]).items() if s.passes_caps}
        if name == "mul" and len(tensors) == 2 and _size(tensors[0]) == _size(tensors[1]) > 1:
            return self.trail(tensors[0]) | self.trail(tensors[1])  # A gate or a mask.
        return {}


class WeightMultipliers:
    """The same for each parameter, on its way to the layer that applies it: ``x @ (W / m)``."""

    def __init__(self) -> None:
        self._tracker = MultiplierTracker()
        self._sources: dict[str, Source] = defaultdict(Source)

    def follow(self, node: Node, operation: Operation, output: Any) -> None:
        """For an operation that makes a weight from parameters."""
        for tensor, value in zip(operation.tensors, node.operands, strict=False):
            if value.is_parameter:
                self._tracker.mark(tensor, self._sources[value.parameters[0]])
        weights = {
            id(tensor)
            for tensor, value in zip(operation.tensors, node.operands, strict=False)
            if value.origin is Origin.WEIGHT
        }
        self._tracker.follow(operation, output, weights)
        if operation.name in _TO_UNIT_LENGTH:
            before, after = operation.tensors[0], results(output)[0]
            ratio = norm(values_of(after), 2).over(norm(values_of(before), 2), otherwise=1.0)
            for source, factor in self._tracker.trail(before).items():
                self._tracker.mark(after, source, factor * ratio)

    def of(self, parameter: str, weight: Tensor) -> Factor:
        """A gain leaves the trail where it becomes a scalar on a matrix."""
        source = self._sources[parameter]
        return self._tracker.trail(weight).get(source, source.multiplier)

    def is_normalized(self, parameter: str) -> bool:
        return self._sources[parameter].reaches_norm


def _scaling(operation: Operation, weights: Container[int]) -> tuple[Tensor, Factor] | None:
    """The tensor and the scalar, if the operation multiplies or divides one by the other."""
    if operation.name not in ("mul", "div"):
        return None
    tensor, other = operation.argument(0, "input"), operation.argument(1, "other")
    divides = operation.name == "div"
    if not divides and _size(other) > _size(tensor):
        tensor, other = other, tensor
    if _size(other) >= _size(tensor) or not _size(other):
        return None
    if _size(other) > 1 and id(other) not in weights and _may_normalise(other, tensor):
        return None
    scalar = _typical(other, id(other) in weights) if isinstance(other, Tensor) else abs(other)
    if divides:
        scalar = 1 / scalar if scalar else math.inf
    return tensor, scalar


def _typical(factor: Tensor, is_learned: bool) -> Factor:
    """Of a mask or rotary's cosines, the largest entry. Of random ones, that would follow width."""
    values = values_of(factor)
    return norm(values / values.numel() ** 0.5, 2) if is_learned else norm(values, math.inf)


def _may_normalise(factor: Tensor, tensor: Tensor) -> bool:
    """Whether the factor may be computed from the data, as a norm's is."""
    return factor.requires_grad or (not tensor.requires_grad and factor.shape[-1] == 1)


def _times(trail: Trail, scalar: Factor) -> Trail:
    trail = {source: factor * scalar for source, factor in trail.items()}
    for source, factor in trail.items():
        source.multiplier = factor
    return trail


def _settle(term: Trail, size: int, other: Trail) -> None:
    """A scalar that only one term of a sum has met belongs to that term."""
    for source, factor in term.items():
        if is_one(factor) or source in other or size < source.size:
            continue
        if not other or not all(f is factor or _same_number(f, factor) for f in other.values()):
            source.settled = factor


def is_one(factor: Factor) -> bool:
    return _same_number(factor, 1.0)


def _same_number(first: Factor, second: Factor) -> bool:
    """Pending numbers never count as equal, since comparing them would wait for the device."""
    return not isinstance(first, Pending) and first == second


def _size(value: Any) -> int:
    return value.numel() if isinstance(value, Tensor) else 1
