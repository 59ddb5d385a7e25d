"""From the residuals of a twin along experts to their causes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ..._base.names import matrix_of
from ..schema.fixes import Fix, Setting
from . import kinds
from .kinds import Kind
from .observations import Evidence, observed
from .readings import Reading
from .residuals import Residual, plain_error

_ORDER = (kinds.GATES_UNSCALED, kinds.EXPERT_RATE, kinds.ROUTER_RATE, kinds.DENSE_RATE)


def with_expert_causes(evidence: Evidence) -> Evidence:
    """The same evidence, with a fault in the place of each kind of residual."""
    groups: dict[tuple[Kind, Setting, float], dict[str, Reading | None]] = defaultdict(dict)
    inits = {own.use.name: own.init or 0.0 for own in evidence.residuals if own.use.is_expert}
    for residual in evidence.residuals:
        gates = inits.get(matrix_of(residual.use.name), 0.0)
        for kind, setting, error, reading in _errors(residual, gates):
            groups[kind, setting, error][residual.use.name] = reading
    faults = []
    for kind in (*_ORDER, kinds.EXPERT_EPSILON):
        for (_, setting, error), readings in (own for own in groups.items() if own[0][0] is kind):
            fix = Fix(names=tuple(readings), setting=setting, exponent=-error)
            found = observed(kind, list(filter(None, readings.values())), readings, [fix])
            faults.append(replace(found, grows=error > 0, is_exact=True))
    return replace(evidence, residuals=[], observations=faults + evidence.observations)


def _errors(own: Residual, gates: float) -> Iterator[tuple[Kind, Setting, float, Reading | None]]:
    if gates:
        yield kinds.GATES_UNSCALED, "multiplier", gates, own.init_evidence
    # The twin's weight was rescaled, where the fix scales the output and so the step too.
    if own.step is not None and (
        step := plain_error(own.use, own.step - gates * own.rule.leverage)
    ):
        kind = kinds.ROUTER_RATE if own.use.fan_out else kinds.DENSE_RATE
        yield kinds.EXPERT_RATE if own.use.is_expert else kind, "lr", step, own.step_evidence
    if own.epsilon:
        yield kinds.EXPERT_EPSILON, "eps", own.epsilon, own.epsilon_evidence
