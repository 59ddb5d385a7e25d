"""The twin's passes: a forward pass without dropout, and the sizes of its tensors."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._base.names import module_of
from ..._base.random_state import generator_state
from ..._base.tensors import activations, is_half
from ..fitting.fit import Array
from ..tolerances import IDENTICAL
from ..tracing.graph import Call, Node, Origin, Site, Value
from ..tracing.interceptor import Interceptor, Pass
from ..tracing.layers import added_bias, fused_readout
from ..tracing.operations import CONVOLUTIONS, KERNEL, RECURRENT, Operation, results
from .moments import Moments, moments, real, unlikeness

ATTENTION_KERNELS = ("scaled_dot_product_attention", "flex_attention", KERNEL)
NONLINEAR = ("exp", "exp2", "expm1", "log", "sigmoid", "softmax", "softplus", "tanh")
_DROPOUT = re.compile("dropout|p_?drop|drop_?(p|rate)")
_NORMALIZES = re.compile("norm$|normalize|sqrt|std")


@dataclass
class Graph:
    """The trace of one forward pass, and what was measured on it.

    Attributes:
        outputs: The model's own, by name.
        sizes: The l1 of each module's output, times the multipliers that follow it.
        moments: Of the values that were measured.
        probes: Of each kernel, its result's moments on inputs of a standard size.
        biases: The parameters that layers add to their results.
        nonlinear: The parameters that are used through a function such as exp.
        normalized: Those that are divided by a norm of their own, as under weight norm.
        norm_rows: The l1 of each row of activations that a norm reads, or their mean square.
        dropout: By module, its probability.
        random: The first module with a kernel that draws random numbers.
        is_whole: It is the pass of the whole model, not of a part that the loop calls first.
        is_rounded: Some of it is computed in half precision or TF32.
    """

    nodes: dict[Site, Node] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    sizes: dict[str, float] = field(default_factory=dict)
    moments: dict[Value, Moments] = field(default_factory=dict)
    probes: dict[Site, Moments] = field(default_factory=dict)
    biases: set[str] = field(default_factory=set)
    nonlinear: set[str] = field(default_factory=set)
    normalized: set[str] = field(default_factory=set)
    norm_rows: dict[Site, Array] = field(default_factory=dict)
    dropout: dict[str, float] = field(default_factory=dict)
    random: str | None = None
    is_whole: bool = True
    is_rounded: bool = False

    @property
    def choices(self) -> int:
        """Among how many its routers choose; 0 if it has none."""
        return max((node.operands[0].shape[-1] for node in self._top_ks), default=0)

    @property
    def top_k(self) -> int:
        return max((node.results[0].shape[-1] for node in self._top_ks), default=0)

    @property
    def _top_ks(self) -> list[Node]:
        return [node for site, node in self.nodes.items() if site.operation == "topk"]

    def norm_input(self, site: Site) -> float:
        rows = self.norm_rows.get(site)
        return float(rows.mean()) if rows is not None and rows.size else 0.0

    def is_nonzero(self, value: Value) -> bool:
        return value in self.moments and bool(self.moments[value].l1)


class TwinPass(Pass):
    """Dropout is switched off, since its masks are no copies. A kernel is taken as a whole."""

    opens_kernels = False

    def run(self, node: Node, operation: Operation) -> Any:
        if "dropout" in operation.name and operation.name != "native_dropout":
            self.note_dropout(node.site.module, operation.argument(1, "p", 0.5))
            return operation.tensors[0]
        if operation.name == "scaled_dot_product_attention":
            args = operation.args
            operation.args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            operation.kwargs.pop("dropout_p", None)
        for name, value in operation.named_arguments().items():
            if isinstance(value, float) and 0 < value < 1 and _DROPOUT.search(name):
                self.note_dropout(node.site.module, value)
                operation.set_argument(name, 0.0)
        return self.execute(node, operation)

    def note_dropout(self, module: str, probability: float) -> None:
        pass

    def execute(self, node: Node, operation: Operation) -> Any:
        return operation.run()


class GraphBuilder(TwinPass):
    """Makes a ``Graph``. ``measure`` takes the moments of activations between operations."""

    def __init__(self, interceptor: Interceptor, measure: bool = False) -> None:
        self.graph = Graph()
        self._interceptor, self._measure = interceptor, measure
        self._returned_by: dict[Value, list[str]] = {}

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.graph.nodes = self._interceptor.trace.nodes

    def note_dropout(self, module: str, probability: float) -> None:
        self.graph.dropout.setdefault(module, probability)

    def execute(self, node: Node, operation: Operation) -> Any:
        if node.activations[:1] == [0] and _NORMALIZES.search(operation.name):
            rows = real(operation.tensors[0]).abs().mean(-1)
            self.graph.norm_rows[node.site] = rows.cpu().numpy()
        if self._measure and not node.is_transparent:
            for i in [*node.activations, *node.uses]:
                self._moments(node.operands[i], operation.tensors[i])
            if operation.name in ATTENTION_KERNELS and node.activations and not node.uses:
                self._probe_attention(node, operation)
        if operation.name != KERNEL or self.graph.random is not None:
            return operation.run()
        state = generator_state(device := operation.tensors[0].device)
        output = operation.run()
        if not torch.equal(state, generator_state(device)):
            self.graph.random = node.site.module
        return output

    def _probe_attention(self, node: Node, operation: Operation) -> None:
        """A norm or an exchange between ranks fits every scale alike, so rounding would choose."""
        found = probe(node, operation)
        if operation.name != KERNEL or unlikeness(probe(node, operation, 2.0), found) > IDENTICAL:
            self.graph.probes[node.site] = found

    def added(self, node: Node, operation: Operation, tensors: list[Tensor]) -> None:
        graph, first = self.graph, node.results[0]
        if self._measure and first.origin is Origin.ACTIVATION and not node.is_transparent:
            for value, tensor in zip(node.results, tensors, strict=True):
                self._moments(value, tensor)
        if operation.name in NONLINEAR:
            graph.nonlinear.update(first.parameters)
        if "norm" in operation.name:
            graph.normalized.update(first.parameters)
        if node.uses:
            graph.is_rounded |= _is_rounded(operation, tensors[0])
            bias = added_bias(operation)
            if bias is not None and (name := self._interceptor.names.of(bias)):
                graph.biases.add(name)
            weights = (operation.tensors[i] for i in node.uses)
            is_fused = any(fused_readout(operation, w, tensors[0]) is not None for w in weights)
            if self._measure and is_fused and node.activations:
                graph.probes[node.site] = probe(node, operation)
        if node.is_transparent:
            self._follow_multiplier(node, tensors[0])

    def _moments(self, value: Value, tensor: Tensor) -> Moments:
        if value not in self.graph.moments:
            self.graph.moments[value] = moments(tensor)
        return self.graph.moments[value]

    def _follow_multiplier(self, node: Node, result: Tensor) -> None:
        """``head(x) / m`` is as small as ``head(x / m)``, though the module's own output is not."""
        sizes = self.graph.sizes
        if names := [name for value in node.operands for name in self._returned_by.get(value, ())]:
            self._returned_by |= {value: list(names) for value in node.results}
            if node.is_scaling:
                size, inside = moments(result).l1, f"{node.site.module}.".lstrip(".")
                for name in names:  # A later layer may enlarge its input for its own ends.
                    is_around = f"{module_of(name)}.".startswith(inside)
                    sizes[name] = size if is_around else min(size, sizes[name])

    def leave(self, call: Call, output: Any) -> None:
        for name, tensor in activations(output, call.name, ":out"):
            value = self._interceptor.trace.value(tensor)
            if len(self._interceptor.stack) == 1:
                self.graph.outputs[name] = value
            if tensor.ndim and value.origin is Origin.ACTIVATION:
                size = self._moments(value, tensor).l1
                if name not in self.graph.sizes:  # A module that is called again keeps its first.
                    self.graph.sizes[name] = size
                    self._returned_by.setdefault(value, []).append(name)


def probe(node: Node, operation: Operation, first: float = 1.0) -> Moments:
    """A kernel's result on activations large enough to show its scale, the first times ``first``.

    On the small ones of a fresh model, attention is an average whatever its scale.
    """
    standard = {}
    for i in node.activations:
        size = 2 * first if i == node.activations[0] else 2
        standard[i] = operation.tensors[i] * (size / (moments(operation.tensors[i]).rms or 1))
    found = results(operation.with_tensors(standard).run())
    return moments(found[0]) if found else Moments(0.0, 0.0, 0.0)


def _is_rounded(operation: Operation, result: Tensor) -> bool:
    """cuDNN's convolutions and RNNs take TF32 unless they are told otherwise."""
    in_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    in_tf32 = in_tf32 or operation.name in CONVOLUTIONS or operation.name in RECURRENT
    return is_half(result) or (result.is_cuda and in_tf32)
