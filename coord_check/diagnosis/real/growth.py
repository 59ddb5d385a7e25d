"""Growth of activations, of their change and of attention logits. All may shrink; none may grow."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...._base.axes import EXPERTS
from ...._base.names import is_weight, layer_of, module_of, parent_of
from ...fitting.curves import Curve, Curves, Place
from ...fitting.fit import Array, Fit, fit_many
from ...schema.path import Path
from ...tolerances import GROWTH, HALFWAY, LEAST_SIZES, SUMMED_ROUNDING, VANISHING
from .. import kinds
from ..kinds import Kind
from ..observations import Observation, out_of_tolerance
from ..readings import Reading
from .uses import RecordedUse

_GROWING = ("activation", "change", "attention")


def growth_readings(curves: Curves, uses: list[RecordedUse], path: Path) -> list[Reading]:
    """A reading for each curve that was recorded at three sizes or more, earliest first."""
    coverage = ((curves.values > 0) & np.isfinite(curves.values)).any(1).sum(-1)
    chosen = (
        curves.of(*_GROWING)
        & (coverage >= LEAST_SIZES)
        & ~curves.table["module"].map(is_weight).to_numpy(bool)
    )
    rows, values = curves.table[chosen].itertuples(index=False), curves.values[chosen]
    relief = _later_multipliers(curves, uses)
    # Such decay has a finding of its own, and shows in every change downstream.
    decay_grows = any(use.shrinkage and use.shrinkage.exponent > GROWTH for use in uses)
    rerouted, readings = {p for p in curves.places("change") if _is_rerouted(curves, p)}, []
    latents = {layer_of(use.name) for use in uses if use.is_latent}
    fits = zip(
        rows, values, *(array.tolist() for array in fit_many(curves.sizes, values)), strict=True
    )
    for (quantity, name, call, t), own, slope, margin in fits:
        # Behind a fixed top-k, a change is mostly that of the few tokens that were rerouted.
        is_void = decay_grows or path.sparsity > 0 or (name, call) in rerouted
        if quantity != "change" or not (is_void or _is_rounding(curves, (name, call), t, own)):
            tilt = 0.0 if quantity == "attention" else relief.get((name, call), 0.0)
            fit = Fit(slope + tilt, slope + tilt - margin, slope + tilt + margin)
            curve = Curve(curves.sizes, own).tilted(tilt)
            about = {"is_output": True, "is_at_init": t == curves.steps[0]}
            # The fewer tokens an expert sees, the better its update aligns with each of them.
            ceiling = GROWTH + (path.sparsity / 2 if t > curves.steps[0] else 0.0)
            if name in latents and t > curves.steps[0]:
                ceiling += 2 * HALFWAY  # The layers before it align with its init.
            readings.append(Reading(name, quantity, t, fit, -math.inf, ceiling, curve, **about))
    return sorted(readings, key=lambda reading: reading.t)


def _later_multipliers(curves: Curves, uses: list[RecordedUse]) -> dict[Place, float]:
    """An output that is scaled down before anything else reads it is judged after that."""
    places = curves.places("activation")
    relief = {place: min(curves.factor("multiplier", place).exponent, 0.0) for place in places}
    modules = [module_of(name) for name, _ in places]
    for use in uses:
        if use.unfollowed_multiplier and parent_of(use.name) in modules:
            for place in places[modules.index(parent_of(use.name)) :]:
                relief[place] = min(relief[place], use.units.exponent)
    return relief


def _is_rerouted(curves: Curves, place: Place) -> bool:
    """The module sees other rows at each step, as an expert does, so its change means nothing."""
    changes, outputs = (curves.series(quantity, place) for quantity in ("change", "activation"))
    return any(
        t not in changes or (np.isnan(changes[t].values) > np.isnan(output.values)).any()
        for t, output in list(outputs.items())[1:]
    )


def _is_rounding(curves: Curves, place: Place, t: int, change: Array) -> bool:
    """A norm undoes a step of pure decay, but for its rounding, which grows with width."""
    output = curves.get("activation", place, t)
    return output is not None and not (change > SUMMED_ROUNDING * output.values).any()


def growth(
    curves: Curves, readings: Sequence[Reading], uses: list[RecordedUse], path: Path
) -> list[Observation]:
    """The outputs that clearly grow: at init first, then in training."""
    out = [reading for reading in readings if reading.is_out]
    at_init = [reading for reading in out if reading.is_at_init]
    later = [reading for reading in out if not reading.is_at_init]
    if uses:
        known = {reading.name for reading in at_init}
        later = [reading for reading in later if reading.name not in known]
    else:  # The last step is the furthest from init, and its steepest curve the best lead.
        later.sort(key=lambda reading: (-reading.t, -reading.fit.exponent))
    last = _last_sure_step(curves, path)
    if uses and all(own.t > last and own.fit.low < -VANISHING for own in out):
        return out_of_tolerance(kinds.GROWS_SLIGHTLY, out)
    if path.is_joint or path.axis is EXPERTS:
        kind = kinds.GROWS_ALONG_PATH if path.is_joint else kinds.MIXTURE_GROWS
        axes = " or ".join(axis.name for axis in path.sizes)
        return out_of_tolerance(kind, at_init + later, axes=axes)
    if path.adds_blocks:
        first, second = kinds.STREAM_GROWS_AT_INIT, kinds.STREAM_GROWS
    elif not uses:
        first, second = kinds.GROWS_AT_INIT, kinds.ACTIVATIONS_GROW
    else:
        first, second = kinds.GROWS_AT_INIT, _growth_in_training(later, uses)
    return out_of_tolerance(first, at_init) + out_of_tolerance(second, later)


def _last_sure_step(curves: Curves, path: Path) -> int:
    """Narrow models lag from the second update on, or from the first if it depends on rank.

    Shallow ones lag at once, since a few branches make a larger stream at init than many do.
    """
    return curves.steps[0] + (0 if path.adds_blocks or curves.places("rank_sensitive") else 1)


def _growth_in_training(readings: Sequence[Reading], uses: list[RecordedUse]) -> Kind:
    """An inner layer of a fixed size may start at full size, unless growth begins there."""
    first = [use for use in uses if readings and layer_of(use.name) == readings[0].name]
    is_inner = any(use.is_inner and use.output_growth > -HALFWAY for use in first)
    return kinds.INNER_GROWS if is_inner else kinds.GROWS_IN_TRAINING
