"""Find a model's routers and experts, and the factor by which its gates follow their number."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .._base.names import is_within, matrix_of, parent_of
from .names import named_tensors
from .residual import find_stacks
from .roles import TensorRole
from .trace import Trace, call, tensors_in
from .uses import find_uses

# So much of a router's own init breaks the ties between copies, and hardly moves a gate.
_TIE_BREAK = 1e-4
# The share of the experts' effect on the output that the right factor may leave unexplained.
_MISFIT = 0.01


@dataclass(frozen=True, kw_only=True)
class Mixtures:
    """The mixtures of a model that has ``count`` experts in each, and runs ``top_k`` on a token.

    Attributes:
        routers: The tensors that score the experts.
        experts: Each tensor of an expert, with its name in the first expert. That is its own name
            if it holds all the experts.
        last: Those of them that make an expert's output.
        axes: For a tensor that holds all the experts, or their scores, the axis that counts them.
    """

    count: int
    top_k: int
    routers: frozenset[str]
    experts: Mapping[str, str]
    last: frozenset[str]
    axes: Mapping[str, int]


def find_mixtures(model: nn.Module, more: nn.Module, count: int, seen: Trace | None) -> Mixtures:
    """From a model with ``count`` experts, its trace, and the same model with ``more``."""
    if seen is None:
        raise ValueError("To find the experts, pass example=, an input of the model.")
    own, others, uses = dict(model.named_parameters()), named_tensors(more), find_uses(seen)
    axes = {
        name: axis
        for name, tensor in own.items()
        for axis, size in enumerate(tensor.shape)
        if name in others and size != others[name].shape[axis]
    }

    def is_router(name: str) -> bool:
        shape, is_summed = own[name].shape, any(use.fan_in for use in uses.get(name, ()))
        return shape[axes[name]] == count and (len(shape) == 1 or (len(shape) == 2 and is_summed))

    routers = frozenset(filter(is_router, axes))
    experts = {name: name for name in axes if name not in routers}
    for stack in find_stacks(model, more):
        first = next(iter(dict(model.get_submodule(stack).named_children())))
        for name in (name for name in own if is_within(name, stack)):
            experts[name] = f"{stack}.{first}.{name.removeprefix(f'{stack}.').partition('.')[2]}"
    if not experts:
        raise ValueError("No expert is added with `experts`: build must use that keyword.")
    order = [experts.get(name, name) for name in uses if name in routers or own[name].ndim > 1]
    last = _last_matrices(order, experts)
    return Mixtures(
        count=count,
        top_k=_top_k(seen, count),
        routers=routers,
        experts=experts,
        last=frozenset(name for name, first in experts.items() if matrix_of(first) in last),
        axes=axes,
    )


def _last_matrices(order: list[str], experts: Mapping[str, str]) -> set[str]:
    """The last of each run of experts' matrices in the forward pass."""
    matrices = (name for name in dict.fromkeys(order) if matrix_of(name) == name)
    runs = itertools.groupby(matrices, experts.__contains__)
    return {[*run][-1] for is_expert, run in runs if is_expert}


def _top_k(seen: Trace, count: int) -> int:
    """A mixture that makes no choice runs all its experts."""
    choices = [
        event.args[1] if event.op == "topk" else 1
        for event in seen.events
        if event.op in ("topk", "argmax", "max") and event.inputs[0].shape[-1:] == (count,)
    ]
    return max(choices, default=count)


def experts_follow_width(
    model: nn.Module, roles: Mapping[str, TensorRole], seen: Trace | None
) -> bool:
    """Whether a top-k chooses among the matrices of a stack that grows with width."""
    events = seen.events if seen else []
    counts = {event.inputs[0].shape[-1:] for event in events if event.op == "topk"}
    return any(
        len(role.shape) == 3 and 0 in role.growing and role.shape[:1] in counts
        for name, role in roles.items()
        if not isinstance(model.get_submodule(parent_of(name)), nn.Conv1d)
    )


@torch.no_grad()
def gate_multiplier(
    base: nn.Module, few: Mixtures, model: nn.Module, many: Mixtures, example: object
) -> float:
    """The factor on each expert's output with which ``model``'s gates can add up as ``base``'s.

    Gates may be normalized over the chosen experts, over all, or not at all, and the model may
    scale them itself. So the factor is found by trial. With every expert a copy of one, a mixture
    is that expert times the sum of its gates, and the right factor makes the two models equal.
    Both models' weights are overwritten.
    """
    originals = {name: _nonzero(tensor) for name, tensor in base.named_parameters()}
    buffers = dict(base.named_buffers())
    for name, buffer in model.named_buffers():
        if name in buffers and buffers[name].shape == buffer.shape:
            buffer.copy_(buffers[name])

    def output(of: nn.Module, mixtures: Mixtures, factor: float) -> Tensor:
        for name, tensor in of.named_parameters():
            value = originals[mixtures.experts.get(name, name)]
            if (axis := mixtures.axes.get(name)) is not None:
                value = torch.cat([value.chunk(few.count, axis)[0]] * mixtures.count, axis)
            if name in mixtures.routers:
                value = value + _TIE_BREAK * value.abs().mean() * torch.randn_like(value)
            tensor.copy_(value * factor if name in mixtures.last else value)
        results = [own for own in tensors_in(call(of, example)) if own.is_floating_point()]
        return next((own for own in results if own.ndim), results[0])

    wanted = output(base, few, 1.0)
    allowed = _MISFIT * (wanted - output(base, few, 0.0)).norm()
    active, count = many.top_k / few.top_k, many.count / few.count
    powers = {active**p * count**q: (p, q) for q in (-1, 0.5, 1, 0) for p in (-0.5, -1, 0)}
    misfits = {own: float((output(model, many, own) - wanted).norm()) for own in powers}
    best = min(misfits, key=misfits.__getitem__)
    if misfits[best] < allowed:
        of_top_k, of_count = powers[best]
        # The chosen experts' share of a softmax falls with the count only until training has
        # sharpened the router. Making up for that overshoots, and trains worse.
        return active ** (of_top_k + of_count) if of_count > 0 else best
    warnings.warn(
        f"Could not tell how the gates' sum changes from {few.count} experts to {many.count}, so "
        "it is left as it is. Confirm with a check along experts.",
        stacklevel=2,
    )
    return 1.0


def _nonzero(tensor: Tensor) -> Tensor:
    """A zero init would hide what lies behind it."""
    if tensor.any() or not tensor.is_floating_point():
        return tensor.clone()
    return torch.randn_like(tensor) / math.sqrt(max(tensor.shape, default=1))
