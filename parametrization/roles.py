"""Infer each tensor's role from which of its axes grow, and which of them it is summed over."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from torch import nn

from .._base.names import parent_of
from .._base.roles import ROLES
from .heads import head_size, is_attention
from .names import Shape, direction_of, layer_of, listed, match, starred
from .trace import Trace
from .uses import WeightUse, downstream, find_uses, normalized_outputs

_KEY_OR_VALUE = re.compile(r"(^w?|_)(k|v|kv|key|value)(_|$)")
_LINEAR_FORWARDS = {
    f"{layer}.forward"
    for layer in ("Linear", "Conv1D", *(f"Conv{t}{n}d" for t in ("", "Transpose") for n in "123"))
}


@dataclass(frozen=True, kw_only=True)
class TensorRole:
    """What a tensor is in the base model.

    Attributes:
        role: One of ``ROLES``, or "tied" for a tensor that is both an input and a readout.
        growing: The axes that grow with width.
        fan_in: The axes that are summed over; for a tied tensor, those of its use as an input.
        sites: The layers that sum it over a growing axis, on which a multiplier can be hooked.
            Without any, the multiplier is folded away.
        input_sites: The same, for its use as an input.
        names: Every name that it has.
        is_first: Whether it brings the data in: an embedding, or the first layer if there is none.
        is_last: Whether it is a readout that makes the model's output, as a router does not.
        direction: For the magnitude of a weight norm, the name of the tensor that it is a norm of.
    """

    role: str
    shape: Shape
    growing: frozenset[int]
    names: tuple[str, ...]
    fan_in: frozenset[int] = frozenset()
    sites: tuple[str, ...] = ()
    input_sites: tuple[str, ...] = ()
    is_first: bool = False
    is_last: bool = False
    direction: str | None = None

    def growth(self, shape: Shape) -> float | None:
        """The ratio of one growing axis at ``shape``: of one that is summed over, if any is."""
        axes = sorted(self.growing & self.fan_in or self.growing)
        return shape[axes[0]] / self.shape[axes[0]] if axes else None

    def ratios(self, shape: Shape) -> tuple[float, float]:
        """Fan-in and fan-out at ``shape``, over those of the base model."""
        ratios = {axis: shape[axis] / self.shape[axis] for axis in self.growing}
        return (
            math.prod(ratios[axis] for axis in self.growing & self.fan_in),
            math.prod(ratios[axis] for axis in self.growing - self.fan_in),
        )


def infer_roles(
    base: nn.Module, wide: Mapping[str, Shape], trace: Trace | None, overrides: Mapping[str, str]
) -> dict[str, TensorRole]:
    """The role of each parameter of ``base``, given the shapes of a wider model."""
    aliases = defaultdict(list)
    for name, tensor in base.named_parameters(remove_duplicate=False):
        aliases[tensor].append(name)
    forced = _forced_roles(overrides, wide)
    traced, latents = (find_uses(trace), normalized_outputs(trace)) if trace else ({}, set())
    grow = {name for name, tensor in base.named_parameters() if tensor.shape != wide[name]}
    roles, unknown = {}, []
    for tensor, names in aliases.items():
        name, shape = names[0], tuple(tensor.shape)
        growing = frozenset(axis for axis, size in enumerate(shape) if size != wide[name][axis])
        uses = _uses(base, names, seen := traced.get(name, []))
        found = TensorRole(role="fixed", shape=shape, growing=growing, names=tuple(names))
        role: TensorRole | None
        if (direction := direction_of(name)) in wide:
            role = replace(found, role="vector" if growing else "fixed", direction=direction)
        else:
            role = _infer(base, found, uses, seen) if uses else _from_shape(found, wide[name])
        is_latent = name in latents and trace and _feeds(name, trace, traced, grow)
        if role and role.role == "readout" and is_latent:
            role = replace(role, role="hidden")
        if wanted := next((forced[alias] for alias in names if alias in forced), None):
            role = _override(name, role or found, wanted)
        if role is None:
            unknown.append(name)
        else:
            roles[name] = role
    if unknown:
        raise ValueError(_unknown_roles(unknown, traced=trace is not None))
    return _with_ends(base, roles, traced)


def _feeds(name: str, trace: Trace, traced: Mapping[str, list[WeightUse]], grow: set[str]) -> bool:
    """Whether a tensor that grows is applied to what this one makes. Another tower's is not."""
    order = list(traced)
    later = grow.intersection(order[order.index(name) + 1 :] if name in order else [])
    modules = {use.module for other in later for use in traced[other]}
    return any(event.module in modules for event in downstream(trace, name))


