"""The diagnosis along depth, where blocks come and go and so are judged as families."""

from __future__ import annotations

import dataclasses

import pandas as pd

from ..names import family
from ..report import Finding
from .rate_faults import later_overwrites
from .readings import Cause, Reading, merged, nearest_half, rescale, sentence, trend
from .uses import Use
from .width import Diagnosis

_STREAM = ("activation", "change", "eval_activation", "multiplier")
_UNSCALED = Cause(
    "residual-branches-unscaled",
    "Residual branches are not scaled down with depth, so their updates add up in the stream.",
    "Multiply each branch by base_depth/depth (CompleteP), or by its square root while dividing "
    "the blocks' Adam rates by sqrt(depth/base) (Depth-muP).",
)


def pool_blocks(frame: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, list[str]]]:
    """Give each repeated layer one starred name at every depth, and list the real names behind it.

    A family's outputs are those of its last member, where the residual stream is largest. Its
    other quantities are means over the members, and its size is their sum.
    """
    names = frame[["depth", "module"]].drop_duplicates()
    names = names.assign(family=names["module"].map(family))
    counts = names.groupby(["family", "depth"]).size().groupby("family")
    repeated = names["family"].map(counts.max() > counts.min())
    # A layer after the blocks of a Sequential changes its number, but not its rank in the family.
    rank = names.groupby(["family", "depth"]).cumcount()
    first = names.groupby([names["family"], rank])["module"].transform("first")
    names["pooled"] = names["family"].where(repeated, first)
    deepest = names[repeated & (names["depth"] == names["depth"].max())]
    members = deepest.groupby("pooled", sort=False)["module"].agg(list).to_dict()

    rows = frame.merge(names, on=["depth", "module"]).assign(module=lambda f: f["pooled"])
    rows["l1"] = rows["l1"].fillna(float("inf"))
    keys = ["depth", "seed", "t", "quantity", "module", "call"]
    pooled = rows.groupby(keys, sort=False)["l1"].agg(["mean", "last", "sum"]).reset_index()
    l1 = pooled["mean"].mask(pooled["quantity"].isin(_STREAM), pooled["last"])
    return pooled.assign(l1=l1.mask(pooled["quantity"] == "size", pooled["sum"])), members


def diagnose_depth(uses: list[Use], judged: list[Use], members: dict[str, list[str]]) -> Diagnosis:
    """Each block's update must move the residual stream by 1/depth, so that all together move it by 1."""
    in_blocks = [use for use in uses if use.name in members and use.is_matrix]
    branch = min((_scale(use) + _outer(use) for use in in_blocks), default=0.0)
    diagnosis, explained = Diagnosis(), []
    for use in judged:
        if use.update is None or use.t is None:
            continue
        curve = use.update / use.units
        if use.name in members:
            curve = curve.tilted(1 + branch - _scale(use))
        diagnosis.readings.append(reading := Reading(use.name, "update", use.t, curve.fit))
        if reading.is_out:
            explained.append(
                (_cause(use, reading, branch if use.name in members else None), reading)
            )
    # Blocks that are wrong also spoil the layers around them.
    in_stream = [pair for pair in explained if pair[1].name in members]
    diagnosis.faults = merged([*(in_stream or explained), *later_overwrites(judged)])
    return diagnosis


def _scale(use: Use) -> float:
    """How the layer's own output scales with depth at init."""
    matrix = next((sibling for sibling in use.siblings if sibling.is_matrix), use)
    if matrix.init is None:
        return matrix.factor("inner_multiplier").exponent
    return matrix.factor("init_rms").exponent


def _outer(use: Use) -> float:
    return (use.factor("multiplier") / use.factor("inner_multiplier")).exponent


def _cause(use: Use, reading: Reading, branch: float | None) -> Cause:
    if reading.grows and branch is not None and nearest_half(branch) == 0:
        return _UNSCALED
    effect = "grow" if reading.grows else "vanish"
    fix = rescale(-reading.fit.exponent, "the rate", "depth")
    rate = f"the rate {trend(use.rate or 0.0, 'depth')}"
    if branch is None:
        summary = f"Updates outside the blocks {effect} with depth."
        return Cause("depth-rate", summary, sentence(f"{rate}; {fix}"))
    return Cause(
        "block-rate",
        f"Taken together, the blocks' updates to the residual stream {effect} with depth.",
        sentence(f"a branch's scale {trend(branch, 'depth')} and {rate}; {fix}"),
    )


def unpooled(finding: Finding, members: dict[str, list[str]]) -> Finding:
    def real(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(member for name in names for member in members.get(name, [name]))

    return dataclasses.replace(finding, names=real(finding.names), symptoms=real(finding.symptoms))
