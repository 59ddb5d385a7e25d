"""Attention logits, which are no module's output: fused, or a product on its way to a softmax."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..._base.sharding import unwrapped_tensor
from ..._base.tensors import widened
from ..tracing.layers import summed_product, summed_size
from ..tracing.operations import Operation, is_loss
from .factors import ParameterUse
from .multipliers import MultiplierTracker, Source, Trail
from .reductions import Factor, Pending, constant_part, norm
from .rows import Difference, Key
from .sampling import values_of
from .state import State

_PRODUCTS = {"matmul", "bmm", "mm", "einsum", "tensordot", "inner", "vecdot"}
_GATES = {"softmax", "logsumexp", "exp", "exp2", "sigmoid", "topk"}


@dataclass(eq=False, kw_only=True)
class _Scores(Source):
    """A product of two activations. It is attention if it reaches a softmax or its like."""

    query: Tensor
    key: Tensor
    product: Callable[[], Tensor]
    count: int
    head_size: float
    feeders: Trail
    needs_softmax: bool
    passes_caps: bool = True
    is_recorded: bool = False


class AttentionLogits:
    """Records each attention's logits before masks and biases, which do not scale with width."""

    def __init__(self, state: State, multipliers: MultiplierTracker) -> None:
        self._state = state
        self._multipliers = multipliers
        self._builds_graph = True
        self._entrywise: tuple[Any, ...] | None = None

    def observe(self, operation: Operation, output: Any, builds_graph: bool) -> None:
        """Look at an operation that has no parameter among its operands."""
        name, tensors, self._builds_graph = operation.name, operation.tensors, builds_graph
        if name == "scaled_dot_product_attention":
            query, key = operation.argument(0, "query"), operation.argument(1, "key")
            scale = operation.kwargs.get("scale")
            self._observe_fused(query, key, query.shape[-1] ** -0.5 if scale is None else scale)
        elif name == "flex_attention":
            query, key, _, score_mod, _, scale, *_ = operation.args
            self._observe_fused(query, key, scale * _slope(score_mod, query.device))
        elif name in _PRODUCTS and len(tensors) == 2:
            for tensor in tensors:  # Retention and linear attention have no softmax.
                self._observe_scores(tensor, is_certain=False)
            self._multipliers.mark(output, self._product(operation, output))
        elif name == "baddbmm":
            scores = self._product(Operation(torch.bmm, tuple(tensors[1:3]), {}), output)
            self._multipliers.mark(output, scores, abs(operation.kwargs.get("alpha", 1.0)))
        elif name == "mul" and len(tensors) == 2:
            self._entrywise = (weakref.ref(output), *tensors)
        elif name in ("sum", "mean") and self._entrywise and self._entrywise[0]() is tensors[0]:
            self._observe_sum(operation, output, *self._entrywise[1:])
        elif name in _GATES or is_loss(name):
            self._observe_scores(tensors[0], is_certain=name == "softmax")
            self._note_layers("reaches_output" if is_loss(name) else "reaches_gate", tensors[0])

    def _observe_fused(self, query: Tensor, key: Tensor, scale: Factor) -> None:
        def product() -> Tensor:
            keys = key
            if key.ndim > 2 and 1 < key.shape[-3] < query.shape[-3]:
                keys = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
            return self._logits(query, keys.mT)

        count = 1 if query.is_nested else query.numel() // query.shape[-1] * key.shape[-2]
        self._record(self._scores(query, key, product, count, query.shape[-1]), scale)

    def _observe_sum(
        self, operation: Operation, output: Tensor, query: Tensor, key: Tensor
    ) -> None:
        """``(q * k).sum(-1)`` is a product too."""
        if (einsum := summed_product(query, key, operation)) is None or not output.numel():
            return
        scores = self._product(einsum, output)
        scores.product = partial(einsum.run_with, widened)
        # Along another axis it is more often a weighted sum of values.
        scores.needs_softmax |= operation.argument(1, "dim") not in (
            -1,
            max(query.ndim, key.ndim) - 1,
        )
        factor = output.numel() / operation.tensors[0].numel() if operation.name == "mean" else 1.0
        self._multipliers.mark(output, scores, factor)

    def _product(self, operation: Operation, output: Tensor) -> _Scores:
        left, right = operation.tensors
        is_matmul = operation.name in ("matmul", "bmm", "mm") and right.ndim > 1
        product = partial(self._logits, left, right) if is_matmul else operation.run
        head_size = summed_size(operation, output) if output.numel() else 0
        return self._scores(left, right, product, output.numel(), head_size)

    def _logits(self, query: Tensor, keys: Tensor) -> Tensor:
        """The logits of a sample of positions. All of them would dwarf a fused kernel's memory."""
        if not query.is_nested:
            query = self._state.sampler.queries(query, keys.shape[-1])
        if torch.float16 in (query.dtype, keys.dtype):  # Unscaled, they may overflow in it.
            with torch.autocast(query.device.type, enabled=False):
                return widened(query) @ widened(keys)
        return query @ keys

    def _observe_scores(self, logits: Tensor, is_certain: bool) -> None:
        for source, factor in self._multipliers.trail(logits).items():
            if not isinstance(source, _Scores) or source.is_recorded:
                continue
            if is_certain or not source.needs_softmax:
                self._record(source, factor)

    def _note_layers(self, quantity: str, tensor: Tensor) -> None:
        if self._state.at_init:
            for source in self._multipliers.trail(tensor):
                if isinstance(source, ParameterUse):
                    self._state.collector.add(Key(quantity, source.name, source.call), 1.0)

    def finish_forward(self) -> None:
        self._entrywise = None

    def _scores(
        self, query: Tensor, key: Tensor, product: Callable[[], Tensor], count: int, size: float
    ) -> _Scores:
        feeders = self._multipliers.trail(query) | self._multipliers.trail(key)
        # Random features also meet an exponential, but they do not train. Inside an autograd
        # function, as in a tiled attention, there is no telling what trains.
        may_train = (
            all(unwrapped_tensor(x).requires_grad for x in (query, key))
        ) or not self._builds_graph
        return _Scores(
            query=query,
            key=key,
            product=product,
            count=count,
            head_size=size,
            feeders=feeders,
            needs_softmax=not may_train,
        )

    def _record(self, scores: _Scores, scale: Factor) -> None:
        scores.is_recorded = True
        name, collector = self._state.stack[-1].name, self._state.collector
        call = self._state.count(("attention", name))
        head_size, logits = scores.head_size, values_of(scores.product())
        sample = Difference((logits,), logits.shape, scores.count if logits.numel() else 0)
        collector.add_difference(Key("attention", name, call), sample, scale)
        # What the logits become once queries and keys align, as they do in training.
        query, key = map(self._state.magnitude, (scores.query, scores.key))
        collector.add(Key("attention_bound", name, call), query * key * scale * head_size)
        # Small queries may make up for the scale at init. Their updates must do so too.
        if (change := self._state.change(("query", name, call), scores.query)) and change.count:
            bound = collector.reducer.later(*change.terms) * key * scale * head_size
            collector.add(Key("query_change_bound", name, call), bound)
        if self._state.at_init or not isinstance(scale, Pending):  # A tensor's may be learned.
            collector.add(Key("attention_scale", name, call), scale)
        if self._state.follows_constants:
            collector.add(Key("constant_multiplier", name, call), constant_part(scale))
        if self._state.at_init:
            collector.add(Key("head_size", name, call), head_size)
        # A scale other than 1/d acts as a multiplier on the layers that make queries and keys.
        for source, factor in scores.feeders.items():
            source.multiplier = factor * scale * head_size
            if isinstance(source, ParameterUse) and self._state.at_init:
                collector.add(Key("head_size", source.name, source.call), head_size)


def _slope(score_mod: Callable[..., Tensor], device: torch.device) -> Factor:
    """The factor that flex attention's ``score_mod`` puts on a small score."""
    first = torch.zeros((), dtype=torch.int32, device=device)
    # Activation checkpointing must not count what this saves.
    with torch.enable_grad(), saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        score = torch.zeros((), device=device, requires_grad=True)
        if not (modified := score_mod(score, first, first, first, first)).requires_grad:
            return 1.0
        (slope,) = torch.autograd.grad(modified, score, materialize_grads=True)
    return norm(slope.where(slope != 0, 1.0), 1)  # Zero where the first position is masked.
