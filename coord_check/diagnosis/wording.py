"""The last stage: an assessment put into words, as a report."""

from __future__ import annotations

from dataclasses import replace

import pandas as pd

from ..._base.axes import Axis
from ..._base.names import abbreviate, display
from ..._base.versions import versions
from ..report import Exemption, Finding, Report
from .observations import Observation
from .verdict import Assessment


def report_of(assessment: Assessment, data: pd.DataFrame, axis: Axis) -> Report:
    return Report(
        verdict=assessment.verdict,
        findings=[finding_of(found, axis) for found in assessment.findings],
        warnings=[finding_of(found, axis) for found in assessment.warnings],
        waived=[finding_of(found, axis) for found in assessment.waived],
        exemptions=[
            Exemption(names=found.names, reason=found.kind.summary)
            for found in assessment.exemptions
        ],
        method="exact" if assessment.is_exact else "statistical",
        data=data,
        axis=axis.name,
        versions=dict(versions()),
    )


def finding_of(found: Observation, axis: Axis) -> Finding:
    words = found.words | {"axis": axis.name, "plural": axis.plural}
    words["where"] = display(found.words.get("where", ""))
    words["size"], words["effect"] = ("large", "grow") if found.grows else ("small", "vanish")
    advice = [fix.describe(axis.name) for fix in found.fixes]
    if unfixed := words.get("unfixed"):
        advice.append(f"No fix that was tried mends {abbreviate(unfixed)}.")
    advice.append(found.kind.advice.format(**words))
    finding = Finding(
        kind=found.kind.label,
        summary=found.kind.summary.format(**words),
        advice=("\n" if len(found.fixes) > 1 else " ").join(advice).strip(),
        names=found.names,
        symptoms=found.symptoms,
        fixes=found.fixes,
        is_tried=found.is_tried,
    )
    if not found.readings:
        return finding
    cited = found.readings[0]
    return replace(
        finding,
        quantity=cited.quantity,
        t=cited.t,
        exponent=cited.fit.exponent,
        interval=(cited.fit.low, cited.fit.high),
        expected=cited.expected,
        points=cited.curve.points if cited.curve else (),
    )
