"""All that the real models' curves show."""

from __future__ import annotations

from dataclasses import replace

from ...._base.axes import WIDTH
from ...fitting.curves import Curves
from ...schema.path import Path
from ...tolerances import WHOLE_POWER
from .. import kinds
from ..kinds import Severity
from ..observations import Evidence, Observation, by_kind, observed
from ..readings import Reading
from .cautions import cautions, vanishing_outputs
from .coverage import is_judged, status, unseen_attention
from .families import family_evidence, path_remarks
from .growth import growth, growth_readings
from .preconditions import Divergence, activations_moved, size_obstacle
from .uses import RecordedUse, find_uses
from .width import width_evidence


def real_evidence(curves: Curves, path: Path, is_watched: bool) -> Evidence:
    uses, divergence = find_uses(curves, path.blocks), Divergence(curves)
    judged = list(filter(is_judged, uses))
    exemptions = [observed(kinds.MASK, names=divergence.masks)] if divergence.masks else []
    exemptions += by_kind((kind, use.name) for use in uses if (kind := status(use)))
    has_trained = bool(judged) if uses else activations_moved(curves)
    if blocker := size_obstacle(curves, uses, path) or _untrained(curves, divergence, has_trained):
        exemptions = [own for own in exemptions if own.kind.severity is Severity.EXEMPTION]
        return Evidence(observations=[blocker, *exemptions])
    found = _of_parameters(curves, uses, judged, path) if uses else _of_outputs(curves)
    outputs = growth_readings(curves, uses, path)
    found.readings += outputs
    found.growth = growth(curves, outputs, uses, path)
    found.observations += exemptions + path_remarks(path)
    if not found.readings:
        found.observations.append(observed(kinds.NOTHING_TO_FIT))
    if divergence.observation:
        found.observations.append(divergence.observation)
    if curves.repeats_seeds:
        found.observations.append(observed(kinds.SEEDS_REPEAT))
    return _as_watched(found, has_one_seed=curves.values.shape[1] == 1) if is_watched else found


def _untrained(curves: Curves, divergence: Divergence, has_trained: bool) -> Observation | None:
    """An untrained model looks flat under any parametrization."""
    if found := divergence.observation:
        return found if found.kind is kinds.ALL_DIVERGED else None
    if curves.places("starts_as_sgd"):
        return observed(kinds.STARTS_AS_SGD)
    if set(curves.places("idle_steps")) & set(curves.places("rank_sensitive")):
        return observed(kinds.BASIS_UNSETTLED)
    return None if has_trained else observed(kinds.NOTHING_TRAINED)


def _of_parameters(
    curves: Curves,
    uses: list[RecordedUse],
    judged: list[RecordedUse],
    path: Path,
) -> Evidence:
    if path.adds_blocks:
        found = family_evidence(curves, uses, judged, path)
    else:
        found = width_evidence(curves, uses, judged)
    if path.axis is WIDTH or WIDTH in path.sizes:
        found.observations += unseen_attention(curves, uses)
    found.observations += cautions(curves, judged)
    return found


def _of_outputs(curves: Curves) -> Evidence:
    found = Evidence(observations=[observed(kinds.ACTIVATIONS_ONLY)])
    if not curves.axis.adds_blocks:
        found.observations += vanishing_outputs(curves)
    return found


def _as_watched(found: Evidence, has_one_seed: bool) -> Evidence:
    """Watched runs are few, and no seed can be added. There the settings decide, which are exact.

    As in the later samples, a measurement speaks against right settings only from a whole power.
    """

    def is_chance(reading: Reading) -> bool:
        is_near = abs(reading.fit.exponent) < WHOLE_POWER or reading.excess < 0
        return reading.is_backed and is_near and (has_one_seed or not reading.is_out)

    def sure(symptoms: list[Observation]) -> list[Observation]:
        return [own for own in symptoms if not all(map(is_chance, own.readings))]

    return replace(
        found,
        readings=[reading for reading in found.readings if not is_chance(reading)],
        unexplained=sure(found.unexplained),
        growth=sure(found.growth),
    )
