"""Everything that is learnt about a model by building it small."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from .._base.names import is_within
from .._base.sharding import full_shape
from .attention import AttentionScale, find_attention
from .builtin_factors import FactorPlace
from .empty import empty_weights, on_the_side
from .examples import trace_example
from .experts import Mixtures, experts_follow_width, find_mixtures, gate_multiplier
from .initialization import Draws, Init, measure
from .names import Shape, listed, match, named_tensors
from .own_factors import OwnFactors
from .residual import blocks_of, find_branches, find_stacks
from .roles import TensorRole, infer_roles
from .schemes import Scheme
from .trace import Trace

Factory = Callable[[], nn.Module]

# Wide enough that a size which is rounded up to some multiple is still seen to grow.
PROBE_RATIO = 4


class Size(NamedTuple):
    """A model's sizes. None is one that ``build`` is not given."""

    width: int
    depth: int | None = None
    experts: int | None = None


def factory_at(build: Callable[..., nn.Module], size: Size) -> Factory:
    depth = () if size.depth is None else (size.depth,)
    experts = {} if size.experts is None else {"experts": size.experts}
    return partial(build, size.width, *depth, **experts)


@dataclass(frozen=True, kw_only=True)
class Hints:
    """What the user says where inference cannot; see ``Parametrization``."""

    overrides: Mapping[str, str]
    attention: Mapping[str, str | None]
    residual: Sequence[str]
    example: Any


@dataclass(kw_only=True)
class BaseModel:
    """The model at the base width, one depth and one number of experts.

    Attributes:
        builtin: The power of the width by which the model itself multiplies a parameter.
        stacks: The blocks of each stack.
        stream_norms: The modules in a block that lie on the stream, not on a branch.
        example: An input on which it ran.
    """

    roles: dict[str, TensorRole]
    inits: dict[str, Init]
    attention: dict[str, AttentionScale] = field(default_factory=dict)
    builtin: dict[FactorPlace, float] = field(default_factory=dict)
    stacks: dict[str, list[str]] = field(default_factory=dict)
    branches: list[str] = field(default_factory=list)
    stream_norms: list[str] = field(default_factory=list)
    mixtures: Mixtures | None = None
    experts_follow_width: bool = False
    example: Any = None

    @property
    def tunables(self) -> tuple[str, ...]:
        """Those that this model has a place for."""
        places = {
            "init_scale": any(init.is_random_matrix for init in self.inits.values()),
            "embedding_multiplier": any(role.is_first for role in self.roles.values()),
            "output_multiplier": any(role.is_last for role in self.roles.values()),
            "attention_multiplier": any(own.has_softmax for own in self.attention.values()),
        }
        return tuple(name for name, is_there in places.items() if is_there)

    def block_of(self, name: str) -> str | None:
        blocks = (block for stack in self.stacks.values() for block in stack)
        return next((block for block in blocks if is_within(name, block)), None)

    def counterpart(self, name: str, base: BaseModel) -> str:
        """The name that stands for this one in a model of another depth."""
        for stack, blocks in self.stacks.items():
            if (block := self.block_of(name)) in blocks and (others := base.stacks.get(stack)):
                first = blocks.index(block) % len(others)
                names = (other + name.removeprefix(block) for other in others[first:] + others)
                return next((other for other in names if other in base.inits), name)
        return name


def inspect_base(
    factory: Callable[[Size], Factory], size: Size, scheme: Scheme, hints: Hints
) -> BaseModel:
    """Build the model at this size, and beside it a larger one along each axis that has a rule."""
    wider = factory(size._replace(width=PROBE_RATIO * size.width))
    with on_the_side():
        with Draws() as draws:
            model = _built(factory(size))
        inits = {name: measure(tensor, draws) for name, tensor in model.named_parameters()}
        model, wide = model.cpu().eval(), _skeleton(wider)
        example, seen = trace_example(model, hints.example)
        roles = infer_roles(model, shapes := _wider_shapes(model, wide), seen, hints.overrides)
        own = seen and OwnFactors(
            base=model, wide=wide, width_ratio=PROBE_RATIO, example=example, seen=seen, roles=roles
        )
        if own and (keys := own.learned_keys()):
            overrides = {**dict.fromkeys(keys, "input"), **hints.overrides}
            own = replace(own, roles=(roles := infer_roles(model, shapes, seen, overrides)))
        result = BaseModel(roles=roles, inits=inits, example=example)
        result.experts_follow_width = experts_follow_width(model, roles, seen)
        is_scaled = scheme.attention is not None
        result.attention = find_attention(
            model, wide, seen, hints.attention, own if is_scaled else None, is_scaled=is_scaled
        )
        if scheme.input.init is not None and own:
            result.builtin = own.on_parameters()
        if scheme != Scheme():
            _warn_of_blind_spots(model, roles, seen)
        if size.depth and scheme.depth_alpha is not None:
            deeper = factory(size._replace(depth=2 * size.depth))
            stacks = find_stacks(model, _skeleton(deeper))
            result.stacks = {stack: blocks_of(model, stack) for stack in stacks}
            result.branches, result.stream_norms = _stream(model, result, hints.residual, seen)
        if size.experts and scheme.expert_lr is not None:
            more = _skeleton(factory(size._replace(experts=2 * size.experts)))
            result.mixtures = find_mixtures(model, more, size.experts, seen)
    return result


