"""Find a way to set each attention module's scale."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from torch import nn

from .._base.applying.multipliers import Multiplier
from .._base.names import is_within
from .._base.sharding import full_shape
from .heads import HEAD_SIZES, first_int, head_size, is_attention
from .names import listed, match, starred
from .own_factors import OwnFactors
from .trace import Event, Trace

_SCALES = ("scaling", "scale", "softmax_scale", "scale_attn", "inv_norm_factor", "norm_factor")


@dataclass(frozen=True, kw_only=True)
class AttentionScale:
    """How to set one module's scale, and what it is in the base model.

    Attributes:
        how: Through an attribute that multiplies or divides the logits, the output of the child
            that makes the queries, the argument of ``scaled_dot_product_attention``, or the
            projection of ``nn.MultiheadAttention``. With "logits", what goes into the softmax can
            take a tuned factor, and width calls for none.
        target: The attribute or the child.
        head_size: None where the module does not show it; it is then taken to grow as the width.
        has_softmax: False for a module that was seen to take none, such as linear attention.
        own_power: The power of the head size that the plain module puts on its logits, in all.
        other_power: The part of that which does not come through the attribute or the argument.
    """

    how: Literal["multiplier", "divisor", "query", "sdpa", "projection", "logits"]
    scale: float
    head_size: int | None
    target: str = ""
    has_softmax: bool = True
    own_power: float = -0.5
    other_power: float = 0.0

    def head_ratio(self, module: nn.Module, width_ratio: float) -> float:
        size = head_size(module)
        return size / self.head_size if size and self.head_size else width_ratio

    def multiplier(
        self, name: str, module: nn.Module, head_ratio: float, exponent: float | None, tuned: float
    ) -> tuple[Multiplier, float]:
        """What sets the scale of a plain module, and the factor that this puts on its logits."""
        tuned = tuned if self.has_softmax else 1.0
        if self.how == "logits" or (self.how == "sdpa" and exponent is None):
            return Multiplier(module=name, on="logits", value=tuned), tuned
        scale = self.scale * head_ratio ** ((exponent or 0.0) - self.other_power) * tuned
        if self.how in ("multiplier", "divisor"):
            power = 1 if self.how == "multiplier" else -1
            own = getattr(module, self.target) ** power
            scale = own * tuned if exponent is None else scale
            change = Multiplier(
                module=name, on="attribute", value=scale**power, attribute=self.target
            )
            return change, scale / own
        factor = tuned if exponent is None else tuned * head_ratio ** (exponent - self.own_power)
        if self.how == "sdpa":
            return Multiplier(module=name, on="sdpa", value=scale), factor
        if self.how == "query":
            child = f"{name}.{self.target}".lstrip(".")
            return Multiplier(module=child, on="output", value=factor), factor
        return Multiplier(module=name, on="queries", value=factor), factor


def find_attention(
    base: nn.Module,
    wide: nn.Module,
    trace: Trace | None,
    overrides: Mapping[str, str | None],
    own: OwnFactors | None,
    *,
    is_scaled: bool,
) -> dict[str, AttentionScale]:
    """The modules whose scale can be set. If ``is_scaled``, all those with growing heads must."""
    modules = dict(base.named_modules())
    forced = match(overrides, modules, "attention")
    events = trace.events if trace else []
    calls = {event.module: event for event in events if event.op == "sdpa"}
    attending = {name for event in events if event.attends for name in event.running}
    found, stuck, unsure = {}, [], []
    # A gate or a table of biases may count heads too, but it takes no softmax.
    idle = {name for event in events for name in event.running} - attending
    others = {name for name in idle - {*forced} if _only_counts_heads(modules[name])}
    candidates = {name: module for name, module in modules.items() if name not in others}
    for name in _attention_modules(candidates, {*calls, *forced}):
        module, wider = modules[name], wide.get_submodule(name)
        if name in forced:
            if target := forced[name]:
                scale = _as_told(name, module, wider, target)
                found[name] = _measured(scale, name, wider, own)
        elif own and own.has_learned_queries(name):
            found[name] = AttentionScale(how="logits", scale=math.nan, head_size=None)
        elif settable := _settable(name, module, wider, own, calls.get(name)):
            scale = _measured(settable, name, wider, own)
            found[name] = replace(scale, has_softmax=trace is None or name in attending)
        else:
            if name in attending:
                found[name] = AttentionScale(how="logits", scale=math.nan, head_size=None)
            if head_size(module) is None:
                unsure.append(name)
            elif head_size(module) != head_size(wider):
                stuck.append(name)
    if is_scaled:
        unsure += own.growing_products({*found, *forced, *stuck, *unsure}) if own else []
        _require_scalable(stuck, unsure)
    return found


def _require_scalable(stuck: list[str], unsure: list[str]) -> None:
    if stuck:
        raise ValueError(
            f"The heads of {listed(stuck)} grow with width, but their attention scale cannot be "
            f"set. Grow the number of heads instead, or {_advice(stuck[0])}"
        )
    if unsure:
        warnings.warn(
            f"The head size of {listed(unsure)} is unknown, so the attention scale is left alone. "
            f"That is right only if the head size is fixed. Otherwise {_advice(unsure[0])}",
            stacklevel=2,
        )


def _only_counts_heads(module: nn.Module) -> bool:
    is_named = re.search("attention|attn", type(module).__name__, re.IGNORECASE)
    has_scale = any(hasattr(module, name) for name in _SCALES)
    return not (is_named or has_scale or first_int(module, HEAD_SIZES))


def _attention_modules(modules: Mapping[str, nn.Module], known: set[str]) -> list[str]:
    """Those known to attend, and of the rest that look like it the innermost."""
    likely = [name for name, module in modules.items() if name in known or is_attention(module)]
    return [
        name
        for name in likely
        if name in known
        or not any(
            other != name
            and (is_within(other, name) or (other in known and is_within(name, other)))
            for other in likely
        )
    ]


def _settable(
    name: str, module: nn.Module, wider: nn.Module, own: OwnFactors | None, call: Event | None
) -> AttentionScale | None:
    size, wider_size = head_size(module), head_size(wider)
    if isinstance(module, nn.MultiheadAttention):
        return AttentionScale(how="projection", scale=module.head_dim**-0.5, head_size=size)
    given = call.args[0] if call else None
    for attribute in _SCALES:
        if size and (scale := _attribute(module, wider, attribute)):
            # Some modules keep a scale that only their unfused path reads.
            is_read = call is None or (given is not None and math.isclose(scale.scale, given))
            if own and (power := own.power_of(name, attribute)) is not None:
                is_read = abs(power) == 1
                scale = _attribute(module, wider, attribute, is_divisor=power < 0)
            if is_read:
                return scale
    if call and size == call.inputs[0].shape[-1] and size != wider_size:
        return AttentionScale(how="sdpa", scale=given or size**-0.5, head_size=size)
    return None


def _measured(
    scale: AttentionScale, name: str, wider: nn.Module, own: OwnFactors | None
) -> AttentionScale:
    """With all that the module does to its logits, such as scaling its queries or their norm."""
    if own is None or scale.how == "projection" or not (factors := own.on_logits(name)):
        return scale
    ratio = scale.head_ratio(wider, own.width_ratio)
    whole = round(math.log(factors[1].factor / factors[0].factor, ratio), 2)
    if scale.how == "query":
        return replace(scale, scale=factors[0].factor, own_power=whole)
    if scale.how == "sdpa":
        through = factors[1].argument / factors[0].argument
    elif own.power_of(name, scale.target) in (1, -1):
        through = getattr(wider, scale.target) ** (1 if scale.how == "multiplier" else -1)
        through /= scale.scale
    else:
        return scale
    return replace(scale, own_power=whole, other_power=whole - round(math.log(through, ratio), 2))


def _attribute(
    module: nn.Module, wider: nn.Module, name: str, is_divisor: bool | None = None
) -> AttentionScale | None:
    own = getattr(module, name, None)
    if not isinstance(own, float):
        return None
    if (getattr(wider, name) > own or own > 1) if is_divisor is None else is_divisor:
        return AttentionScale(
            how="divisor", scale=1 / own, head_size=head_size(module), target=name
        )
    return AttentionScale(how="multiplier", scale=own, head_size=head_size(module), target=name)


def _as_told(name: str, module: nn.Module, wider: nn.Module, target: str) -> AttentionScale:
    if scale := _attribute(module, wider, target):
        return scale
    if target not in dict(module.named_modules()):
        raise ValueError(
            f"attention= names {target!r} for {name}, which has no float attribute or child of "
            "that name."
        )
    if _is_fused(module, target):
        raise ValueError(
            f"attention= names {target!r} for {name}, which makes keys and values too, and those "
            "must not be scaled. Keep the scale in a float attribute, and name that."
        )
    size = head_size(module)
    return AttentionScale(
        how="query", scale=size**-0.5 if size else math.nan, head_size=size, target=target
    )


def _is_fused(module: nn.Module, child: str) -> bool:
    """Queries that are three times the width by themselves would need a second such matrix."""
    shapes = {name: sorted(full_shape(p)) for name, p in module.named_parameters()}
    tripling = [name for name, s in shapes.items() if len(s) == 2 and s[1] == 3 * s[0]]
    return tripling == [f"{child}.weight"]


def _advice(name: str) -> str:
    return (
        f'pass attention={{"{starred(name)}": NAME}}, where NAME is the float attribute that '
        "holds the scale, or the child whose output is the query (after any query norm), or None "
        "to leave the scale alone."
    )
