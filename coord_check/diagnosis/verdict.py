"""The one function from evidence to a verdict. A pass needs everything seen, and in tolerance."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..report import Verdict
from ..schema.fixes import OF_STEPS, Fix
from ..schema.supplement import Trial
from ..tolerances import SAME
from . import kinds
from .causes import causes
from .kinds import Severity
from .observations import Evidence, Observation, observed, out_of_tolerance
from .readings import names_of
from .residuals import Residual
from .waivers import Waivers


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """A report before it is put into words."""

    verdict: Verdict
    findings: list[Observation]
    warnings: list[Observation]
    exemptions: list[Observation]
    waived: list[Observation]
    obstacles: list[Observation]
    """They are the findings, unless there are faults."""
    is_exact: bool
    residuals: list[Residual]

    @property
    def fixes(self) -> tuple[Fix, ...]:
        return tuple(fix for found in self.findings for fix in found.fixes)

    @property
    def needs_seeds(self) -> bool:
        return bool(self.findings) and all(found.kind is kinds.NOISY for found in self.findings)

    @property
    def goes_beyond_twin(self) -> bool:
        """The twin has found nothing, and each finding is of a slope that was fitted over seeds."""
        has_twin = any(own.is_exact for own in self.residuals)
        fits = [own.fit for found in self.findings for own in found.readings[:1]]
        return has_twin and bool(fits) and all(fit.low < fit.high for fit in fits)

    @property
    def needs_steps(self) -> bool:
        late = (kinds.NO_GRADIENT_YET, kinds.NOTHING_TRAINED)
        return any(found.kind in late for found in self.findings)


def assess(evidence: Evidence, waivers: Waivers, trial: Trial | None = None) -> Assessment:
    found = causes(evidence.residuals, evidence.scales)
    found += _of(Severity.FAULT, evidence.observations)
    symptoms = [] if found else _symptoms(evidence)
    faults = waivers.remaining(_with_symptoms(found or _of(Severity.FAULT, symptoms), evidence))
    readings = waivers.unexcused(evidence.readings)
    if waivers.waived and not faults:
        faults = waivers.remaining(out_of_tolerance(kinds.BEYOND_WAIVERS, readings))
    faults = [_after_trial(fault, trial) for fault in faults]
    if faults and all(fault.kind is kinds.UNKNOWN_CAUSE for fault in faults):
        saturating = [own for own in evidence.unexplained if own.kind is kinds.SATURATES]
        faults = waivers.remaining(saturating) or faults  # It was no symptom of theirs.
    faults += waivers.remaining(_of(Severity.OUTCOME, evidence.observations))

    obstacles = _of(Severity.OBSTACLE, evidence.observations + symptoms)
    if unsure := sorted((own for own in readings if own.straddles), key=lambda own: -own.excess):
        is_repeated = any(own.kind is kinds.SEEDS_REPEAT for own in evidence.observations)
        obstacles.append(observed(kinds.IDENTICAL_SEEDS if is_repeated else kinds.NOISY, unsure))
    blockers = _of(Severity.BLOCKER, evidence.observations)[:1]
    findings = faults or blockers or waivers.remaining(obstacles)

    warnings = waivers.remaining(_warnings(evidence, faults))
    return Assessment(
        verdict="fail" if faults else "inconclusive" if findings else "pass",
        findings=findings,
        warnings=warnings if blockers else warnings + waivers.unused(),
        exemptions=_of(Severity.EXEMPTION, evidence.observations),
        waived=waivers.waived,
        obstacles=obstacles,
        is_exact=findings[0].is_exact if findings else evidence.is_exact,
        residuals=evidence.residuals,
    )


def failed_names(before: Assessment, after: Assessment) -> tuple[str, ...]:
    """Those whose fixes did not work, given the check without the fixes and with them all."""
    fixed = list(dict.fromkeys(name for fix in before.fixes for name in fix.names))
    unfixed = [found for found in before.findings + before.obstacles if not found.fixes]
    left = [own for own in after.findings if _is_decisive(own) and _is_new(own, unfixed, fixed)]
    blamed = {name for own in left if own.fixes for name in own.names}
    # A forward pass that is still wrong was misread, and so may be every step in it.
    is_local = all(own.fixes for own in left) and blamed.issubset(fixed)
    is_local &= all(fix.setting in OF_STEPS for own in left for fix in own.fixes)
    blamed |= _unconfirmed(before.fixes, after)
    return tuple(name for name in fixed if name in blamed or not is_local)


def _is_new(found: Observation, unfixed: list[Observation], fixed: list[str]) -> bool:
    """What had no fix may stay, but must not spread to the names that had one."""
    earlier = [own for own in unfixed if own.kind is found.kind]
    names = set(found.names).difference(*(own.names for own in earlier))
    return not earlier or not names.isdisjoint(fixed)


def _unconfirmed(fixes: tuple[Fix, ...], after: Assessment) -> set[str]:
    """The tensors that still lean out of tolerance, and those whose new lr was not judged."""
    noisy = (own for found in after.findings if found.kind.is_chance for own in found.readings)
    judged = {own.use.name for own in after.residuals if own.step is not None}
    lrs = {name for fix in fixes if fix.setting == "lr" for name in fix.names}
    unjudged = {own.use.name for own in after.residuals} - judged
    return {own.name for own in noisy if own.excess > SAME} | (lrs & unjudged)


def _is_decisive(found: Observation) -> bool:
    """Not so noise, nor a tensor that could not be measured."""
    kind = found.kind
    return kind.severity is not Severity.OBSTACLE or (kind.stands and not kind.is_chance)


def _of(severity: Severity, observations: list[Observation]) -> list[Observation]:
    return [found for found in observations if found.kind.severity is severity]


def _symptoms(evidence: Evidence) -> list[Observation]:
    is_plain = _of(Severity.FAULT, evidence.unexplained)
    return evidence.unexplained if is_plain else evidence.unexplained + evidence.growth


def _with_symptoms(faults: list[Observation], evidence: Evidence) -> list[Observation]:
    """Whatever else is out of tolerance is folded under the first fault."""
    named = {name for fault in faults for name in fault.names}
    out = names_of(reading for reading in evidence.readings if reading.is_out)
    symptoms = tuple(name for name in out if name not in named)
    return [replace(fault, symptoms=symptoms) for fault in faults[:1]] + faults[1:]


def _after_trial(fault: Observation, trial: Trial | None) -> Observation:
    """A fix that failed is not printed. If none is left, neither is the cause that it stood for."""
    if trial is None or not fault.fixes or not set(fault.fixes).issubset(trial.fixes):
        return fault
    left = [tuple(name for name in fix.names if name not in trial.failed) for fix in fault.fixes]
    fixes = [replace(fix, names=own) for fix, own in zip(fault.fixes, left, strict=True) if own]
    if not fixes and fault.kind is not kinds.STANDARD_PARAMETRIZATION:
        return replace(fault, kind=kinds.UNKNOWN_CAUSE, fixes=())
    unfixed = tuple(name for name in fault.names if name in trial.failed)
    return replace(fault, fixes=tuple(fixes), is_tried=True, words={"unfixed": unfixed})


def _warnings(evidence: Evidence, faults: list[Observation]) -> list[Observation]:
    """Each kind once, and none that a fault makes redundant."""
    redundant = {kind for fault in faults for kind in fault.kind.supersedes}
    found = _of(Severity.WARNING, evidence.observations)
    shrinking = [own.decay_evidence for own in evidence.residuals if own.decay_evidence]
    found += out_of_tolerance(kinds.DECAY_CHANGES, (own for own in shrinking if own.vanishes))
    firsts = {own.kind: own for own in reversed(found)}
    return [own for own in found if own is firsts[own.kind] and own.kind not in redundant]
