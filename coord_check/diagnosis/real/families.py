"""The diagnosis where blocks or experts come and go, and so are judged as families.

Whichever sizes grow, the members of a family must together move the stream as the fewer did.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import pandas as pd

from ...._base.axes import DEPTH, EXPERTS, WIDTH, Axis
from ...fitting.curves import Curves, Place
from ...schema.fixes import Fix, Setting
from ...schema.path import Path
from ...tolerances import ALIGNMENT, GROWTH, HALFWAY, LEAST_PACE, SWAMPING, VANISHING
from .. import kinds
from ..kinds import Kind
from ..observations import Evidence, Observation, by_kind, observed
from ..readings import Reading, names_of, read
from ..residuals import simplest
from .coverage import is_judged
from .effects import Effect, effects_of
from .uses import RecordedUse, find_uses
from .width import width_evidence

_Cause = tuple[Kind, tuple[Axis, ...], float]
"""A kind of fault, the axes that could be to blame, and the exponent of its fix."""


def family_evidence(
    curves: Curves, uses: list[RecordedUse], judged: list[RecordedUse], path: Path
) -> Evidence:
    """What only width concerns is judged as along width."""
    found = Evidence()
    if by_width := [use for use in uses if path.axes_of(use.name) == (WIDTH,)]:
        found = width_evidence(curves, by_width, [use for use in judged if use in by_width])
    effects, unseen = effects_of([use for use in judged if use not in by_width], uses, path)
    readings = [_reading(effect, path) for effect in effects]
    found.readings += readings
    found.observations += _faults(effects, readings, path)
    found.observations += by_kind((kinds.GATES_UNSEEN, use.name) for use in unseen)
    found.observations += by_kind((kinds.FLAT_SOFTMAX, e.use.name) for e in effects if e.flatness)
    return found


def path_remarks(path: Path) -> list[Observation]:
    """Say which sizes grow, if the keys do not, and which too slowly to be answered for."""
    if not path.is_joint:
        return []
    spans = (f"{axis} from {own[0]:g} to {own[-1]:g}" for axis, own in path.sizes.items())
    found = [observed(kinds.JOINT_PATH, sizes=", ".join(spans))]
    for axis in (axis for axis in path.sizes if path.power(axis) < LEAST_PACE):
        found.append(observed(kinds.SLOW_AXIS, slow=axis.name, power=path.power(axis)))
    return found


def stream_exponents(pooled: pd.DataFrame, path: Path) -> dict[Place, float]:
    """The power of the keys that turns a family's mean update into its effect on the stream."""
    uses = find_uses(Curves(pooled, path.axis), path.blocks)
    inside = [use for use in uses if is_judged(use) and path.axes_of(use.name) != (WIDTH,)]
    return {own.use.place: own.to_stream for own in effects_of(inside, uses, path)[0]}


def _reading(effect: Effect, path: Path) -> Reading:
    use, floor = effect.use, VANISHING
    # Under SGD, a gradient that sums over width or over experts has random signs at first.
    sums_over_width = use.is_inner or use.has_growing_head or use.name in path.routers
    sums_over_width = WIDTH in path.sizes and (sums_over_width or use.use.fan_out < HALFWAY)
    sums_over_experts = EXPERTS in path.sizes and not use.is_matrix
    if use.rule.is_sgd and (sums_over_width or sums_over_experts or path.sparsity):
        floor -= ALIGNMENT
    return read(use.name, "update", use.t, effect.curve, floor)


