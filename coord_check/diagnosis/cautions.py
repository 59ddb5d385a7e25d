"""Warnings: what a few steps cannot show, but the settings or the model's shape give away."""

from __future__ import annotations

from collections.abc import Iterator

from ..fitting.curves import Curves
from ..report import Finding
from .readings import Reading, finding, findings_of, read
from .residuals import Role
from .tolerances import GROWTH, HALFWAY, NEAR, WHOLE_POWER
from .uses import Use


def cautions(curves: Curves, judged: list[Use]) -> list[Finding]:
    named = {
        "coupled-decay": [u for u in judged if (l2 := u.setting("l2_decay")) and l2.is_positive],
        "fixed-inner-size": [
            u for u in judged if u.role is Role.INNER and not u.has("reaches_gate")
        ],
        "epsilon-near-gradient": list(filter(_epsilon_looms, judged)),
    }
    found = [finding(kind, names=[u.name for u in uses]) for kind, uses in named.items() if uses]
    found += findings_of("eval-mode-scale", _other_calls(curves), axis=curves.axis)
    decayed = [
        (use, curve) for use in judged if (curve := use.shrinkage) and curves.axis == "width"
    ]
    readings = (read(u.name, "weight_decay", u.t - 1, curve, -GROWTH) for u, curve in decayed)
    return found + findings_of("decay-changes-with-width", readings)


def blind_spots(curves: Curves) -> list[Finding]:
    """For activations alone. No layer of a correct model shrinks by more than half a power."""
    t, found = curves.steps[-1], [finding("activations-only")]
    last = [(place[0], curves.get("activation", place, t)) for place in curves.places("activation")]
    readings = [read(name, "activation", t, curve, -WHOLE_POWER) for name, curve in last if curve]
    vanishing = (reading for reading in readings if reading.vanishes and curves.axis == "width")
    return found + findings_of("vanishing-activations", vanishing)


def _epsilon_looms(use: Use) -> bool:
    eps, gradient = use.setting("eps"), use.setting("gradient")
    if use.role is not Role.HIDDEN or use.transient or eps is None or gradient is None:
        return False
    return use.epsilon_share > NEAR and (eps / gradient).exponent > HALFWAY


def _other_calls(curves: Curves) -> Iterator[Reading]:
    """The model's outputs (its last module's, if it returns a loss) over those in training."""
    places, t = curves.places("eval_activation"), curves.steps[-1]
    for place in [p for p in places if not p[0].partition(":")[0]] or places[-1:]:
        evaluated, trained = (curves.get(q, place, t) for q in ("eval_activation", "activation"))
        if evaluated and trained:
            yield read(place[0], "eval_activation", t, evaluated / trained)
    if ratio := curves.get("without_targets", ("", 0), t):
        yield read("", "without_targets", t, ratio)
