"""The evidence of the exact method: from a twin's measurements to residuals."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from statistics import median

import numpy as np

from ..._base.names import module_of
from ..._base.roles import Role
from ..fitting.curves import Curve
from ..fitting.fit import Fit
from ..schema.quantities import TWIN
from ..schema.twin import Cause, Obstacle, Pair, Status, TwinResult, TwinStep, TwinUse
from ..tolerances import HALFWAY, NEAR, PLAIN, SAME
from . import kinds
from .kinds import Kind, Severity
from .observations import Evidence, Observation, by_kind, observed, out_of_tolerance
from .readings import Reading
from .residuals import Residual, Rule, ScaleResidual, plain_error, simplest

_STATUSES = {
    Status.MISMATCH: kinds.TWIN_MISMATCH,
    Status.FEW_ENTRIES: kinds.NOISY_INIT,
    Status.RANK_SENSITIVE: kinds.RANK_SENSITIVE,
    Status.STALLED: kinds.NOT_TRAINED_WHEN_WIDE,
    Status.TOO_SMALL: kinds.UPDATE_TOO_SMALL,
    Status.LATE: kinds.NO_GRADIENT_YET,
    Status.NO_OPTIMIZER: kinds.NOT_IN_OPTIMIZER,
    Status.FROZEN: kinds.FROZEN,
    Status.UNUSED: kinds.UNUSED,
    Status.NO_LR: kinds.ZERO_LR,
    Status.NOISE: kinds.NO_GRADIENT,
}
_CAUSES = {
    Cause.NO_TWIN: kinds.NO_TWIN,
    Cause.MISMATCH: kinds.TWIN_MISMATCH,
    Cause.SATURATION: kinds.SATURATES,
}
Remarks = list[tuple[Kind, str]]


def twin_evidence(twin: TwinResult) -> Evidence:
    """It has no residuals if no step could be compared."""
    stopped = [_stopped(twin.obstacle)] if twin.obstacle else []
    statuses = [(_STATUSES[own.status], own.use.name) for own in twin.uses if own.status]
    steps = [step for own in twin.uses for step in own.steps]
    if any("starts_as_sgd" in step.settings for step in steps):
        return _exact(Evidence(observations=stopped or [observed(kinds.STARTS_AS_SGD)]))
    if not steps and all(kind.severity is not Severity.OBSTACLE for kind, _ in statuses):
        return _exact(Evidence(observations=stopped or [observed(kinds.NOTHING_TRAINED)]))
    clipping = _clipping(steps)
    remarks = list(statuses)
    residuals = [_accepted(own, _residual(twin, own, clipping), remarks) for own in twin.uses]
    residuals = _with_epsilon(twin, residuals, remarks)
    for own in twin.uses:
        remarks += [(kind, own.use.name) for kind in _remarks(twin, own, clipping)]
    spectral = [
        _reading(twin, own.use.name, "spectral", 1, own.spectral, HALFWAY)
        for own in twin.uses
        if (own.spectral or 0) > 0
    ]
    found = stopped + out_of_tolerance(kinds.SPECTRAL_NORM_GROWS, spectral)
    return _exact(
        Evidence(
            residuals=residuals,
            scales=list(_scales(twin)),
            observations=found + by_kind(remarks, reason="its updates depart from it"),
            unexplained=out_of_tolerance(kinds.MAY_GROW_AT_INIT, _grown_outputs(twin)),
            undecided={name for _, name in statuses},
        )
    )


def jumps(growth: Mapping[str, float]) -> list[str]:
    """The modules whose real outputs grow clearly more than all before them.

    One draw of a narrow model drifts from layer to layer, but a mistake comes at once.
    """
    found, level = [], 0.0
    for name, power in growth.items():
        if power > level + HALFWAY:
            found.append(module_of(name))
        level = max(level, power)
    return found


def _exact(evidence: Evidence) -> Evidence:
    """A function that saturates may only be the symptom of a fault before it."""
    evidence.is_exact = True
    evidence.unexplained[:0] = [own for own in evidence.observations if own.kind is kinds.SATURATES]
    evidence.observations = [
        own for own in evidence.observations if own.kind is not kinds.SATURATES
    ]
    for found in (evidence.observations, evidence.unexplained):
        found[:] = [replace(own, is_exact=True) for own in found]
    return evidence


def _stopped(obstacle: Obstacle) -> Observation:
    names = [obstacle.place] if obstacle.place else []
    words = {"where": obstacle.place, "reason": obstacle.reason}
    return observed(_CAUSES[obstacle.cause], (), names, (), **words)


def _reading(
    twin: TwinResult, name: str, quantity: str, t: int, value: Pair | float | None, allowed: float
) -> Reading:
    """Of two values, or of a power."""
    pair = value if isinstance(value, tuple) else (1.0, twin.k ** (value or 0.0))
    power, curve = twin.power(pair) or 0.0, Curve(np.array(twin.widths), np.array([pair]))
    return Reading(name, TWIN + quantity, t, Fit(power, power, power), -allowed, allowed, curve)


def _grown_outputs(twin: TwinResult) -> Iterator[Reading]:
    grown = jumps({name: twin.power(sizes) or 0.0 for name, sizes in twin.outputs.items()})
    for name, sizes in twin.outputs.items():
        if module_of(name) in grown:
            yield _reading(twin, name, "activation", 1, sizes, HALFWAY)


def _scales(twin: TwinResult) -> Iterator[ScaleResidual]:
    for scale in twin.scales:
        yield ScaleResidual(
            module=scale.module,
            error=simplest(scale.error),
            is_attention=scale.is_attention,
            evidence=_reading(twin, scale.module, "init", 1, scale.error, SAME),
            is_exact=True,
        )


def _clipping(steps: list[TwinStep]) -> dict[int, float]:
    """By step, the power of width by which clipping scaled all gradients."""
    return {t: median(own.clipping for own in steps if own.t == t) for t in {s.t for s in steps}}


def _rule(step: TwinStep) -> Rule:
    return Rule.of({quantity: wide for quantity, (_, wide) in step.settings.items()})


def _step_errors(twin: TwinResult, own: TwinUse, clipping: dict[int, float]) -> dict[int, float]:
    """Without clipping, and without what the schedule changes later, which is judged apart."""
    first, errors = own.steps[0], {}
    for step in own.steps:
        lrs = [twin.power(one.settings.get("lr")) or 0.0 for one in (first, step)]
        errors[step.t] = (
            step.error - _rule(step).gradient_power * clipping[step.t] + lrs[0] - lrs[1]
        )
    return errors


def _residual(twin: TwinResult, own: TwinUse, clipping: dict[int, float]) -> Residual:
    name = own.use.name
    found = Residual(
        use=own.use, init=None, multiplier=plain_error(own.use, own.multiplier), is_exact=True
    )
    if own.init is not None:
        evidence = _reading(twin, name, "init", 1, own.init, SAME)
        found = replace(found, init=plain_error(own.use, own.init), init_evidence=evidence)
    if not own.steps:
        return found
    first, rule = own.steps[0], _rule(own.steps[0])
    powers = {quantity: twin.power(pair) for quantity, pair in first.settings.items()}
    found = replace(found, rule=rule, lr=powers.get("lr"), built_lr=powers.get("built_lr"))
    found = replace(found, coupled_decay=powers.get("l2_decay"))
    if (decay := powers.get("weight_decay")) is not None:
        shrinkage = decay + (found.lr or 0.0) if rule.decay_follows_lr else decay
        evidence = _reading(twin, name, "shrinkage", first.t, shrinkage, SAME)
        found = replace(found, weight_decay=decay, decay_evidence=evidence)
    if own.status is Status.RANK_SENSITIVE:
        return found
    # Where a multiplier stood in for the repair of the weight, it has changed the step too.
    error = _step_errors(twin, own, clipping)[first.t] + own.repaired * rule.leverage
    evidence = _reading(twin, name, "step", first.t, first.error, SAME)
    return replace(found, step=plain_error(own.use, error), step_evidence=evidence)


def _accepted(own: TwinUse, found: Residual, remarks: Remarks) -> Residual:
    """The residual without what does no harm at any width."""
    use, init, step = own.use, found.init or 0.0, found.step or 0.0
    if use.is_added and found.multiplier * (1 + found.rule.gradient_power) - SAME < step < 0:
        remarks.append((kinds.BIAS_BEHIND_MULTIPLIER, use.name))
        found = replace(found, step=0.0)
    is_magnified = own.is_magnified and not own.smaller_part
    if is_magnified and not init:  # It has too few entries to be sure.
        remarks.append((kinds.MAGNIFIED_TERM, use.name))
    is_multiplied = use.is_inner and found.multiplier and init * found.rule.leverage == step
    if own.repaired or not init or is_magnified or is_multiplied:
        return found
    # A small start tends to a zero init, from which SGD is slow to recover, and so is LAMB.
    is_small = init < 0 and not (found.step or found.rule.is_sgd or found.rule.weight_power)
    if use.is_head and is_small:
        remarks.append((kinds.READOUT_STARTS_SMALL, use.name))
    elif use.is_inner and (is_small or 0 < init < use.fan_in / 2 + SAME):
        remarks.append((kinds.FIXED_INNER_SIZE, use.name))
    elif not (use.is_added and init < 0):
        return found
    return replace(found, init=None if use.tied else 0.0)  # The table's fix may yet change it.


def _with_epsilon(twin: TwinResult, residuals: list[Residual], remarks: Remarks) -> list[Residual]:
    """Behind a zero init gradients start far too small, so only the first to learn show a fault.

    Either epsilon gains on their gradients, or even they feel it, which have the largest.
    It is then mended wherever it gains on the gradient, whether that is felt yet or not.
    """
    firsts = {at: own.steps[0] for at, own in enumerate(twin.uses) if own.steps}
    start = min((step.t for step in firsts.values()), default=0)
    earliest = [
        at
        for at, step in firsts.items()
        if step.t == start and "eps" in step.settings and residuals[at].use.role is not Role.FIXED
    ]
    errors = {at: _epsilon_error(twin, step, residuals[at]) for at, step in firsts.items()}
    effects = {at: firsts[at].epsilon for at in earliest if errors[at]}
    share = median([firsts[at].epsilon_share for at in earliest] or [0.0])
    swamps_others = share > NEAR and any(step.t > start for step in firsts.values())
    if median(effects.values() or [0.0]) >= -HALFWAY and not swamps_others:
        held_back = (residuals[at].use for at, effect in effects.items() if effect < -SAME)
        remarks += [
            (kinds.EPSILON_NEAR_GRADIENT, u.name) for u in held_back if u.role is Role.HIDDEN
        ]
        return residuals
    residuals = list(residuals)
    for at, step in firsts.items():
        if step.epsilon or step.epsilon_share > NEAR:
            found = residuals[at]
            evidence = _reading(twin, found.use.name, "epsilon", step.t, step.epsilon, SAME)
            residuals[at] = replace(found, epsilon=errors[at], epsilon_evidence=evidence)
    return residuals


def _epsilon_error(twin: TwinResult, step: TwinStep, found: Residual) -> float:
    """The power by which epsilon gains on the gradient."""
    eps = twin.power(step.settings.get("eps")) or 0.0
    return max(plain_error(found.use, eps + found.use.fan_out - found.multiplier), 0.0)


def _remarks(twin: TwinResult, own: TwinUse, clipping: dict[int, float]) -> Iterator[Kind]:
    if own.smaller_part:
        yield kinds.MAGNIFIED_PART if own.is_magnified else kinds.PART_STARTS_SMALL
    if own.uncopied:
        yield kinds.UNCOPIED_INIT
    if own.own_decay:
        yield kinds.OWN_DECAY_GROWS if own.own_decay > 0 else kinds.DECAY_CHANGES
    if not own.steps or own.status:
        return
    first, errors = own.steps[0].t, _step_errors(twin, own, clipping)
    # Under Adam, gradients that were clipped by other factors have left other moments.
    comparable = takewhile(lambda t: abs(clipping[t] - clipping[first]) < PLAIN, errors)
    if not plain_error(own.use, errors[first]) and any(
        plain_error(own.use, errors[t]) for t in comparable
    ):
        yield kinds.TWIN_MISMATCH
    if (clipped := abs(_rule(own.steps[0]).gradient_power * clipping[first])) > SAME:
        yield kinds.CLIPPING_CHANGES if clipped < HALFWAY else kinds.TWIN_MISMATCH
