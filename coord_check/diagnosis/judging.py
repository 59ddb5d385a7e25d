"""From recorded data to a report: each method's evidence, joined, assessed and worded."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import pandas as pd

from ..._base.axes import EXPERTS, Axis, axis_named
from ..fitting.curves import Curves
from ..report import Report
from ..schema.frames import normalize
from ..schema.path import pool_families
from ..schema.quantities import MEASURED, TWIN
from ..schema.supplement import Supplement
from ..storage.migration import is_format_1, supplement_from, with_update_rules
from .combining import combined
from .experts import with_expert_causes
from .observations import Evidence
from .real.drift import drift, first_steps, is_watched
from .real.evidence import real_evidence
from .schedule import bends, recorded_schedule, with_schedule
from .twin import twin_evidence
from .verdict import Assessment, assess
from .waivers import Waivers, validate_waivers
from .wording import report_of


def judge(
    frame: pd.DataFrame, *, axis: Axis | str | None = None, waive: Iterable[str] = ()
) -> Report:
    """Make a report from a recorded frame: ours, or mup's with activations alone.

    If the frame holds an exact check, that decides, as it did when the frame was recorded.

    Args:
        frame: At least the columns ``width`` (or another axis), ``module``, ``t`` and ``l1``.
        axis: ``"width"``, ``"depth"`` or ``"experts"``; by default the one that varies.
        waive: Findings to accept, by kind or by a pattern of names.
    """
    (data, name), waive = normalize(frame, axis), validate_waivers(waive)
    if "l1" not in data or not pd.api.types.is_numeric_dtype(data["l1"]):
        raise ValueError("The verdict rests on the numeric column `l1`, which the table lacks.")
    supplement = supplement_of(data, name)
    real = data[~_is_twin(data)]
    if not supplement.twin and not (real["quantity"].isin(MEASURED) & real["l1"].notna()).any():
        raise ValueError("No row has both the quantity 'activation' and a value of `l1`.")
    assessment = assess_runs(real, supplement, axis_named(name), waive)
    return report_of(assessment, supplement.attach_to(data), axis_named(name))


def supplement_of(data: pd.DataFrame, axis: str) -> Supplement:
    """As much of the frame's supplement as its rows still stand for."""
    supplement, rows = Supplement.of(data), data[_is_twin(data)]
    if rows.empty:
        has_settings = (data["quantity"] == "lr").any()
        return replace(supplement, twin=None) if has_settings else Supplement()
    if supplement.twin:
        return supplement
    if is_format_1(rows):
        return supplement_from(rows, axis)
    raise ValueError(
        "The table has an exact check's rows, but not the supplement.json that is saved beside "
        "them. Give the folder that the report was saved in, or drop the rows `twin_*`."
    )


def assess_runs(
    real: pd.DataFrame, supplement: Supplement, axis: Axis, waive: Iterable[str]
) -> Assessment:
    """``real`` has the rows of the real models, in the order of ``normalize``, and may be empty."""
    twin, schedule = supplement.twin, supplement.schedule
    members: dict[str, list[str]] = {}
    evidence = twin_evidence(twin) if twin else Evidence()
    if not real.empty:
        _require_descriptions(real)
        real = with_update_rules(real)
        real, path = pool_families(real, axis)
        curves, members = Curves(first_steps(real), axis), path.members
        measured = real_evidence(curves, path, is_watched(real))
        measured.observations += drift(real, axis)
        schedule = schedule or recorded_schedule(curves)
        if twin and not path.is_joint:
            spans_all_sizes = twin.widths == (curves.sizes[0], curves.sizes[-1])
            measured = combined(evidence, measured, spans_all_sizes)
        if measured.is_exact:
            measured.observations += bends(curves)
        evidence = measured
    if schedule:
        evidence = with_schedule(evidence, schedule)
    if axis is EXPERTS and evidence.is_exact:
        evidence = with_expert_causes(evidence)
    return assess(evidence, Waivers(waive, members), supplement.trial)


def _require_descriptions(real: pd.DataFrame) -> None:
    quantities = set(real["quantity"].unique())
    if "update" in quantities and "size" not in quantities:
        raise ValueError(
            "The table has updates, but lacks the rows that describe their parameters. Keep every "
            "row of t=1, and every quantity, when you filter it."
        )


def _is_twin(data: pd.DataFrame) -> pd.Series:
    return data["quantity"].astype(str).str.startswith(TWIN)
