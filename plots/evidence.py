"""What a report has to show: which quantities, at which steps, and whom its findings blame."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from .._base.axes import AXES, Axis
from .._base.names import module_of, parent_of
from ..coord_check import Finding, Report
from ..coord_check.diagnosis.real.families import stream_exponents
from ..coord_check.schema.path import pool_families
from ..coord_check.schema.quantities import SUPPORTING, TWIN
from .curves import Lines, gather
from .multipliers import with_multipliers

TITLES = {
    "activation": "Activations",
    "update": "Effective updates",
    "attention": "Attention logits",
    "change": "Change from init",
    "propagated": "Propagated updates",
    "gradient": "Gradients",
}
_PROBE_TITLES = {
    "raw_gradient": "Raw gradients",
    "backward": "Backward signal",
    "input_covariance": "Input covariance",
    "gradient_covariance": "Gradient covariance",
    "fisher": "Fisher diagonal",
    "hessian_diagonal": "Hessian diagonal",
    "hessian_trace": "Hessian trace",
    "scaled_trace": "Trace, scaled by lr",
    "sharpness": "Sharpness",
    "scaled_sharpness": "Sharpness, scaled by lr",
    "kept": "Fraction kept",
}
_ALWAYS = ("activation", "update", "attention")
_MAX_STEPS = 6
# A finding is marked only on the lines in which its fault shows. It has a figure of its own too.
_SHOWS_IN = {
    **dict.fromkeys(["aligned_update", "rate_gain", "lr", "twin_step"], "update"),
    **dict.fromkeys(["init_gain", "init_rms", "twin_init", "twin_activation"], "activation"),
}


def title(quantity: str) -> str:
    return (TITLES | _PROBE_TITLES).get(quantity, quantity)


def labelled(reports: Report | Mapping[str, Report]) -> dict[str, Report]:
    """Reports by their labels, fit to share axes. A lone report has an empty label."""
    found = dict(reports) if isinstance(reports, Mapping) else {"": reports}
    if not found:
        raise ValueError("There is nothing to draw: give at least one report.")
    for report in found.values():
        if not isinstance(report, Report):
            raise TypeError(
                f"Expected a Report, not {type(report).__name__}. For a DataFrame, "
                "call judge(frame) first, or use plot_coord_data."
            )
    if len(axes := dict.fromkeys(report.axis for report in found.values())) > 1:
        raise ValueError(f"Checks along {' and '.join(axes)} cannot share axes: draw them apart.")
    return {str(name): report for name, report in found.items()}


def has_coordinates(report: Report) -> bool:
    """An exact check alone records no widths."""
    return not all(quantity.startswith(TWIN) for quantity in report.data["quantity"].unique())


def choose_quantities(
    reports: Iterable[Report], wanted: Sequence[str] | None, statistic: str
) -> list[str]:
    """Check the user's choice. By default: the main three, those that are cited, and probes."""
    present: dict[str, None] = {}
    cited: set[str] = set()
    for report in reports:
        data = report.data
        if not has_coordinates(report):
            raise ValueError(
                "An exact check has no coordinates to draw. Use plot_errors, or the method 'auto'."
            )
        if statistic not in data:
            raise ValueError(f"No statistic {statistic!r}; the columns are {list(data.columns)}.")
        rows = data if statistic == "l1" else data[data[statistic].notna()]
        present |= dict.fromkeys(q for q in rows["quantity"].unique() if not q.startswith(TWIN))
        cited |= {finding.quantity for finding in [*report.findings, *report.warnings]}
    if wanted is None:
        known = [name for name in TITLES if name in present and (name in _ALWAYS or name in cited)]
        probes = [name for name in present if name not in TITLES and name not in SUPPORTING]
        wanted = known + probes or list(present)
    wanted = [wanted] if isinstance(wanted, str) else list(wanted)
    if not wanted or any(name not in present for name in wanted):
        raise ValueError(f"Cannot draw the {statistic} of {wanted}: choose among {list(present)}.")
    return wanted


