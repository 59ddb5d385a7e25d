"""One forward pass as a list of operations, with the shape and the origin of every tensor."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._base.tensors import activations, is_half
from ..fitting.fit import Array
from ..recording.layers import added_bias, meets_data
from ..recording.operations import CONVOLUTIONS, VIEWS, Operation
from .interception import KERNEL, Handler, Interceptor, Site, floats, replaced
from .moments import Moments, moments, real

ATTENTION_KERNELS = ("scaled_dot_product_attention", "flex_attention", KERNEL)
NONLINEAR = ("exp", "exp2", "expm1", "log", "sigmoid", "softmax", "softplus", "tanh")
_NORMALIZES = re.compile("norm$|normalize|sqrt|std")


class Origin(Enum):
    CONSTANT = "no parameter has touched it: an input, a buffer, a rotary table"
    WEIGHT = "a parameter, or made from parameters and constants alone"
    ACTIVATION = "the result of applying weights to data"


@dataclass(eq=False)
class Value:
    """A tensor between two operations. Changing it in place makes a new value."""

    shape: tuple[int, ...]
    origin: Origin = Origin.CONSTANT
    parameters: tuple[str, ...] = ()
    is_parameter: bool = False
    moments: Moments | None = None
    cut: tuple[int, int, int] | None = None
    """For a slice of its operation's first operand: the axis, the start and the step."""


@dataclass(eq=False)
class Node:
    """An operation.

    Attributes:
        uses: For each operand that is a weight and is applied here, its parameters' spellings.
        groups: Of a grouped convolution or a group norm.
        probe: Of a kernel, its result's moments on inputs of a standard size.
    """

    site: Site
    operands: list[Value]
    results: list[Value] = field(default_factory=list)
    uses: dict[int, dict[str, str]] = field(default_factory=dict)
    groups: int = 1
    probe: Moments | None = None

    @property
    def activations(self) -> list[int]:
        return [i for i, value in enumerate(self.operands) if value.origin is Origin.ACTIVATION]

    @property
    def is_scaling(self) -> bool:
        """A multiplier. The base model often skips it, so it has no partner at another width."""
        tensors = [value for value in self.operands if value.shape or value.origin is not CONSTANT]
        return self.site.operation in ("mul", "div") and len(tensors) == 1

    @property
    def is_transparent(self) -> bool:
        return self.is_scaling or self.site.operation in VIEWS


CONSTANT = Origin.CONSTANT


@dataclass
class Graph:
    """
    Attributes:
        outputs: The model's own, by name.
        sizes: The l1 of each module's output, times the multipliers that follow it.
        biases: The parameters that layers add to their results.
        nonlinear: The parameters that are used through a function such as exp.
        normalized: Those that are divided by a norm of their own, as under weight norm.
        norm_rows: The l1 of each row of activations that a norm reads, or their mean square.
        dropout: By module, its probability.
        is_whole: It is the pass of the whole model, not of a part that the loop calls first.
        is_rounded: Some of it is computed in half precision or TF32.
    """

    nodes: dict[Site, Node] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    sizes: dict[str, float] = field(default_factory=dict)
    biases: set[str] = field(default_factory=set)
    nonlinear: set[str] = field(default_factory=set)
    normalized: set[str] = field(default_factory=set)
    norm_rows: dict[Site, Array] = field(default_factory=dict)
    dropout: dict[str, float] = field(default_factory=dict)
    is_whole: bool = True
    is_rounded: bool = False

    def norm_input(self, site: Site) -> float:
        rows = self.norm_rows.get(site)
        return float(rows.mean()) if rows is not None and rows.size else 0.0


