"""One forward pass as a graph of operations, with the shape and the origin of every tensor."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch._C import _functorch
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from .layers import meets_data
from .names import Application, ParameterNames
from .operations import CONVOLUTIONS, VIEWS, Operation, results


class Site(NamedTuple):
    """An operation's place in a forward pass, which is the same at every width."""

    module: str
    operation: str
    operands: int
    number: int
    call: int

    @property
    def in_any_call(self) -> Site:
        return self._replace(call=0)


@dataclass(eq=False)
class Call:
    """One running call of a module: the ``index``-th in this forward pass."""

    module: nn.Module
    name: str
    index: int
    operations: Counter[tuple[str, int]] = field(default_factory=Counter)


class Origin(Enum):
    CONSTANT = "no parameter has touched it: an input, a buffer, a rotary table"
    WEIGHT = "a parameter, or made from parameters and constants alone"
    ACTIVATION = "the result of applying weights to data"


@dataclass(eq=False)
class Value:
    """A tensor between two operations. Changing it in place makes a new value.

    Attributes:
        parameters: Those that a weight is made from.
        cut: For a slice of its operation's first operand: the axis, the start and the step.
    """

    shape: tuple[int, ...]
    origin: Origin = Origin.CONSTANT
    parameters: tuple[str, ...] = ()
    is_parameter: bool = False
    cut: tuple[int, int, int] | None = None


@dataclass(eq=False)
class Node:
    """An operation.

    Attributes:
        uses: For each operand that is a weight and is applied to data here, its parameters' uses.
        groups: Of a grouped convolution or a group norm.
    """

    site: Site
    operands: list[Value]
    results: list[Value] = field(default_factory=list)
    uses: dict[int, tuple[Application, ...]] = field(default_factory=dict)
    groups: int = 1

    @property
    def activations(self) -> list[int]:
        return [i for i, value in enumerate(self.operands) if value.origin is Origin.ACTIVATION]

    @property
    def is_scaling(self) -> bool:
        """A multiplier. The base model often skips it, so it has no partner at another width."""
        tensors = [own for own in self.operands if own.shape or own.origin is not Origin.CONSTANT]
        return self.site.operation in ("mul", "div") and len(tensors) == 1

    @property
    def is_transparent(self) -> bool:
        return self.is_scaling or self.site.operation in VIEWS


class Trace:
    """The graph of the running forward pass, as far as it has come.

    Attributes:
        buffers: The ids of the model's buffers.
    """

    def __init__(self, names: ParameterNames, buffers: set[int]) -> None:
        self.nodes: dict[Site, Node] = {}
        self.buffers, self._names = buffers, names
        self._values = WeakIdKeyDictionary()

    def value(self, tensor: Tensor) -> Value:
        name, value = self._names.of(tensor), self._values.get(tensor)
        shape = () if tensor.is_nested or is_lazy(tensor) else tuple(tensor.shape)
        # ZeRO-3 resizes a parameter in place, and FSDP fills one before it is the module's.
        if value is not None and value.shape == shape and (value.is_parameter or name is None):
            return value
        if name is not None:
            value = Value(shape, Origin.WEIGHT, (name,), is_parameter=True)
        elif _functorch.is_batchedtensor(tensor):  # A slice that torch.vmap has cut.
            stack = self.value(_functorch.get_unwrapped(tensor))
            value = Value(shape, stack.origin, stack.parameters)
        else:
            value = Value(shape)
        self._values[tensor] = value
        return value

    def node(self, call: Call, operation: Operation) -> Node:
        """The node of an operation that is about to run."""
        kind = (operation.name, len(operation.tensors))
        call.operations[kind] += 1
        read = operation.tensors[:1] if operation.name in VIEWS else operation.tensors
        site = Site(call.name, *kind, call.operations[kind], call.index)
        node = Node(site, [self.value(tensor) for tensor in read])
        weights = {i: own for i, own in enumerate(node.operands) if own.origin is Origin.WEIGHT}
        if weights and not (operation.in_place and node.operands[0].is_parameter):
            identities = {id(operation.tensors[i]) for i in weights}
            if node.activations or meets_data(operation, identities, self.buffers):
                where = call.module, call.name, operation.name
                for i, value in weights.items():
                    node.uses[i] = tuple(
                        self._names.application(n, *where) for n in value.parameters
                    )
        if operation.name in CONVOLUTIONS:
            node.groups = operation.argument(6, "groups", 1)
        elif operation.name == "group_norm":
            node.groups = operation.argument(1, "num_groups")
        return node

    def add(self, node: Node, operation: Operation, output: Any) -> list[Tensor]:
        """Enter the node of an operation that has run, and return the tensors that it made."""
        first, is_write = operation.tensors[0], operation.name == "setitem"
        tensors = [first] if is_write else results(output)
        if any(own is first for own in tensors) and not (operation.in_place or is_write):
            return []  # A conversion that had nothing to do.
        names = tuple(dict.fromkeys(name for own in node.operands for name in own.parameters))
        if node.uses or node.activations:
            origin, names = Origin.ACTIVATION, ()
        else:
            origin = Origin.WEIGHT if names else Origin.CONSTANT
        for tensor in tensors:
            shape = () if tensor.is_nested else tuple(tensor.shape)
            node.results.append(value := Value(shape, origin, names, cut=_cut(first, tensor)))
            self._values[tensor] = value
        if tensors:
            self.nodes[node.site] = node
        return tensors


def _cut(whole: Tensor, part: Tensor) -> tuple[int, int, int] | None:
    """Where a view lies in the tensor that it is a slice of, whichever function made it."""
    if part._base is None or part.is_nested or whole.is_nested:
        return None
    base = whole if whole._base is None else whole._base
    if part._base is not base or part.ndim != whole.ndim or part.numel() >= whole.numel():
        return None
    axis = max(i for i in range(part.ndim) if part.shape[i] != whole.shape[i])
    if not (stride := whole.stride(axis)) or part.stride(axis) < stride:
        return None
    start = (part.storage_offset() - whole.storage_offset()) // stride % whole.shape[axis]
    return axis, int(start), part.stride(axis) // stride
