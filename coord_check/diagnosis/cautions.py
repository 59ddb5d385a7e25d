"""Warnings: what a few steps cannot show, but the settings or the model's shape give away."""

from __future__ import annotations

from collections.abc import Iterator

from ..report import Finding
from .curves import Curves
from .forward_faults import small_readout
from .readings import Cause, Reading, merged
from .transients import NEAR
from .uses import Use

_COUPLED = Cause(
    "coupled-decay",
    "Adam's weight decay is added to the gradient. Gradients shrink with width, so decay takes "
    "over in wide models, which a short check cannot show.",
    "Use AdamW.",
)
_DECAY = Cause(
    "decay-changes-with-width",
    "Rate x decay, the shrinkage in each step, changes with width. That only shows in long runs.",
    "Unless that is your convention, multiply weight_decay by whatever its rate is divided by.",
)
_EVAL = Cause(
    "eval-mode-scale",
    "The output scales differently with width in eval mode than in training.",
    "Apply the same multipliers in every branch of `forward`.",
)
_EPSILON = Cause(
    "epsilon-near-gradient",
    "Adam's epsilon is close to the gradient in the widest model, and will swamp it in wider ones.",
    "Lower eps, or divide it by width/base.",
)
_FIXED_INNER = Cause(
    "fixed-inner-size",
    "Some inner layers have an output size that does not grow with width.",
    "That is right for fixed K/V heads or a low-rank adapter. If it should grow, as an MLP's size "
    "should, make it: rules go by which sizes grow.",
)


def cautions(curves: Curves, judged: list[Use]) -> list[Finding]:
    coupled = [u for u in judged if (decay := u.setting("l2_decay")) and decay.is_positive]
    found = [_about(_COUPLED, [use.name for use in coupled])]
    explained = list(_eval_scale(curves))
    if curves.axis == "width":
        inner = [use for use in judged if use.role == "bottleneck" and not use.has("reaches_gate")]
        found.append(_about(_FIXED_INNER, [use.name for use in inner]))
        found.append(_about(_EPSILON, [use.name for use in judged if _epsilon_looms(use)]))
        explained += [*_decay_product(judged), *filter(None, map(small_readout, judged))]
    return [warning for warning in found if warning.names] + merged(explained)


def _about(cause: Cause, names: list[str]) -> Finding:
    return Finding(**vars(cause), names=tuple(dict.fromkeys(names)))


def _epsilon_looms(use: Use) -> bool:
    eps, gradient = use.setting("eps"), use.setting("gradient")
    if use.role != "hidden" or use.transient or eps is None or gradient is None:
        return False
    return use.epsilon_share > NEAR and (eps / gradient).exponent > 0.25


def _decay_product(judged: list[Use]) -> Iterator[tuple[Cause, Reading]]:
    for use in judged:
        if use.shrinkage and use.t:
            reading = Reading(use.name, "weight_decay", use.t - 1, use.shrinkage.fit, floor=-0.2)
            if reading.is_out:
                yield _DECAY, reading


def _eval_scale(curves: Curves) -> Iterator[tuple[Cause, Reading]]:
    """Compare the model's outputs, or its last module's where it returns only a loss."""
    places, t = curves.places("eval_activation"), curves.steps[-1]
    for place in [p for p in places if not p[0].partition(":")[0]] or places[-1:]:
        evaluated, trained = (curves.get(q, place, t) for q in ("eval_activation", "activation"))
        if evaluated and trained:
            fit = (evaluated / trained).fit
            reading = Reading(place[0], "eval_activation", t, fit, floor=-0.3, ceiling=0.3)
            if reading.is_out:
                yield _EVAL, reading
