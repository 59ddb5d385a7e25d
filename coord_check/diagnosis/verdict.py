"""Weighing the evidence. A pass needs every interval in tolerance, and nothing unmeasured."""

from __future__ import annotations

import platform
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import metadata

import pandas as pd

from ..fitting.curves import Curves
from ..report import Finding, Report
from ..schema.blocks import pool_blocks
from .drift import drift, first_steps, is_watched
from .growth import GROWING, growth_findings, slight_growth
from .readings import Diagnosis, finding, findings_of, names_of
from .statistical import diagnose
from .tolerances import WHOLE_POWER
from .waivers import Waivers

_LIBRARIES = ("mupcheck", "torch", "mup", "numpy", "pandas", "deepspeed", "transformers")


def statistical_verdict(
    data: pd.DataFrame, axis: str, waive: Iterable[str]
) -> tuple[Report, list[Finding]]:
    """The report from fitted exponents, and apart from it any clear growth, explained or not."""
    quantities = set(data["quantity"].unique())
    if "update" in quantities and "size" not in quantities:
        raise ValueError(
            "The table has updates, but lacks the rows that describe their parameters. Keep every "
            "row of t=1, and every quantity, when you filter it."
        )
    judged, members = pool_blocks(data) if axis == "depth" else (data, {})
    waivers = Waivers(waive, members)
    report = Report(
        verdict="inconclusive", findings=[], data=data, axis=axis, versions=dict(versions())
    )
    curves = Curves(first_steps(judged), axis)
    parted, doubts = map(waivers.remaining, drift(judged, axis))
    _conclude(report, found := diagnose(curves, members), curves, waivers, is_watched(judged))
    report.warnings += doubts
    if parted:  # It needs no verdict on the first steps, and two widths can show it.
        report.findings = report.findings * (report.verdict == "fail") + parted
        report.verdict = "fail"
    report.waived = list(waivers.waived)
    growing = [reading for reading in found.readings + found.slight if reading.quantity in GROWING]
    growing = waivers.unexcused(growing, curves.steps[0])
    if slight := slight_growth(curves, growing):
        return report, waivers.remaining([finding("grows-slightly", slight)])
    return report, waivers.remaining(growth_findings(curves, growing, measured=True))


def needs_more_seeds(report: Report) -> bool:
    return report.verdict == "inconclusive" and all(f.kind == "noisy" for f in report.findings)


def needs_more_steps(report: Report) -> bool:
    return any(
        finding.kind in ("no-gradient-yet", "nothing-trained") for finding in report.findings
    )


def _conclude(
    report: Report, found: Diagnosis, curves: Curves, waivers: Waivers, is_watched: bool
) -> None:
    """Apply the waivers to a diagnosis, and fill in the report.

    Watched runs are few, and no seed can be added. There the settings decide, which are exact. A
    measurement that agrees with them is enough, and one that does not must be off by a whole power.
    """
    report.exemptions = found.exemptions
    if found.blocker:
        report.findings = [found.blocker]
        return
    # Whatever else is out of tolerance is folded under the first fault.
    faults, chance = list(found.faults or found.growth), []
    if is_watched and curves.values.shape[1] == 1:
        chance = [f for f in faults if not f.fixes and abs(f.exponent) < WHOLE_POWER]
        faults = [fault for fault in faults if fault not in chance]
    named = {name for fault in faults for name in fault.names}
    symptoms = tuple(n for n in names_of(r for r in found.readings if r.is_out) if n not in named)
    faults = waivers.remaining([replace(f, symptoms=symptoms) for f in faults[:1]] + faults[1:])
    readings = waivers.unexcused(found.readings, curves.steps[0])
    if not faults and not chance:
        faults = waivers.remaining(findings_of("beyond-waivers", readings))
    unsure = [reading for reading in readings if reading.straddles or (chance and reading.is_out)]
    if is_watched:
        unsure = [reading for reading in unsure if reading.excess > 0 or not reading.is_backed]
    unsure.sort(key=lambda reading: -reading.excess)
    noise = "identical-seeds" if curves.repeats_seeds else "noisy"
    obstacles = found.obstacles + findings_of("grows-slightly", found.slight)
    obstacles += [finding(noise, unsure, axis=curves.axis)] if unsure else []
    obstacles = waivers.remaining(obstacles)
    obstacles += [] if found.readings else [finding("nothing-to-fit", axis=curves.axis)]
    if found.diverged:
        (faults if found.diverged_when_large else obstacles).append(found.diverged)
    report.findings = faults or obstacles
    report.verdict = "fail" if faults else "inconclusive" if obstacles else "pass"
    topics = {fault.kind.partition("-")[0] for fault in faults}  # "readout", "epsilon"
    warnings = [w for w in found.warnings if w.kind.partition("-")[0] not in topics]
    report.warnings = waivers.remaining(warnings) + waivers.unused()


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found