def inspect_gates(base: Factory, few: BaseModel, other: Factory, many: BaseModel) -> float:
    """The multiplier for the experts of ``other``, a model that has only another number of them."""
    if few is many or few.mixtures is None or many.mixtures is None:
        return 1.0
    with on_the_side():
        first, second = (_built(factory).cpu().float().eval() for factory in (base, other))
        return gate_multiplier(first, few.mixtures, second, many.mixtures, few.example)


def _built(factory: Factory) -> nn.Module:
    model = factory()
    if not isinstance(model, nn.Module):
        raise TypeError(f"build must return an nn.Module, not {type(model).__name__}.")
    if lazy := [name for name, p in model.named_parameters() if nn.parameter.is_lazy(p)]:
        raise ValueError(f"{listed(lazy)} has no shape yet. Run the model once inside build.")
    for name, module in model.named_modules():
        if any(kind.__name__ == "MuReadout" for kind in type(module).__mro__):
            raise ValueError(
                f"{name} is mup's MuReadout, so its multiplier would be applied twice. "
                "Build an ordinary model, with nn.Linear in its place."
            )
    return model


def _skeleton(factory: Factory) -> nn.Module:
    """Without its tensors, unless the model's code needs their values as it builds."""
    try:
        with empty_weights():
            return _built(factory)
    except (RuntimeError, TypeError):
        return _built(factory)


def _wider_shapes(base: nn.Module, wide: nn.Module) -> dict[str, Shape]:
    narrow, shapes = (
        {name: full_shape(tensor) for name, tensor in named_tensors(model).items()}
        for model in (base, wide)
    )
    if odd := sorted(narrow.keys() ^ shapes.keys()):
        raise ValueError(
            f"{listed(odd)} is not there at every width. Width may change only the sizes of "
            "tensors: keep the numbers of layers and of per-head modules fixed. For more layers or "
            "experts, pass base_depth= or base_experts=."
        )
    if narrow == shapes:
        raise ValueError("No parameter changes shape with width: build must use its argument.")
    return shapes


def _warn_of_blind_spots(
    model: nn.Module, roles: Mapping[str, TensorRole], seen: Trace | None
) -> None:
    if seen is None and not any(role.role in ("readout", "tied") for role in roles.values()):
        warnings.warn(
            "Found no readout, and could not run the model to look for one. If it makes its "
            "logits from an embedding's weight, pass example=, an input of the model.",
            stacklevel=2,
        )
    elif seen is None:
        warnings.warn(
            "Could not run the model on the CPU, so a factor of its own, such as sqrt(width) on an "
            "embedding, would go unseen and stack on muP's. Pass example=, an input of the model, "
            "and give any GPU-only kernel a fallback for CPU tensors; or confirm with a check.",
            stacklevel=2,
        )
    normed = {n for name, role in roles.items() if role.direction for n in (name, role.direction)}
    derived = [n for n in roles if ".parametrizations." in f".{n}" or n.endswith("weight_orig")]
    if unknown := [name for name in derived if name not in normed]:
        warnings.warn(
            f"{listed(unknown)} is turned into a weight by a reparametrization, such as spectral "
            "norm. It is scaled as if it were the weight itself: confirm that with a check.",
            stacklevel=2,
        )


def _stream(
    model: nn.Module, found: BaseModel, patterns: Sequence[str], seen: Trace | None
) -> tuple[list[str], list[str]]:
    if not found.stacks:
        raise ValueError("No block is added with depth: build must use its second argument.")
    blocks = [block for stack in found.stacks.values() for block in stack]
    branches, norms = ([], []) if seen is None else find_branches(model, blocks, seen)
    if patterns:
        names = list(match(dict.fromkeys(patterns), dict(model.named_modules()), "residual"))
        return [n for n in names if not any(n != o and is_within(n, o) for o in names)], norms
    bare = [block for block in blocks if not any(is_within(name, block) for name in branches)]
    if bare or not branches:
        raise ValueError(
            f"Found no residual branch in {listed(bare or found.stacks)}. Name the modules whose "
            'output is added to the stream, as in residual=["blocks.*.attn", "blocks.*.mlp"]'
            + (", or pass example=, an input of the model." if seen is None else ".")
        )
    return branches, norms
