"""Whether the runs can support a verdict at all."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..._base.names import module_of
from ..fitting.curves import Curves
from ..fitting.fit import Array
from ..report import Finding
from .readings import finding
from .tolerances import WHOLE_POWER
from .uses import Use

_BLOW_UP = 1000
_LEAST_MOVEMENT = 0.01


def size_obstacle(curves: Curves, uses: list[Use]) -> Finding | None:
    """The sizes must span a range, and the models differ in step with their labels."""
    sizes, axis, counts = curves.sizes, curves.axis, curves.values[curves.of("size")]
    if len(sizes) < 3 or sizes[-1] < 4 * sizes[0]:
        better = _listed(sizes[0] * 2.0 ** np.arange(4))
        return finding("short-ladder", axis=axis, sizes=_listed(sizes), better=better)
    if len(counts):
        is_same = np.diff(np.nansum(counts, axis=0).max(0)) <= 0
    else:
        outputs = np.nan_to_num(curves.values[curves.of("activation")], nan=-1)
        is_same = (outputs[..., 1:] == outputs[..., :-1]).all((0, 1))
        # A log that is rounded to a few digits repeats itself by chance.
        is_same &= not np.allclose(outputs, outputs.round(3), rtol=1e-9, atol=0)
    if is_same.any():
        smaller, larger = sizes[is_same.argmax() :][:2]
        return finding("same-shapes", axis=axis, smaller=smaller, larger=larger)
    growth = max((max(use.fan_in, use.fan_out) for use in uses), default=1.0)
    is_diluted = axis == "width" and growth < WHOLE_POWER
    return finding("mislabelled-widths", growth=growth) if is_diluted else None


def _listed(sizes: Array) -> str:
    return ", ".join(f"{size:g}" for size in sizes)


def activations_moved(curves: Curves) -> bool:
    for place in curves.places("activation"):
        first, *later = curves.series("activation", place).values()
        if any((np.abs((curve / first).values - 1) > _LEAST_MOVEMENT).any() for curve in later):
            return True
    return False


class Divergence:
    """Which runs produced NaN or infinity, as a ``finding`` if any did."""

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
            blown_up = runs | (losses[-1].values > _BLOW_UP * np.maximum(losses[0].values, 1))
        self.everywhere = bool(blown_up.any(0).all())
        sizes = np.asarray(runs.any(0))
        is_lost = np.asarray(runs | np.isnan(curves.values).all(0))
        self.comes_with_size = bool(
            is_lost[:, -1].all() and not sizes[0] and (sizes[1:] >= sizes[:-1]).all()
        )
        self.finding = None
        if self.everywhere or runs.any():
            first = table[broken.any((1, 2))].sort_values("t", kind="stable").head(1)
            key = "diverged/large" if self.comes_with_size and not self.everywhere else "diverged"
            where = _listed(curves.sizes if self.everywhere else curves.sizes[sizes])
            found = finding(
                key, names=map(module_of, first["module"]), axis=curves.axis, sizes=where
            )
            t, quantity = (
                next(iter(first["t"].tolist()), None),
                next(iter(first["quantity"]), "loss"),
            )
            self.finding = replace(found, quantity=quantity, t=t)