def _faults(effects: list[Effect], readings: list[Reading], path: Path) -> list[Observation]:
    groups: dict[_Cause, list[Reading]] = defaultdict(list)
    out_of_line = [pair for pair in zip(effects, readings, strict=True) if pair[1].is_out]
    if any(effect.is_gated and effect.use.name in path.experts for effect, _ in out_of_line):
        # A gain or a bias before a mixture, and its router, act through the experts.
        out_of_line = [pair for pair in out_of_line if not _acts_through_experts(pair[0], path)]
    is_multiplier = any(effect.is_last for effect, _ in out_of_line)
    for effect, reading in out_of_line:
        for cause in _causes(effect, reading, is_multiplier, path):
            groups[cause].append(reading)
    last = [effect.use.name for effect in effects if effect.is_last]
    faults = []
    for (kind, axes, power), out in _root_causes(groups).items():
        found = observed(kind, out, axes=_listed(axes))
        if kind is kinds.GATES_UNSCALED:
            fix = Fix(names=tuple(last), setting="multiplier", exponent=power)
            found = replace(found, names=tuple(dict.fromkeys([*found.names, *last])))
        else:
            setting: Setting = "eps" if kind is kinds.EXPERT_EPSILON else "lr"
            fix = Fix(names=names_of(out), setting=setting, exponent=power)
        faults.append(replace(found, fixes=(fix,), grows=power < 0) if power else found)
    return faults


def _acts_through_experts(effect: Effect, path: Path) -> bool:
    name = effect.use.name
    is_before = name not in path.experts and not effect.use.is_matrix
    return is_before or (name in path.routers and name in path.blocks and effect.is_gated)


def _causes(effect: Effect, reading: Reading, is_multiplier: bool, path: Path) -> list[_Cause]:
    """``is_multiplier``: the experts' last layer is off too, as it is not through a wrong init."""
    use, error = effect.use, reading.fit.exponent
    axes, found = path.axes_of(use.name), list[_Cause]()
    if is_multiplier and abs(effect.gates) > HALFWAY and abs(error - effect.gates) < GROWTH:
        axes = tuple(axis for axis in axes if axis is not WIDTH)
    is_unscaled = not effect.is_gated and abs(effect.branch) < GROWTH * path.power(DEPTH)
    if DEPTH in axes and reading.grows and is_unscaled:
        found.append((kinds.RESIDUAL_BRANCHES_UNSCALED, (DEPTH,), 0.0))
        if axes == (DEPTH,) or error - path.power(DEPTH) < GROWTH:
            return found
        axes = tuple(axis for axis in axes if axis is not DEPTH)
    if len(axes) > 1 or found:
        return [*found, (kinds.PATH_UPDATES, axes, 0.0)]
    if axes != (EXPERTS,):
        kind = kinds.DEPTH_RATE if DEPTH in path.sizes else kinds.DENSE_RATE
        kind = kinds.BLOCK_RATE if axes else kind
        return [(kind, axes, simplest(-error, GROWTH))]
    if abs(effect.gates) > HALFWAY:
        found.append((kinds.GATES_UNSCALED, axes, simplest(-effect.gates, GROWTH, HALFWAY)))
        error -= effect.gates * (1 + use.rule.gradient_power)
    if reading.vanishes and use.epsilon_share > SWAMPING:
        found.append((kinds.EXPERT_EPSILON, axes, -1.0))
    elif not found or abs(error) > ALIGNMENT:
        kind = kinds.ROUTER_RATE if use.name in path.routers else kinds.EXPERT_RATE
        found.append((kind, axes, simplest(-error, GROWTH)))
    return found


def _root_causes(groups: dict[_Cause, list[Reading]]) -> dict[_Cause, list[Reading]]:
    """Families that are wrong also spoil the layers around them, and gates their router."""
    symptoms = {kinds.DEPTH_RATE, kinds.DENSE_RATE}
    if any(kind is kinds.GATES_UNSCALED for kind, _, _ in groups):
        symptoms.add(kinds.ROUTER_RATE)
    groups = {key: out for key, out in groups.items() if key[0] not in symptoms} or groups
    # A fault that fewer axes could cause narrows down one that more could.
    suspects = [set(axes) for _, axes, _ in groups if axes]
    return {
        (kind, axes, power): out
        for (kind, axes, power), out in groups.items()
        if kind is not kinds.PATH_UPDATES or not any(own < set(axes) for own in suspects)
    }


def _listed(axes: tuple[Axis, ...]) -> str:
    return " or ".join(axis.name for axis in axes)
