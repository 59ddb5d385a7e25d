"""Two witnesses, the twin and the real models, joined at each use of a parameter.

The twin decides where it is valid, and the real models elsewhere. Where they contradict each
other, the result is neither a fault nor a pass.
"""

from __future__ import annotations

from dataclasses import replace

from ..._base.names import module_of
from ..tolerances import GROWTH, HALFWAY, VANISHING
from . import kinds
from .kinds import Severity
from .observations import Evidence, Observation, observed
from .readings import Reading
from .residuals import Residual


def combined(twin: Evidence, real: Evidence, spans_all_sizes: bool) -> Evidence:
    if not twin.residuals:
        return _without_twin(twin, real)
    theirs = {own.use.name: own for own in reversed(real.residuals)}
    is_whole = spans_all_sizes and all(
        own.kind is not kinds.TWIN_MISMATCH for own in twin.observations
    )
    residuals, contradictions = [], []
    for own in twin.residuals:
        other = theirs.get(own.use.name)
        if other and (contradiction := _contradiction(own, other)):
            contradictions.append(contradiction)
            own = replace(own, init=0.0)
        is_open = own.use.name in twin.undecided or not is_whole
        if other and not own.is_off and other.is_off and (is_open or other.epsilon):
            own = other
        elif other and is_open and own.step is None and other.step is not None:
            # It takes both to tell a wrong init from a wrong multiplier.
            own = replace(own, step=other.step, step_evidence=other.step_evidence, is_exact=False)
        residuals.append(own)
    # Where rounding drowns a gradient, an update means nothing, though a learning rate does.
    noise = {
        name for own in twin.observations if own.kind is kinds.NO_GRADIENT for name in own.names
    }
    open_names = twin.undecided - noise if real.residuals else set()
    stepped = {own.use.name for own in twin.residuals if own.step is not None}
    found = _standing(real.observations, open_names - stepped)
    found += _not_handed_over(twin.observations, open_names)
    if contradictions:
        found.append(observed(kinds.METHODS_DISAGREE, contradictions))
    return Evidence(
        residuals=residuals,
        scales=twin.scales or ([] if is_whole else real.scales),
        observations=found,
        unexplained=_faults(twin.unexplained) or _standing(real.unexplained, open_names),
        growth=[_beside_twin(own) for own in _standing(real.growth, open_names)],
        readings=[own for own in real.readings if _counts(own, open_names)],
        is_exact=True,
    )


def _without_twin(twin: Evidence, real: Evidence) -> Evidence:
    found = []
    for own in twin.observations:
        if own.kind is kinds.NO_TWIN:
            found.append(replace(own, kind=kinds.JUDGED_WITHOUT_TWIN))
        elif own.kind.severity is not Severity.BLOCKER:  # The real models show those too.
            found.append(own)
    unexplained = _faults(twin.unexplained) or real.unexplained
    return replace(real, observations=found + real.observations, unexplained=unexplained)


def _faults(observations: list[Observation]) -> list[Observation]:
    return [own for own in observations if own.kind.severity is Severity.FAULT]


def _contradiction(twin: Residual, real: Residual) -> Reading | None:
    """The real measurement that denies the twin's: a flat output, or a vanishing update."""
    gain, update = real.real_gain, real.real_update
    is_flat = gain is not None and max(-gain.fit.low, gain.fit.high) < GROWTH
    if is_flat and abs(twin.init or 0) > HALFWAY and not twin.step and not real.init:
        return gain
    if update and update.vanishes and twin.step == 0 and not twin.init and not real.epsilon:
        return update
    return None


def _beside_twin(growth: Observation) -> Observation:
    """Where the twin has found the steps right, only as much as a mistake causes is a fault."""
    is_slight = all(reading.fit.low < -VANISHING for reading in growth.readings)
    is_doubt = growth.kind is kinds.GROWS_IN_TRAINING and is_slight
    return replace(growth, kind=kinds.GROWS_SLIGHTLY) if is_doubt else growth


def _not_handed_over(twin: list[Observation], names: set[str]) -> list[Observation]:
    """The twin's observations, less its doubts about these names, which the real models settle."""
    found = []
    for own in twin:
        is_doubt = own.kind.severity is Severity.OBSTACLE and not own.kind.stands
        if is_doubt or own.kind.severity is Severity.EXEMPTION:
            own = replace(own, names=tuple(name for name in own.names if name not in names))
            if not own.names:
                continue
        found.append(own)
    return found


def _standing(observations: list[Observation], names: set[str]) -> list[Observation]:
    """Those that a twin does not answer: for their kind, or for these names."""
    found = []
    for own in observations:
        if own.kind.stands or own.kind.severity in (Severity.BLOCKER, Severity.WARNING):
            found.append(own)
        elif left := tuple(name for name in own.names if name in names):
            readings = tuple(reading for reading in own.readings if reading.name in left)
            found.append(replace(own, names=left, readings=readings))
    return found


def _counts(reading: Reading, names: set[str]) -> bool:
    """Beside a twin, an output counts only once it clearly grows."""
    return reading.is_out if reading.is_output else module_of(reading.name) in names
