"""Whether the runs can support a verdict at all."""

from __future__ import annotations

import math

import numpy as np

from ...._base.axes import EXPERTS, WIDTH
from ...fitting.curves import Curves
from ...fitting.fit import Array, Fit
from ...schema.path import Path
from ...tolerances import BLOW_UP, LEAST_MOVEMENT, LEAST_SIZES, LEAST_SPAN, WHOLE_POWER
from .. import kinds
from ..observations import Observation, observed
from ..readings import Reading
from .uses import RecordedUse


def size_obstacle(curves: Curves, uses: list[RecordedUse], path: Path) -> Observation | None:
    """The sizes must span a range, and the models differ in step with their labels."""
    sizes, counts = curves.sizes, curves.values[curves.of("size")]
    if len(sizes) < LEAST_SIZES or sizes[-1] < LEAST_SPAN * sizes[0]:
        better = _listed(sizes[0] * 2.0 ** np.arange(4))
        return observed(kinds.SHORT_LADDER, sizes=_listed(sizes), better=better)
    if len(counts):
        is_same = np.diff(np.nansum(counts, axis=0).max(0)) <= 0
    else:
        outputs = np.nan_to_num(curves.values[curves.of("activation")], nan=-1)
        is_same = (outputs[..., 1:] == outputs[..., :-1]).all((0, 1))
        # A log that is rounded to a few digits repeats itself by chance.
        is_same &= not np.allclose(outputs, outputs.round(3), rtol=1e-9, atol=0)
    if is_same.any():
        smaller, larger = sizes[is_same.argmax() :][:2]
        return observed(kinds.SAME_SHAPES, smaller=smaller, larger=larger)
    growth = max((max(own.use.fan_in, own.use.fan_out) for own in uses), default=1.0)
    if path.is_joint:
        growth = path.power(WIDTH)
    elif path.axis is EXPERTS and uses and not path.experts:
        return observed(kinds.NO_EXPERTS)
    is_diluted = (path.axis is WIDTH or WIDTH in path.sizes) and growth < WHOLE_POWER
    return observed(kinds.MISLABELLED_WIDTHS, growth=growth) if is_diluted else None


def _listed(sizes: Array) -> str:
    return ", ".join(f"{size:g}" for size in sizes)


def activations_moved(curves: Curves) -> bool:
    for place in curves.places("activation"):
        first, *later = curves.series("activation", place).values()
        if any((np.abs((curve / first).values - 1) > LEAST_MOVEMENT).any() for curve in later):
            return True
    return False


class Divergence:
    """Which runs produced NaN or infinity, as an ``observation`` if any did."""

    def __init__(self, curves: Curves) -> None:
        table, broken = curves.table, np.isinf(curves.values)
        # Masked logits hold infinities from the start, in every run, and do no harm.
        at_start = (table["t"] == curves.steps[0]).to_numpy()
        always = (broken | np.isnan(curves.values)).all((1, 2)) & at_start & curves.of("activation")
        ends_finite = not broken[curves.of("activation", "loss") & at_start][-1:].any()
        self.masks = tuple(table["module"][always]) if ends_finite else ()
        watched = curves.of("activation", "update", "gradient") & ~table["module"].isin(self.masks)
        broken &= (watched.to_numpy() | curves.of("loss"))[:, None, None]
        runs = blown_up = broken.any(0)
        if losses := list(curves.series("loss", ("", 0)).values()):
            blown_up = runs | (losses[-1].values > BLOW_UP * np.maximum(losses[0].values, 1))
        sizes = np.asarray(runs.any(0))
        is_lost = np.asarray(runs | np.isnan(curves.values).all(0))
        self.observation = None
        if blown_up.any(0).all():
            kind, sizes = kinds.ALL_DIVERGED, np.ones_like(sizes)
        elif is_lost[:, -1].all() and not sizes[0] and (sizes[1:] >= sizes[:-1]).all():
            kind = kinds.DIVERGED_WHEN_LARGE
        else:
            kind = kinds.DIVERGED
        if sizes.any():
            first = table[broken.any((1, 2))].sort_values("t", kind="stable").head(1)
            no_fit = Fit(math.nan, math.nan, math.nan)
            where = [Reading(n, q, t, no_fit) for q, n, _, t in first.itertuples(index=False)]
            self.observation = observed(kind, where, sizes=_listed(curves.sizes[sizes]))