def _with_ends(
    model: nn.Module, roles: dict[str, TensorRole], traced: Mapping[str, list[WeightUse]]
) -> dict[str, TensorRole]:
    """Mark the tensors that the embedding and output multipliers are for."""
    order = [name for name in traced or roles if roles[name].role not in ("vector", "fixed")]
    inputs = [name for name, own in roles.items() if own.role in ("input", "tied")]
    embeddings = [
        name
        for name in inputs
        for site in roles[name].input_sites
        if isinstance(model.get_submodule(site), nn.Embedding)
        and not is_attention(model.get_submodule(parent_of(site)))  # Not a table of logit biases.
    ]
    first = embeddings or [name for name in order[:1] if name in inputs]
    body = [at for at, name in enumerate(order) if roles[name].role == "hidden"]
    last = [name for name in order[max(body, default=-1) + 1 :] if roles[name].role == "readout"]
    return {
        name: replace(own, is_first=name in first, is_last=name in last or own.role == "tied")
        for name, own in roles.items()
    }


def _uses(model: nn.Module, names: list[str], seen: list[WeightUse]) -> set[WeightUse]:
    """How a tensor is used: as its layer's type says, and as it was seen to be elsewhere."""
    declared = {
        layer_of(name)[0]: axes for name in names if (axes := _fan_in(model, name)) is not None
    }
    called = {use.module for use in seen}
    uses = {WeightUse(own, axes) for own, axes in declared.items() if own in called or not seen}
    return uses | {use for use in seen if use.module not in declared}


def _fan_in(model: nn.Module, name: str) -> frozenset[int] | None:
    """The axes that a well-known layer sums its tensor over."""
    layer, leaf = layer_of(name)
    module = model.get_submodule(layer)
    axes = frozenset(range(model.get_parameter(name).ndim))
    if isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention):
        return axes - {0} if "weight" in leaf else frozenset()
    if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm | nn.RMSNorm):
        return frozenset() if leaf in ("weight", "bias") else None
    if leaf != "weight":
        return None
    if isinstance(module, nn.modules.conv._ConvNd) and module.transposed:
        # Stored as (in, out / groups, ...): a depthwise one does not sum over its first axis.
        return axes - ({0, 1} if 1 < module.groups == module.in_channels else {1})
    if isinstance(module, nn.Linear | nn.Bilinear | nn.modules.conv._ConvNd):
        return axes - {0}
    return frozenset({0}) if type(module).__name__ == "Conv1D" else None


def _infer(
    model: nn.Module, found: TensorRole, uses: set[WeightUse], seen: list[WeightUse]
) -> TensorRole | None:
    reading = sorted(use for use in uses if use.fan_in & found.growing)
    writing = sorted(uses.difference(reading))
    if not found.growing:
        return found
    if writing:
        found = replace(found, input_sites=_sites(model, found, writing))
    if not reading:
        is_vector = sum(size > 1 for size in found.shape) <= 1 and not writing[0].fan_in
        return replace(found, role="vector" if is_vector else "input", fan_in=writing[0].fan_in)
    found = replace(found, fan_in=reading[0].fan_in, sites=_sites(model, found, reading))
    if found.growing - found.fan_in or (not writing and _is_key_or_value(model, found, seen)):
        return replace(found, role="hidden")
    if not writing:
        return replace(found, role="readout")
    tied = replace(found, role="tied", fan_in=writing[0].fan_in)
    return tied if tied.sites or tied.input_sites else None


