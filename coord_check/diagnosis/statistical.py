"""The statistical method: all that the real models' curves show, before any waiver."""

from __future__ import annotations

from collections import defaultdict

from ..fitting.curves import Curves
from ..report import Finding
from ..schema.kinds import EXEMPTIONS
from .cautions import blind_spots, cautions
from .coverage import is_judged, status, unseen_attention
from .depth import diagnose_depth
from .growth import growth_findings, growth_readings, slight_growth
from .preconditions import Divergence, activations_moved, size_obstacle
from .readings import Diagnosis, exemption, finding, findings_of
from .transients import mark_transients
from .uses import Use, find_uses
from .width import diagnose_width


def diagnose(curves: Curves, members: dict[str, list[str]]) -> Diagnosis:
    uses, divergence, is_width = find_uses(curves), Divergence(curves), curves.axis == "width"
    if is_width:
        mark_transients(uses)
    judged = list(filter(is_judged, uses))
    trained = bool(judged) if uses else activations_moved(curves)
    blocker = size_obstacle(curves, uses) or _training_obstacle(curves, divergence, trained)
    if blocker or not uses:
        found = Diagnosis(blocker=blocker, warnings=blind_spots(curves))
    else:
        found = (
            diagnose_width(curves, uses, judged) if is_width else diagnose_depth(judged, members)
        )
        overwritten = findings_of("rates-overwritten", filter(None, (u.later_lr for u in judged)))
        found.faults += (
            [] if any(f.kind == "rates-overwritten" for f in found.faults) else overwritten
        )
        found.obstacles += unseen_attention(curves, uses)
        found.warnings += cautions(curves, judged)
    growth = growth_readings(curves, uses)
    if uses and is_width and not found.faults and (slight := slight_growth(curves, growth)):
        found.slight = slight
        growth = [reading for reading in growth if not reading.is_out]
    found.growth = growth_findings(curves, growth, bool(uses))
    found.readings += growth
    found.diverged, found.diverged_when_large = divergence.finding, divergence.comes_with_size
    found.exemptions += [exemption("mask", divergence.masks)] if divergence.masks else []
    _account_for(uses, found)
    return found


def _training_obstacle(curves: Curves, divergence: Divergence, trained: bool) -> Finding | None:
    """An untrained model looks flat under any parametrization."""
    if divergence.finding:
        return divergence.finding if divergence.everywhere else None
    if curves.places("starts_as_sgd"):
        return finding("starts-as-sgd")
    return None if trained else finding("nothing-trained")


def _account_for(uses: list[Use], found: Diagnosis) -> None:
    """Give the reason for each parameter whose measured update is not judged."""
    groups = defaultdict(list)
    for use in uses:
        groups[status(use)].append(use.name)
    lists = {"not-in-optimizer": found.warnings, "not-trained-when-wide": found.faults}
    for key, names in groups.items():
        if key in EXEMPTIONS:
            found.exemptions.append(exemption(key, names))
        elif key:
            lists.get(key, found.obstacles).append(finding(key, names=names))
