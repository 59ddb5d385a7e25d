"""``Parametrization``: one object that builds a scaled model and its optimizer at any size."""

from __future__ import annotations

import copy
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._base.applying.groups import Group
from .absolute import absolute_settings, count_parameters
from .applying import apply_multipliers
from .base_model import BaseModel, Factory, Hints, Size, factory_at, inspect_base, inspect_gates
from .base_shapes import find_base_width, read_base_shapes, require_same_axes, write_base_shapes
from .empty import empty_weights
from .explanation import factor_table
from .folding import forget_folds, unfold
from .fused_losses import refuse_skipped_multipliers
from .init_methods import find_init
from .initialization import Draws
from .multipliers import AppliedScaling, find_scaled
from .optimizers import (
    defaults_of,
    groups_of,
    make_optimizer,
    mark_scaled,
    require_known,
    scale_in_place,
)
from .scaled_model import ScaledModel, ScaledTensor
from .schemes import SCHEMES, Scheme
from .stages import refuse_traced_stage
from .tunables import Tunables
from .update_rules import DECAYS, rule_named

if TYPE_CHECKING:
    import pandas as pd


class Parametrization:
    """Scales an ordinary model by a scheme's rules, with no edit to its code.

    At the base size, and with the tunables left at 1, the model is exactly what ``build`` returns.

    Args:
        build: ``build(width)``, or ``build(width, depth)`` if ``base_depth`` is given. With
            ``base_experts``, it is also given the keyword ``experts``.
        base_width: The width at which the hyperparameters are tuned.
        scheme: A name in ``SCHEMES``, or a ``Scheme`` of your own.
        base_depth: The depth at which the hyperparameters are tuned.
        base_experts: The number of experts in each mixture at which they are tuned.
        decay: "product" holds each tensor's learning rate x weight decay at its base value;
            "constant" holds the weight decay itself.
        example: An input of the model (a tensor, a tuple of arguments or a dict of them), for one
            forward pass that shows how each tensor is used. By default ``build.example``, or else
            one that the model's first layer suggests.
        overrides: ``{parameter pattern: role}``, in place of the inferred roles.
        attention: ``{module pattern: name}``, naming the float attribute that holds an attention
            scale or the child whose output is the query; None leaves that module alone.
        residual: Patterns of the modules whose output is added to the residual stream.
        init_scale: A factor on the init of every random weight matrix and embedding.
        embedding_multiplier: A factor on the embeddings, or on the first layer if there are none.
        output_multiplier: A factor on the logits.
        attention_multiplier: A factor on the attention logits.
        lr_factors: ``{role or parameter pattern: factor}`` on the learning rate. The factors of all
            the keys that match a tensor multiply.
        no_decay: Roles or parameter patterns that get no weight decay.
    """

    def __init__(
        self,
        build: Callable[..., nn.Module],
        base_width: int,
        scheme: str | Scheme = "mup",
        *,
        base_depth: int | None = None,
        base_experts: int | None = None,
        decay: str = "product",
        example: Any = None,
        overrides: Mapping[str, str] | None = None,
        attention: Mapping[str, str | None] | None = None,
        residual: str | Sequence[str] | None = None,
        init_scale: float = 1.0,
        embedding_multiplier: float = 1.0,
        output_multiplier: float = 1.0,
        attention_multiplier: float = 1.0,
        lr_factors: Mapping[str, float] | None = None,
        no_decay: str | Sequence[str] = (),
    ) -> None:
        if isinstance(build, nn.Module) or not callable(build):
            raise TypeError("build must be a function from a width to a model, not a model.")
        if decay not in DECAYS:
            raise ValueError(f"Unknown decay {decay!r}; choose from {', '.join(DECAYS)}.")
        self.build, self.scheme, self.decay = build, _scheme(scheme), decay
        self.base_width = _positive("base_width", base_width)
        self.base_depth = None if base_depth is None else _positive("base_depth", base_depth)
        self.base_experts = None
        if base_experts is not None:
            self.base_experts = _positive("base_experts", base_experts)
        if self.base_depth is None and (self.scheme.depth_alpha is not None or residual):
            raise ValueError("Scaling along depth needs base_depth=, and build(width, depth).")
        self._hints = Hints(
            overrides=dict(overrides or {}),
            attention=dict(attention or {}),
            residual=[residual] if isinstance(residual, str) else list(residual or ()),
            example=getattr(build, "example", None) if example is None else example,
        )
        self._bases: dict[Size, BaseModel] = {}
        self._gates: dict[int | None, float] = {}
        self._tunables = Tunables(
            init_scale=init_scale,
            embedding_multiplier=embedding_multiplier,
            output_multiplier=output_multiplier,
            attention_multiplier=attention_multiplier,
            lr_factors=lr_factors or {},
            no_decay=no_decay,
        )
        self._tunables.require_effect(self._base(self._base_size).roles.values(), self.tunables)
        self._warn_of_hidden_experts()

    @property
    def tunables(self) -> tuple[str, ...]:
        """Of ``init_scale`` and the three multipliers, the names of those that this model has."""
        return self._base(self._base_size).tunables

    def tuned(self, **tunables: Any) -> Parametrization:
        """A copy with other values of the arguments from ``init_scale`` on. It builds no model."""
        other = copy.copy(self)
        other._tunables = replace(self._tunables, **tunables)
        other._tunables.require_effect(self._base(self._base_size).roles.values(), self.tunables)
        return other

    def model(self, width: int, depth: int | None = None, experts: int | None = None) -> nn.Module:
        """Build the model at this size. On the meta device, ``rescale_init`` must follow."""
        size = self._size(width, depth, experts)
        with Draws() as draws:
            model = self._factory(size)()
        forget_folds(model)  # Its config may be a folded model's, but its weights are new.
        self._scaled(model, size).rescale_init(draws)
        return self.attach(model, *size)

    def models(
        self, widths: Iterable[int], depth: int | None = None, experts: int | None = None
    ) -> dict[int, Factory]:
        """A lazy model for each width, as ``check`` takes them."""
        return self.path_models((width, depth, experts) for width in widths)

    def depth_models(self, depths: Iterable[int], width: int | None = None) -> dict[int, Factory]:
        """A lazy model for each depth, by default at the base width."""
        width = self.base_width if width is None else width
        sizes = [self._size(width, _positive("depth", depth)) for depth in depths]
        return {size.depth: partial(self.model, *size) for size in sizes if size.depth}

    def expert_models(self, counts: Iterable[int], width: int | None = None) -> dict[int, Factory]:
        """A lazy model for each number of experts, by default at the base width."""
        width = self.base_width if width is None else width
        sizes = [self._size(width, None, _positive("experts", count)) for count in counts]
        return {size.experts: partial(self.model, *size) for size in sizes if size.experts}

    def path_models(self, sizes: Iterable[Sequence[Any]]) -> dict[int, Factory]:
        """A lazy model for each ``(width, depth, experts)``, by its width. None is the base's."""
        models: dict[int, Factory] = {}
        for size in dict.fromkeys(self._size(*own) for own in sizes):
            if size.width in models:
                raise ValueError(f"A path has one model at each width, and {size.width} has two.")
            models[size.width] = partial(self.model, *size)
        return models

    def attach(
        self, model: nn.Module, width: int, depth: int | None = None, experts: int | None = None
    ) -> nn.Module:
        """Put the multipliers back on a plain model that holds a scaled model's weights.

        Multipliers that were folded into those weights are taken out of them again.
        """
        if find_scaled(model):
            raise ValueError("This model has its multipliers already.")
        refuse_traced_stage(model)
        size = self._size(width, depth, experts)
        multipliers = self._scaled(model, size).multipliers()
        unfold(model)
        apply_multipliers(model, multipliers, *size)
        return model

    def rescale_init(self, model: nn.Module) -> None:
        """Scale the init of a model built on the meta device, once its own init has been run.

        If that is not the init which ``build`` gives, and so not the one that a check saw, a
        warning says so.
        """
        scaled = self._scaled_in(model)
        if any(tensor.parameter.is_meta for tensor in scaled.tensors()):
            raise ValueError("Call to_empty and the model's own init before rescale_init.")

        def build(ratio: int, at_base: bool) -> nn.Module:
            size = self._base_size if at_base else self._size_of(_applied(model)[1])
            return self._factory(size._replace(width=ratio * self.base_width))()

        scaled, is_own_init = find_init(scaled, build)
        scaled.rescale_init(Draws(), is_own_init=is_own_init)

    def optimizer(
        self,
        model: nn.Module,
        name: str = "adamw",
        *,
        lr: float,
        groups: Iterable[Group] | None = None,
        **options: Any,
    ) -> torch.optim.Optimizer:
        """An optimizer for a scaled model, from the settings of the base model's.

        Args:
            model: A scaled model, in any wrapper.
            name: A name in ``UPDATE_RULES``. "muon" and its like train the hidden matrices, and
                leave the rest to AdamW, as one optimizer. Each of the two takes the options that
                it knows, and ``adamw_lr`` is AdamW's, as is ``eps`` beside Muon.
            lr: The learning rate at the base size.
            groups: Your own parameter groups, as torch takes them. Each is split by setting, and
                its own values are scaled. By default, all trainable parameters.
            options: The optimizer's other keywords.
        """
        options, tensors = {"lr": lr, **options}, self._to_train(model)
        parts = groups_of(tensors, name, self.decay, options, groups)
        is_stage = len(tensors) < len(self._base(self._base_size).roles)
        if name not in parts and not is_stage:
            raise ValueError(
                f"The model has no trainable hidden matrix for {name}; use {next(iter(parts))}."
            )
        return mark_scaled(make_optimizer(name, parts, options))

    def param_groups(
        self,
        model: nn.Module,
        name: str = "adamw",
        *,
        lr: float,
        groups: Iterable[Group] | None = None,
        **options: Any,
    ) -> list[Group]:
        """The groups of ``optimizer``, for another implementation of the same algorithm.

        Under "muon", each group says under ``use_muon`` whether it is Muon's or AdamW's.
        """
        options = {"lr": lr, **options}
        parts = groups_of(self._to_train(model), name, self.decay, options, groups)
        return [
            {**group, "use_muon": part == name} if rule_named(name).rest else group
            for part, own in parts.items()
            for group in own
        ]

    def scale_optimizer(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, rule: str | None = None
    ) -> torch.optim.Optimizer:
        """Scale, in place, an optimizer that your own code made with the base model's settings.

        Args:
            model: The scaled model whose parameters it holds.
            optimizer: Of any implementation, before its scheduler is made. It is also returned.
            rule: One of the names that ``optimizer`` takes. By default, from the class's name.
        """
        scale_in_place(self._to_train(model), optimizer, rule, self.decay)
        return optimizer

    def explain(
        self,
        width: int,
        optimizer: str = "adamw",
        depth: int | None = None,
        *,
        experts: int | None = None,
        adjust_lr_fn: str | None = None,
    ) -> pd.DataFrame:
        """A row for each tensor, attention scale and residual branch, without allocating them.

        ``init``, ``multiplier``, ``lr``, ``eps`` and ``decay`` are factors on the base model's
        values, and ``std`` is the resulting init. NaN means left alone, or not applicable.
        """
        options = {"adjust_lr_fn": adjust_lr_fn} if adjust_lr_fn else {}
        require_known(optimizer, options)
        if options and "adjust_lr_fn" not in defaults_of(optimizer):
            raise ValueError(f"{optimizer} takes no adjust_lr_fn.")
        return factor_table(
            self._empty(self._size(width, depth, experts)), optimizer, self.decay, options
        )

    def settings(
        self,
        width: int,
        optimizer: str = "adamw",
        depth: int | None = None,
        *,
        lr: float,
        experts: int | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """The absolute settings of the model at this size, as plain data, without allocating it.

        It takes the arguments of ``optimizer``. ``base`` and ``target`` give the two sizes.
        ``groups`` have the ``patterns`` of their parameters' names, their ``init_std`` and what
        the optimizer takes. ``multipliers`` have the ``patterns`` of their modules' names, a
        ``value``, and under ``on`` what to do with it. ``apply_settings`` does all that.
        """
        scaled = self._empty(size := self._size(width, depth, experts))
        if width != self.base_width:
            self._warn_of_hidden_experts()
        count = sum(math.prod(role.shape) for role in scaled.base.roles.values())
        return {
            "base": _described(self._base_size, scaled.base, count),
            "target": _described(size, scaled.narrow, count_parameters(scaled.model.parameters())),
            **absolute_settings(scaled, optimizer, self.decay, {"lr": lr, **options}),
        }

    def save_base_shapes(self, path: str | PathLike[str]) -> None:
        """Write a ``.bsh`` file for mup's ``set_base_shapes``."""
        write_base_shapes(self._base(self._base_size).roles, path)

    @classmethod
    def from_base_shapes(
        cls,
        build: Callable[..., nn.Module],
        path: str | PathLike[str],
        scheme: str | Scheme = "mup",
        **options: Any,
    ) -> Parametrization:
        """Take the base width from one of mup's ``.bsh`` files, which must agree with ``build``."""
        shapes, depth = read_base_shapes(path), options.get("base_depth")

        def at_width(width: int) -> nn.Module:
            return factory_at(build, Size(width, depth, options.get("base_experts")))()

        result = cls(build, find_base_width(at_width, shapes, path), scheme, **options)
        require_same_axes(result._base(result._base_size).roles, shapes, path)
        return result

    @property
    def _base_size(self) -> Size:
        return Size(self.base_width, self.base_depth, self.base_experts)

    def _size(self, width: int, depth: int | None = None, experts: int | None = None) -> Size:
        if depth is not None and self.base_depth is None:
            raise ValueError("To vary depth, pass base_depth= and a build(width, depth).")
        if experts is not None and self.base_experts is None:
            raise ValueError("To vary experts, pass base_experts= and a build(width, experts=).")
        return Size(
            _positive("width", width),
            self.base_depth if depth is None else _positive("depth", depth),
            self.base_experts if experts is None else _positive("experts", experts),
        )

    def _size_of(self, applied: AppliedScaling) -> Size:
        depth, experts = self.base_depth and applied.depth, self.base_experts and applied.experts
        return self._size(applied.width, depth, experts)

    def _factory(self, size: Size) -> Factory:
        return factory_at(self.build, size)

    def _base(self, size: Size) -> BaseModel:
        """The model at the base width, and otherwise at this size."""
        size = size._replace(width=self.base_width)
        if size not in self._bases:
            self._bases[size] = inspect_base(self._factory, size, self.scheme, self._hints)
        return self._bases[size]

    def _warn_of_hidden_experts(self) -> None:
        if self.scheme.expert_lr is not None and self._base(self._base_size).experts_follow_width:
            warnings.warn(
                "The number of experts grows with width inside build, so the rules for more "
                "experts are not applied. Let build take `experts`, and pass base_experts=.",
                stacklevel=3,
            )

    def _gate_multiplier(self, experts: int | None) -> float:
        if experts not in self._gates:
            base, other = self._base_size, self._base_size._replace(experts=experts)
            self._gates[experts] = inspect_gates(
                self._factory(base), self._base(base), self._factory(other), self._base(other)
            )
        return self._gates[experts]

    def _scaled(self, model: nn.Module, size: Size) -> ScaledModel:
        return ScaledModel(
            model=model,
            scheme=self.scheme,
            tunables=self._tunables,
            narrow=self._base(size),
            few_experts=self._base(size._replace(experts=self.base_experts)),
            base=self._base(self._base_size),
            width_ratio=size.width / self.base_width,
            depth_ratio=size.depth / self.base_depth if size.depth and self.base_depth else 1.0,
            gate_multiplier=self._gate_multiplier(size.experts),
        )

    def _scaled_in(self, model: nn.Module) -> ScaledModel:
        inner, applied = _applied(model)
        return replace(self._scaled(inner, self._size_of(applied)), is_stage=True)

    def _empty(self, size: Size) -> ScaledModel:
        try:
            with empty_weights():
                model = self._factory(size)()
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                "The model is built with its parameters on the meta device, where build failed: "
                f"{error}. Leave moving the model to the caller, and read no weight inside build."
            ) from error
        return self._scaled(model, size)

    def _to_train(self, model: nn.Module) -> list[ScaledTensor]:
        tensors = self._scaled_in(model).tensors()
        known = {tensor.parameter for tensor in tensors}
        if extra := [n for n, p in model.named_parameters() if p.requires_grad and p not in known]:
            raise ValueError(f"{extra[0]} has no rule, since it was added outside build.")
        refuse_skipped_multipliers(model)
        return tensors


def _described(size: Size, model: BaseModel, parameters: int) -> dict[str, Any]:
    described = {"width": size.width, "depth": size.depth}
    if size.experts:
        top_k = model.mixtures.top_k if model.mixtures else None
        described |= {"experts": size.experts, "top_k": top_k}
    return described | {"parameters": parameters}


def _applied(model: nn.Module) -> tuple[nn.Module, AppliedScaling]:
    if (found := find_scaled(model)) is None:
        refuse_traced_stage(model)
        raise ValueError(
            "This model has no multipliers, since no Parametrization built it. Build it with "
            "model(width), or call attach(model, width) if it holds a scaled model's weights."
        )
    return found


def _scheme(scheme: str | Scheme) -> Scheme:
    if isinstance(scheme, Scheme):
        return scheme
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise ValueError(
            f"Unknown scheme {scheme!r}; give a Scheme or one of {', '.join(SCHEMES)}."
        )
    return SCHEMES[scheme]


def _positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    return operator.index(value)