def choose_steps(
    reports: Iterable[Report], panels: Iterable[Lines], wanted: Sequence[int] | None
) -> list[int]:
    """Check the user's choice. By default a long run shows its start, its end and what is cited."""
    present = sorted({int(step) for curves in panels for step in np.unique(curves.steps)})
    if wanted is not None:
        if not len(wanted) or any(step not in present for step in wanted):
            raise ValueError(f"Cannot draw steps {list(wanted)}: choose among {present}.")
        return list(wanted)
    cited = [f.t for report in reports for f in report.findings if f.t in present]
    ranked = dict.fromkeys([*present[:2], present[-1], *cited, *present])
    return sorted(step for step in list(ranked)[:_MAX_STEPS] if step is not None)


def curves_of(report: Report, quantity: str, statistic: str = "l1") -> Lines | None:
    """A quantity's lines, with the report's culprits and exemptions. None if it has no rows."""
    rows = report.data[report.data["quantity"] == quantity]
    if rows.empty:
        return None
    rows = rows.assign(**{statistic: rows[statistic].abs().fillna(np.inf)})
    recorded = list(rows["module"].unique())
    folded: dict[str, str] = {}
    if by_family := _by_family(report.data, AXES[report.axis], quantity, statistic):
        rows, folded = by_family
    else:
        rows = with_multipliers(report.data, AXES[report.axis], rows, statistic)

    culprits: dict[str, int] = {}
    for number, finding in enumerate(report.findings, 1):
        for name in _blamed(finding, quantity, recorded):
            culprits.setdefault(folded.get(name, name), number)
    exempt = {folded.get(name, name) for exemption in report.exemptions for name in exemption.names}
    return replace(
        gather(rows, report.axis, statistic),
        two_sided=quantity == "update",
        culprits=culprits,
        exempt=frozenset(exempt - culprits.keys()),
    )


def hides_fault(report: Report, panels: Iterable[Lines]) -> bool:
    """Whether the check failed, and no line that its first finding marks is out of tolerance."""
    if report.verdict != "fail" or not report.findings:
        return False
    for curves in panels:
        is_out = (curves.excess > 0) | curves.diverged.any(axis=1)
        if any(curves.culprits.get(name) == 1 for name in curves.names[is_out]):
            return False
    return True


def _blamed(finding: Finding, quantity: str, recorded: list[str]) -> Sequence[str]:
    if not finding.quantity:
        return finding.names
    if _SHOWS_IN.get(finding.quantity, finding.quantity) != quantity:
        return ()
    if quantity == "activation" and {fix.setting for fix in finding.fixes} == {"attention_scale"}:
        return ()  # It shows only once queries and keys have aligned.
    if not set(finding.names).isdisjoint(recorded):
        return finding.names
    # A weight is to blame for its module's activations.
    modules = {*finding.names, *filter(None, map(parent_of, finding.names))}
    return [name for name in recorded if module_of(name) in modules]


def _by_family(
    data: pd.DataFrame, axis: Axis, quantity: str, statistic: str
) -> tuple[pd.DataFrame, dict[str, str]] | None:
    """A quantity's rows as the verdict pools them, and each name's family; None if it does not."""
    data = data[~data["quantity"].str.startswith(TWIN)]
    drawn = data[statistic].abs().where(data["quantity"] == quantity, data["l1"])
    pooled, path = pool_families(data.assign(l1=drawn), axis)
    rows = pooled[pooled["quantity"] == quantity]
    if not path.adds_blocks or rows.empty:
        return None
    values = rows["l1"]
    if quantity == "update":
        powers = stream_exponents(
            pooled if statistic == "l1" else pool_families(data, axis)[0], path
        )
        power = [powers.get(place, 0.0) for place in zip(rows["module"], rows["call"], strict=True)]
        values = values * (rows[axis.name] / rows[axis.name].min()) ** power
    families = {name: family for family, names in path.members.items() for name in names}
    return rows.assign(**{statistic: values}), families
