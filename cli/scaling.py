"""From the config's ``parametrization`` and ``scaling`` to a ``Parametrization``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from typing import Any

from torch import nn

from .._base.axes import DEPTH, EXPERTS, Axis
from ..configs.schema import Config
from ..configs.validation import require_choice
from ..parametrization import SCHEMES, Parametrization, Rule, Scheme
from ..parametrization.base_model import Size


def make_parametrization(
    config: Config, build: Callable[..., nn.Module], path: list[Size], example: Any
) -> Parametrization | None:
    """``None`` where the model is to be left as it is. The base is by default the smallest size."""
    scheme = _scheme(config)
    if scheme is None:
        return None
    base = next((size for size in path if size.width == config.base_width), path[0])
    return Parametrization(
        build,
        config.base_width or base.width,
        scheme,
        base_depth=config.base_depth or base.depth,
        base_experts=config.base_experts or base.experts,
        decay=config.scaling.decay,
        example=example,
        overrides=config.scaling.overrides,
        attention=config.scaling.attention,
        residual=config.scaling.residual,
        **config.scaling.tunables,
    )


def sizes_of(axis: Axis, config: Config, build: Callable[..., Any], *, wanted: bool) -> list[int]:
    """The config's depths or experts, or else the model's own if ``wanted`` or a rule needs it."""
    scheme, given, base = (
        _scheme(config),
        getattr(config, axis.key),
        getattr(config, f"base_{axis}"),
    )
    has_rule = axis is DEPTH and scheme is not None and scheme.depth_alpha is not None
    if not (wanted or given or base or has_rule):
        return []
    if given and axis.name in config.model.options:
        raise ValueError(f"{axis.key} sets the model's {axis}. Remove model.options.{axis}.")
    try:
        inspect.signature(build).bind_partial(**{axis.name: 1})
    except TypeError:
        raise ValueError(f"To scale along {axis}, model.factory must take `{axis}`.") from None
    if given:
        return given
    if (own := own_size(axis, build) or base) is None:
        raise ValueError(f"Rules along {axis} need the model's. Set it, as in base_{axis}=4.")
    return [own]


def own_size(axis: Axis, build: Any) -> int | None:
    """The depth or the experts that a factory builds when it is given none, if it shows that."""
    size = getattr(inspect.signature(build).parameters.get(axis.name), "default", None)
    if size is None and hasattr(build, "config") and hasattr(build, "widths"):
        config = build.config(build.widths[0])
        size = getattr(config, "num_hidden_layers", None) if axis is DEPTH else build.experts
    return size if isinstance(size, int) else None


def axes_given(depth: int | None, experts: int | None) -> list[Axis]:
    return [axis for axis, size in ((DEPTH, depth), (EXPERTS, experts)) if size is not None]


def _scheme(config: Config) -> Scheme | None:
    require_choice("parametrization", config.parametrization, [*SCHEMES, "none"])
    if config.parametrization == "none":
        return None
    scheme = SCHEMES[config.parametrization]
    changes: dict[str, Any] = {
        name: _rule(getattr(scheme, name), value, name) if isinstance(value, dict) else value
        for name, value in asdict(config.scaling.rules).items()
        if value is not None
    }
    return replace(scheme, **changes)


def _rule(rule: Rule, changes: dict[str, Any], role: str) -> Rule:
    for name in changes:
        require_choice(f"A key of scaling.rules.{role}", name, [f.name for f in fields(Rule)])
    exponents: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in changes.items()
    }
    try:
        return replace(rule, **exponents)
    except ValueError as error:
        raise ValueError(f"scaling.rules.{role}: {error}") from None