class GraphBuilder(Handler):
    """Records a forward pass. ``measure`` takes the moments of activations between operations."""

    def __init__(self, interceptor: Interceptor, measure: bool = False) -> None:
        self.graph = Graph(dropout=interceptor.dropout)
        self._interceptor, self._measure = interceptor, measure
        self._values = WeakIdKeyDictionary()
        self._returned_by: dict[Value, list[str]] = {}

    def value(self, tensor: Tensor) -> Value:
        name = self._interceptor.parameter_name(tensor)
        value = self._values.get(tensor)
        # ZeRO-3 resizes a parameter in place, and FSDP fills one before it is the module's.
        if value is None or value.shape != tensor.shape or bool(name) > value.is_parameter:
            shape = () if torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
            value = Value(shape, Origin.WEIGHT, (name,), True) if name else Value(shape)
            self._values[tensor] = value
        return value

    def run(self, site: Site, operation: Operation) -> Any:
        if any(map(torch.nn.parameter.is_lazy, operation.tensors)) or _reads_no_values(operation):
            return operation.run()
        node = self.node(site, operation)
        if node.activations[:1] == [0] and _NORMALIZES.search(operation.name):
            self.graph.norm_rows[site] = real(operation.tensors[0]).abs().mean(-1).cpu().numpy()
        output = self.execute(node, operation)
        tensors = [operation.tensors[0]] if operation.name == "setitem" else floats(output)
        if tensors:
            self._add(node, operation, tensors)
        return output

    def node(self, site: Site, operation: Operation) -> Node:
        read = operation.tensors[:1] if operation.name in VIEWS else operation.tensors
        node = Node(site, [self.value(tensor) for tensor in read])
        weights = {i: v for i, v in enumerate(node.operands) if v.origin is Origin.WEIGHT}
        identities = {id(operation.tensors[i]) for i in weights}
        if weights and (node.activations or meets_data(operation, identities, _NO_BUFFERS)):
            for i, value in weights.items():
                node.uses[i] = {name: self._interceptor.spelling(name) for name in value.parameters}
        if operation.name in CONVOLUTIONS:
            node.groups = operation.argument(6, "groups", 1)
        elif operation.name == "group_norm":
            node.groups = operation.argument(1, "num_groups")
        return node

    def execute(self, node: Node, operation: Operation) -> Any:
        if not self._measure or node.is_transparent:
            return operation.run()
        for i in [*node.activations, *node.uses]:
            value, tensor = node.operands[i], operation.tensors[i]
            value.moments = value.moments or moments(tensor)
        if operation.name in ATTENTION_KERNELS and node.activations and not node.uses:
            node.probe = probe(node, operation)
        return operation.run()

    def _add(self, node: Node, operation: Operation, tensors: list[Tensor]) -> None:
        names = tuple(dict.fromkeys(n for value in node.operands for n in value.parameters))
        is_activation = bool(node.uses or node.activations)
        origin = Origin.ACTIVATION if is_activation else Origin.WEIGHT if names else CONSTANT
        first = operation.tensors[0]
        for tensor in tensors:
            if tensor is first and not operation.in_place and operation.name != "setitem":
                return  # A conversion that had nothing to do.
            value = Value(tuple(tensor.shape), origin, () if is_activation else names)
            value.cut = _cut(first, tensor)
            if self._measure and is_activation and not node.is_transparent:
                value.moments = moments(tensor)
            node.results.append(value)
            self._values[tensor] = value
        self.graph.nodes[node.site] = node
        if origin is Origin.WEIGHT and operation.name in NONLINEAR:
            self.graph.nonlinear.update(names)
        if origin is Origin.WEIGHT and "norm" in operation.name:
            self.graph.normalized.update(names)
        if node.uses:
            self.graph.is_rounded |= _is_rounded(operation, tensors[0])
            if (bias := added_bias(operation)) is not None and self.value(bias).is_parameter:
                self.graph.biases.update(self.value(bias).parameters)
        if node.is_transparent:
            self._follow_multiplier(node, operation, tensors[0])

    def _follow_multiplier(self, node: Node, operation: Operation, result: Tensor) -> None:
        """``head(x) / m`` is as small as ``head(x / m)``, though the module's own output is not."""
        names = [name for value in node.operands for name in self._returned_by.get(value, ())]
        for value in node.results if names else ():
            self._returned_by[value] = list(names)
        if names and node.is_scaling:
            self.graph.sizes |= dict.fromkeys(names, moments(result).l1)

    def leave(self, module: str, output: Any, is_model: bool) -> None:
        for name, tensor in activations(output, module, ":out"):
            value = self.value(tensor)
            if is_model:
                self.graph.outputs[name] = value
            if tensor.ndim and value.origin is Origin.ACTIVATION:
                value.moments = value.moments or moments(tensor)
                if name not in self.graph.sizes:  # A module that is called again keeps its first.
                    self.graph.sizes[name] = value.moments.l1
                    self._returned_by.setdefault(value, []).append(name)


_NO_BUFFERS: frozenset[int] = frozenset()


def probe(node: Node, operation: Operation, first: float = 1.0) -> Moments:
    """A kernel's result on activations large enough to show its scale, the first times ``first``.

    On the small ones of a fresh model, attention is an average whatever its scale.
    """
    standard = {}
    for i, factor in zip(node.activations, itertools.chain([first], itertools.repeat(1.0))):  # noqa: B905
        standard[i] = operation.tensors[i] * (2 * factor / (moments(operation.tensors[i]).rms or 1))
    results = floats(replaced(operation, standard).run())
    return moments(results[0]) if results else Moments(0.0, 0.0, 0.0)


def _reads_no_values(operation: Operation) -> bool:
    name = operation.name
    return name.startswith("new") or name.endswith("_like") or name in ("grad", "set", "base")


def _cut(whole: Tensor, part: Tensor) -> tuple[int, int, int] | None:
    """Where a view lies in the tensor that it is a slice of, whichever function made it."""
    base = whole if whole._base is None else whole._base
    if part._base is not base or part.ndim != whole.ndim or part.numel() >= whole.numel():
        return None
    axis = max(i for i in range(part.ndim) if part.shape[i] != whole.shape[i])
    if not (stride := whole.stride(axis)) or part.stride(axis) < stride:
        return None
    start = (part.storage_offset() - whole.storage_offset()) // stride % whole.shape[axis]
    return axis, int(start), part.stride(axis) // stride


def _is_rounded(operation: Operation, result: Tensor) -> bool:
    in_tf32 = torch.get_float32_matmul_precision() != "highest" or operation.name in CONVOLUTIONS
    return is_half(result) or (result.is_cuda and in_tf32)
