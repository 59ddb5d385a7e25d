"""Warnings: what a few steps cannot show, but the settings or the model's shape give away."""

from __future__ import annotations

from collections.abc import Iterator

from ...._base.roles import Role
from ...fitting.curves import Curves
from ...tolerances import BEYOND_A_MULTIPLIER, HALFWAY, NEAR, WHOLE_POWER
from .. import kinds
from ..observations import Observation, by_kind, observed, out_of_tolerance
from ..readings import Reading, read
from .uses import RecordedUse


def cautions(curves: Curves, judged: list[RecordedUse]) -> list[Observation]:
    inner = [use for use in judged if use.is_inner and not use.has("reaches_gate")]
    named = [(kinds.FIXED_INNER_SIZE, use.name) for use in inner]
    named += [(kinds.EPSILON_NEAR_GRADIENT, use.name) for use in judged if _epsilon_looms(use)]
    return by_kind(named) + out_of_tolerance(kinds.EVAL_MODE_SCALE, _other_calls(curves))


def vanishing_outputs(curves: Curves) -> list[Observation]:
    """For activations alone. No layer of a correct model shrinks by more than half a power."""
    t = curves.steps[-1]
    last = [(place[0], curves.get("activation", place, t)) for place in curves.places("activation")]
    readings = [read(name, "activation", t, curve, -WHOLE_POWER) for name, curve in last if curve]
    vanishing = [reading for reading in readings if reading.vanishes]
    if any(reading.fit.high < -BEYOND_A_MULTIPLIER for reading in vanishing):
        return [observed(kinds.VANISHING_ACTIVATIONS, vanishing)]
    return out_of_tolerance(kinds.MAY_VANISH, vanishing)


def _epsilon_looms(use: RecordedUse) -> bool:
    """By the last gradient, since those behind a zero init start far too small."""
    eps, gradients = use.setting("eps"), list(use.history("gradient").values())
    if use.role is not Role.HIDDEN or eps is None or not gradients:
        return False
    share = eps / gradients[-1]
    return share.at_largest > NEAR and share.exponent > HALFWAY


def _other_calls(curves: Curves) -> Iterator[Reading]:
    """The model's outputs (its last module's, if it returns a loss) over those in training."""
    places, t = curves.places("eval_activation"), curves.steps[-1]
    for place in [p for p in places if not p[0].partition(":")[0]] or places[-1:]:
        evaluated, trained = (curves.get(q, place, t) for q in ("eval_activation", "activation"))
        if evaluated and trained:
            yield read(place[0], "eval_activation", t, evaluated / trained)
    if ratio := curves.get("without_targets", ("", 0), t):
        yield read("", "without_targets", t, ratio)
