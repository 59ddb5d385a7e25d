"""The diagnosis along depth, where blocks come and go and so are judged as families."""

from __future__ import annotations

import math
from collections import defaultdict

import pandas as pd

from ...._base.axes import DEPTH
from ...fitting.curves import Curves, Place
from ...schema.fixes import Fix
from ...tolerances import ALIGNMENT, GROWTH
from .. import kinds
from ..kinds import Kind
from ..observations import Evidence, observed
from ..readings import Reading, names_of, read
from ..residuals import simplest
from .coverage import is_judged
from .uses import RecordedUse, find_uses


def depth_evidence(judged: list[RecordedUse], members: dict[str, list[str]]) -> Evidence:
    """Each block's update must move the stream by 1/depth, so that all together move it by 1."""
    branches, readings = _branches(judged, members), []
    groups: dict[tuple[Kind, float], list[Reading]] = defaultdict(list)
    for use in judged:
        # At one width, how well an update aligns with its input is noise.
        curve = (use.aligned_update or use.update) / use.units
        curve = curve.tilted(_to_stream(use, branches[use])) if use in branches else curve
        readings.append(reading := read(use.name, "update", use.t, curve))
        if reading.grows and abs(branches.get(use, 1)) < GROWTH:
            groups[kinds.RESIDUAL_BRANCHES_UNSCALED, 0].append(reading)
        elif reading.is_out:
            kind = kinds.BLOCK_RATE if use in branches else kinds.DEPTH_RATE
            groups[kind, simplest(-curve.exponent, GROWTH)].append(reading)
    # Blocks that are wrong also spoil the layers around them.
    groups = {key: out for key, out in groups.items() if key[0] is not kinds.DEPTH_RATE} or groups
    faults = []
    for (kind, power), out in groups.items():
        fix = Fix(names=names_of(out), setting="lr", exponent=power)
        faults.append(observed(kind, out, fixes=[fix] if power else []))
    return Evidence(observations=faults, readings=readings)


def stream_exponents(pooled: pd.DataFrame, members: dict[str, list[str]]) -> dict[Place, float]:
    """The power of depth that turns a family's mean update into its effect on the stream."""
    judged = [use for use in find_uses(Curves(pooled, DEPTH)) if is_judged(use)]
    return {use.place: _to_stream(use, b) for use, b in _branches(judged, members).items()}


def _to_stream(use: RecordedUse, branch: float) -> float:
    """Every block adds its update, at the scale of its branch rather than of its own layer."""
    return 1 + branch - _scale(use)


def _branches(judged: list[RecordedUse], members: dict[str, list[str]]) -> dict[RecordedUse, float]:
    in_blocks = [use for use in judged if use.name in members]
    last_layer = min((use for use in in_blocks if use.is_matrix), key=_output_scale, default=None)
    return {use: _branch(use, last_layer) for use in in_blocks}


def _branch(use: RecordedUse, last_layer: RecordedUse | None) -> float:
    """How the output of the branch that holds this parameter scales with depth.

    Only a branch's last layer shows that, and a block may have several branches. A gradient takes
    its own branch's factor, so one that falls more slowly lies on a branch that is scaled less.
    """
    if last_layer is None:
        return 0.0
    scale, excess = _output_scale(last_layer), _sensitivity(use) - _sensitivity(last_layer)
    if scale < 0 and excess > ALIGNMENT:
        return min(scale + round(2 * excess) / 2, 0.0)
    return scale


def _scale(use: RecordedUse) -> float:
    """How the layer's own output scales with depth at init."""
    matrix = use.matrix or use
    if matrix.init is None:
        return matrix.factor("inner_multiplier").exponent
    return matrix.factor("init_rms").exponent


def _output_scale(use: RecordedUse) -> float:
    """The same, with the multipliers that follow the layer."""
    return _scale(use) + (use.factor("multiplier") / use.factor("inner_multiplier")).exponent


def _sensitivity(use: RecordedUse) -> float:
    """How the loss responds to a relative change of the parameter; NaN with no gradient."""
    gradient = use.setting("gradient")
    if gradient is None:
        return math.nan
    return gradient.exponent + _scale(use) - use.factor("inner_multiplier").exponent