def _from_shape(found: TensorRole, wide: Shape) -> TensorRole | None:
    """The role of a tensor whose use is unknown, where every layout would give the same."""
    if not found.growing:
        return found
    if len(found.growing) == 1 and sum(size > 1 for size in found.shape) <= 1:
        return replace(found, role="vector")
    if len(found.growing) == 2 and len({wide[a] / found.shape[a] for a in found.growing}) == 1:
        return replace(found, role="hidden", fan_in=frozenset({max(found.growing)}))
    return None


def _sites(model: nn.Module, found: TensorRole, uses: list[WeightUse]) -> tuple[str, ...]:
    """The layers behind these uses, if a hook on each is the same as scaling the tensor there."""
    for use in uses:
        module = model.get_submodule(use.module)
        is_linear = type(module).forward.__qualname__ in _LINEAR_FORWARDS
        # MultiheadAttention reads its output layer's weight and never calls the layer.
        is_called = not isinstance(
            model.get_submodule(parent_of(use.module)), nn.MultiheadAttention
        )
        owns = (use.module, "weight") in map(layer_of, found.names)
        if not (owns and is_called and (is_linear or isinstance(module, nn.Embedding))):
            return ()
    return tuple(dict.fromkeys(use.module for use in uses))


def _is_key_or_value(model: nn.Module, found: TensorRole, seen: list[WeightUse]) -> bool:
    """With a fixed number of K/V heads these projections have the shape of a readout."""
    module, leaf = layer_of(found.names[0])
    layer = module if leaf == "weight" else found.names[0]
    attention = model.get_submodule(parent_of(layer))
    if not is_attention(attention):
        return False
    size = head_size(attention)
    fan_out = math.prod(n for axis, n in enumerate(found.shape) if axis not in found.fan_in)
    # An output projection to a fixed size may have that shape too, but comes after the softmax.
    is_early = bool(seen) and parent_of(layer) not in seen[0].attended
    is_heads = is_early and size is not None and fan_out % size == 0
    return is_heads or bool(_KEY_OR_VALUE.search(layer.rpartition(".")[2]))


def _forced_roles(overrides: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    for pattern, role in overrides.items():
        if role not in ROLES:
            raise ValueError(
                f"overrides[{pattern!r}] is {role!r}; a role is one of {', '.join(ROLES)}."
            )
    return match(overrides, names, "overrides")


def _override(name: str, found: TensorRole, role: str) -> TensorRole:
    if role == found.role:
        return found
    if role == "fixed":
        return replace(found, role=role, sites=(), input_sites=())
    if not found.growing:
        raise ValueError(
            f"overrides= makes {name} {role!r}, but its shape {found.shape} does not grow with "
            "width. Narrow the pattern."
        )
    if role in ("input", "vector"):
        return replace(found, role=role, fan_in=frozenset(), sites=())
    fan_in = found.fan_in & found.growing or frozenset({max(found.growing)})
    sites = found.sites if found.role != "tied" else ()
    return replace(found, role=role, fan_in=fan_in, sites=sites, input_sites=())


def _unknown_roles(names: list[str], *, traced: bool) -> str:
    cause = (
        "In a forward pass each was unused, or was both an input and a readout with no layer to "
        "carry the multiplier between the two (use an nn.Embedding for the input)."
        if traced
        else "The shape fits more than one, and no forward pass could be run to see the use: "
        "pass example=, an input of the model."
    )
    return (
        f"Cannot infer the role of {listed(names)}. {cause} Or name the role, as in "
        f'overrides={{"{starred(names[0])}": "input"}}; the roles are {", ".join(ROLES)}.'
    )
