"""From the config's ``parametrization`` and ``scaling`` to a ``Parametrization``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from typing import Any

from torch import nn

from ..configs.schema import Config
from ..configs.validation import require_choice
from ..parametrization import SCHEMES, Parametrization, Rule, Scheme


def make_parametrization(
    config: Config, build: Callable[..., nn.Module], depths: list[int], example: Any
) -> Parametrization | None:
    """``None`` where the model is to be left as it is. The base is by default the smallest size."""
    scheme = _scheme(config)
    if scheme is None:
        return None
    return Parametrization(
        build,
        config.base_width or config.widths[0],
        scheme,
        base_depth=config.base_depth or next(iter(depths), None),
        decay=config.scaling.decay,
        example=example,
        overrides=config.scaling.overrides,
        attention=config.scaling.attention,
        residual=config.scaling.residual,
        **config.scaling.tunables,
    )


def depths_of(config: Config, build: Callable[..., nn.Module], *, wanted: bool) -> list[int]:
    """The config's depths, or else the model's own if that is ``wanted`` or a rule needs it."""
    scheme = _scheme(config)
    has_rule = scheme is not None and scheme.depth_alpha is not None
    if not (wanted or config.depths or config.base_depth or has_rule):
        return []
    if config.depths and "depth" in config.model.options:
        raise ValueError("depths sets the model's depth. Remove model.options.depth.")
    try:
        inspect.signature(build).bind_partial(depth=1)
    except TypeError:
        raise ValueError("To scale along depth, model.factory must take `depth`.") from None
    if config.depths:
        return config.depths
    if (own := own_depth(build) or config.base_depth) is None:
        raise ValueError("Rules along depth need to know the model's. Set it, as in base_depth=4.")
    return [own]


def own_depth(build: Any) -> int | None:
    """The depth that a factory builds when it is given none, if it shows that."""
    depth = getattr(inspect.signature(build).parameters.get("depth"), "default", None)
    if depth is None and hasattr(build, "config") and hasattr(build, "widths"):
        depth = getattr(build.config(build.widths[0]), "num_hidden_layers", None)
    return depth if isinstance(depth, int) else None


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
