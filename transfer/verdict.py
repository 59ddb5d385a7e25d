"""From the losses of a grid to each size's optimum, its drift, and a verdict."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._base.versions import versions
from ..coord_check import Finding, Verdict
from ..coord_check.fitting.fit import Array
from . import power_law
from .grid import RUN_AXES, Scale, is_number, spell, spell_sizes
from .loss_curves import (
    Estimate,
    LossCurve,
    drift,
    estimate,
    least_difference,
    plain_cost,
    quantile,
    wrecks,
)
from .loss_table import LEAST_VALUES, NEEDS, LossTable, curves_of
from .report import Optimum, Prediction, SweepReport, Transfer
from .run_table import Source, read_runs

TOLERANCE = 0.5
"""The drift that passes, provided that twice as much is ruled out."""
_SLIGHT_REVERSAL = 0.1
LEAST_SPAN = 4
"""Over a shorter range of sizes, even SP's optimum may move by less than the tolerance."""


def judge(
    frame: Source,
    *,
    base: float | None = None,
    tolerance: float = TOLERANCE,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, Any] | None = None,
) -> SweepReport:
    """Judge the losses of any sweep, whoever trained it.

    Args:
        frame: A DataFrame, a CSV or JSON Lines, with ``loss``, the swept value, and the size:
            ``width``, ``depth``, ``batch_size`` or ``tokens``. It may have ``parametrization``
            and ``seed``. In a DataFrame, an infinite loss is a run that diverged, and NaN is a
            run that is missing.
        base: The size at which one would tune; by default the smallest.
        tolerance: The drift, in octaves, that still counts as staying put.
        columns: By our name for a column, the table's own, as in ``{"loss": "val/loss"}``.
        where: Keep only the rows that have these values.
    """
    require_tolerance(tolerance)
    table = LossTable.of(read_runs(frame, NEEDS, columns, where))
    axis, key = table.axis, table.key
    scale = Scale.of(key, table.data[key].unique().tolist())
    used = table.judged(scale)
    judged = [
        _Parametrization(
            str(name), curves_of(runs, axis, key, scale), scale, axis, key, base, tolerance
        )
        for name, runs in used.groupby("parametrization", sort=False)
    ]
    transfers = {one.name: one.transfer() for one in judged}
    return SweepReport(
        transfers=transfers,
        data=table.data,
        judged=used,
        key=key,
        axis=axis,
        tolerance=tolerance,
        warnings=[*table.warnings(used), *_warnings(judged[0], *transfers.values())],
        versions=dict(versions()),
    )


def require_tolerance(tolerance: float) -> None:
    if not is_number(tolerance) or not 0 < tolerance < math.inf:
        raise ValueError(f"`tolerance` must be a number above 0, not {tolerance!r}.")


@dataclass
class _Parametrization:
    """The curves of one parametrization, from the smallest size to the largest."""

    name: str
    curves: dict[float, LossCurve]
    scale: Scale
    axis: str
    key: str
    base: Any
    tolerance: float

    def __post_init__(self) -> None:
        self.has_order = self.scale.unit != "choices"
        most = max(len(curve.positions) for curve in self.curves.values())
        needed = min(most, LEAST_VALUES if self.has_order else 2)
        # Too few values to show an optimum, as where one run confirms the largest size.
        self.spots = {size: c for size, c in self.curves.items() if len(c.positions) < needed}
        self.curves = {size: c for size, c in self.curves.items() if size not in self.spots}
        self.base = min(self.curves) if self.base is None else self.base
        if self.base not in self.curves:
            raise ValueError(f"`base` must be one of {list(self.curves)}, not {self.base}.")

    @cached_property
    def estimates(self) -> dict[float, Estimate]:
        curves = list(self.curves.values())
        if self.has_order:
            return dict(zip(self.curves, estimate(curves), strict=True))
        return {size: Estimate(c.positions[c.best], 0, 0) for size, c in self.curves.items()}

    @cached_property
    def drift(self) -> tuple[float, float, float]:
        known = [curve for curve in self.curves.values() if not curve.is_flat]
        return drift(known) if self.has_order and len(known) > 1 else (math.nan,) * 3

    def transfer(self) -> Transfer:
        obstacles = [*self._obstacles(), *self._spoilt_spots()]
        if self.has_order:
            # An optimum on the grid's edge is a bound, which shows a drift only if that costs.
            fault = self._drifted() if not obstacles or self._is_costly() else None
            fault = fault or self._wrecked()
            findings = [fault, *obstacles] if fault else obstacles or list(self._uncertain())
            is_fault = fault is not None
        else:
            findings = obstacles or list(self._rank())
            is_fault = bool(findings) and findings[0].kind == "optimum-drifts"
        if not is_fault and max(self.curves) < LEAST_SPAN * min(self.curves):
            findings.append(self._short_range())
        return Transfer(
            name=self.name,
            verdict="fail" if is_fault else "inconclusive" if findings else "pass",
            findings=findings,
            base=self.base,
            optima=[self._optimum(size) for size in self.curves],
            drift=self.drift[0],
            drift_interval=self.drift[1:],
            wider_is_better=self._larger_is_better(),
            **self._power_law(),
        )

    def worse_than_smaller(self) -> list[float]:
        """The sizes that lose to a smaller one at the transferred value, beyond noise."""
        place = self.estimates[self.base].position
        losses = {
            size: np.array([one.at(place) for one in curve.seeds])
            for size, curve in self.curves.items()
        }
        gap = least_difference(list(self.curves.values())) if self.has_order else 0.0
        pairs = itertools.combinations(losses, 2)
        return sorted({big for small, big in pairs if _is_worse(losses[big], losses[small], gap)})

    def _larger_is_better(self) -> bool:
        """The loss falls with size. Noise excuses a rise only if it is slight beside that fall."""
        place = self.estimates[self.base].position
        losses = np.array([curve.at(place) for curve in self.curves.values()])
        if not np.isfinite(losses).all() or self.worse_than_smaller():
            return False
        rise = (losses - np.minimum.accumulate(losses)).max()
        return bool(rise < _SLIGHT_REVERSAL * (losses[0] - losses[-1]))

    def _power_law(self) -> dict[str, Any]:
        """An optimum on the grid's edge is only a bound, and is left out."""
        curves = {size: c for size, c in self.curves.items() if not c.edge and not c.is_flat}
        if self.scale.unit != "octaves" or len(curves) < 2:
            return {}
        optima = dict(zip(curves, estimate(list(curves.values()), relative=True), strict=True))
        slope, margin = power_law.exponent(optima)
        can_hold_out = len(curves) > 2 and max(self.curves) in curves
        return {
            "exponent": slope,
            "exponent_interval": (slope - margin, slope + margin),
            "held_out": self._held_out(optima) if can_hold_out else None,
        }

    def _held_out(self, optima: dict[float, Estimate]) -> Prediction:
        *others, (size, measured) = optima.items()
        place, margin = power_law.predict(dict(others), size)
        error, margin = measured.position - place, math.hypot(margin, measured.margin)
        curve = self.curves[size]
        return Prediction(
            size=size,
            value=self.scale.value_at(place),
            error=error,
            error_interval=(error - margin, error + margin),
            cost=float(np.maximum(curve.at(place) - curve.at(measured.position), 0)),
            verdict=self._weigh(abs(error), abs(error) - margin, abs(error) + margin),
        )

    def _weigh(self, distance: float, least: float, most: float) -> Verdict:
        if least > self.tolerance:
            return "fail"
        is_unsure = distance > self.tolerance or most > 2 * self.tolerance
        return "inconclusive" if is_unsure else "pass"

    def _optimum(self, size: float) -> Optimum:
        curve, found, at = self.curves[size], self.estimates[size], self.scale.value_at
        loss = curve.at(found.position)
        interval = at(found.position - found.below), at(found.position + found.above)
        return Optimum(
            size=size,
            value=at(found.position) if loss < math.inf else None,
            interval=interval if self.has_order and loss < math.inf else None,
            loss=loss,
            transferred_loss=float(np.maximum(curve.at(self.estimates[self.base].position), loss)),
            edge=curve.edge if self.has_order else "",
        )

    def _obstacles(self) -> Iterator[Finding]:
        curves = self.curves.items()
        if lost := [size for size, curve in curves if math.isinf(curve.mean.min())]:
            yield Finding(
                kind="all-diverged",
                summary=f"At {self.listed(lost)}, runs diverged at every {self.key}.",
                advice="Try lower learning rates, a warm-up or clipping, and see training.png.",
            )
        if flat := [size for size, curve in curves if curve.is_flat and size not in lost]:
            yield Finding(
                kind="no-effect",
                summary=f"At {self.listed(flat)}, every {self.key} gives the same loss.",
                advice="See that the value reaches the training, and that the model has gradients.",
            )
        if self.has_order:
            for edge in ("low", "high"):
                if sizes := [size for size, c in curves if c.edge == edge and size not in lost]:
                    yield Finding(
                        kind="optimum-on-edge",
                        summary=f"At {self.listed(sizes)}, the {edge}est {self.key} tried is "
                        "the best.",
                        advice=f"Add {edge}er values. The runs that are stored are used again.",
                    )

    def _spoilt_spots(self) -> Iterator[Finding]:
        """A larger size's few runs speak against a pass if they do worse at the value to use."""
        size = max(self.curves)
        largest, place = self.curves[size], self.estimates[size].position
        noise = least_difference(list(self.curves.values())) if self.has_order else 0.0
        for spot, curve in self.spots.items():
            near = np.abs(curve.positions - place) <= self.tolerance
            excess = curve.mean[near] - [largest.at(x) for x in curve.positions[near]]
            is_worse = np.isinf(curve.mean[near]).any() or (
                self.axis not in RUN_AXES and (excess > max(noise, 3 * largest.noise)).any()
            )
            if spot > size and is_worse:
                yield Finding(
                    kind="larger-is-worse",
                    summary=f"Near the best {self.key} of {self.listed([size])}, "
                    f"{self.listed([spot])} does worse.",
                    advice=f"Run {LEAST_VALUES} values or more there, to find its own optimum.",
                )

    @property
    def _measured(self) -> str:
        found, low, high = self.drift
        bounds = f"{low:.2f} to {high:.2f}" if high < math.inf else f"at least {low:.2f}"
        return f"The best {self.key} moves by {found:.2f} {self.scale.unit} ({bounds})"

    def _drifted(self) -> Finding | None:
        if not self.drift[1] > self.tolerance:
            return None
        known = {size: self.estimates[size] for size, c in self.curves.items() if not c.is_flat}
        slope = np.polyfit(np.log2(list(known)), [one.position for one in known.values()], 1)[0]
        return self._fault(
            f"{self._measured}, or {slope:+.2f} for each doubling of the {self.axis}. "
            f"The tolerance is {self.tolerance:g}."
        )

    def _is_costly(self) -> bool:
        known = [curve for curve in self.curves.values() if not curve.is_flat]
        return any(plain_cost(self.curves[self.base], curve, known) for curve in known)

    def _wrecked(self) -> Finding | None:
        base, curves = self.curves[self.base], list(self.curves.values())
        place = base.positions[base.best]
        for size, curve in reversed(self.curves.items()):
            # Rounded, since a grid of decimals is only near to whole octaves.
            distance = round(abs(curve.positions[curve.best] - place), 1)
            is_far = size > self.base and distance >= 2 * self.tolerance
            if is_far and not base.is_flat and not curve.is_flat and wrecks(base, curve, curves):
                best = self.scale.value_at(curve.positions[curve.best])
                return self._fault(
                    f"{self.key}={spell(self.scale.value_at(place))} is best at "
                    f"{self.listed([self.base])}. At {self.listed([size])} it gives a loss of "
                    f"{spell(curve.at(place))}, against {spell(curve.mean.min())} at {spell(best)}."
                )
        return None

    def _fault(self, summary: str) -> Finding:
        return Finding(
            kind="optimum-drifts",
            summary=summary,
            advice=f"Try another rule, or scale the {self.key} by the fitted exponent as well."
            if self.axis in RUN_AXES
            else "Run a coordinate check, which names any tensor that scales wrongly. If it "
            f"passes, start from a larger base {self.axis}, and look at the weight decay.",
        )

    def _uncertain(self) -> Iterator[Finding]:
        if self._weigh(*self.drift) == "inconclusive":
            is_coarse = any(curve.bracket is None for curve in self.curves.values())
            yield Finding(
                kind="uncertain-drift",
                summary=f"{self._measured}. A pass needs at most {self.tolerance:g}, with more "
                f"than {2 * self.tolerance:g} ruled out.",
                advice="An optimum lies next to a much higher loss: add values between the two."
                if is_coarse
                else "Add seeds, or values near the optimum. Longer runs are less noisy too.",
            )

    def _rank(self) -> Iterator[Finding]:
        """For choices: whether the base size's best is the best everywhere."""
        place = self.estimates[self.base].position
        moved = [size for size, one in self.estimates.items() if one.position != place]
        beaten = []
        for size in moved:
            seeds, best = self.curves[size].seeds, self.estimates[size].position
            losses = np.array([[one.at(place), one.at(best)] for one in seeds])
            if _is_worse(losses[:, 0], losses[:, 1], math.inf):
                beaten.append(size)
        choice = f"{self.key}={spell(self.scale.value_at(place))} is best at {self.base:g}"
        if beaten:
            yield Finding(
                kind="optimum-drifts",
                summary=f"{choice}, but is beaten at {self.listed(beaten)}.",
                advice=f"Choose it at a larger {self.axis}.",
            )
        elif moved:
            yield Finding(
                kind="uncertain-drift",
                summary=f"{choice}, but not at {self.listed(moved)}, which may be noise.",
                advice="Add seeds.",
            )

    def _short_range(self) -> Finding:
        return Finding(
            kind="short-ladder",
            summary=f"The sizes span less than a factor of {LEAST_SPAN}, too little to tell "
            "an optimum that stays from one that moves.",
            advice=f"Add {self.listed([LEAST_SPAN * min(self.curves)])} or more.",
        )

    def listed(self, sizes: list[float]) -> str:
        return spell_sizes(self.axis, sizes)


def _is_worse(losses: Array, others: Array, gap: float) -> bool:
    """A paired test over the seeds. With one seed, the difference must exceed ``gap``."""
    if not np.isfinite(losses).all() or not np.isfinite(others).all():
        return bool(np.isinf(losses).any())
    if len(losses) < 2 or len(losses) != len(others):
        return bool(losses.mean() > others.mean() + gap)
    gaps = losses - others
    return bool(gaps.mean() > quantile(len(gaps) - 1) * gaps.std(ddof=1) / math.sqrt(len(gaps)))


def _warnings(one: _Parametrization, subject: Transfer, *controls: Transfer) -> Iterator[Finding]:
    if one.spots:
        yield Finding(
            kind="few-values",
            summary=f"At {one.listed(list(one.spots))}, too few values of {one.key} were run to "
            "show an optimum. The verdict does not reach there.",
            advice=f"Run {LEAST_VALUES} values or more to include a size.",
        )
    if any(len(curve.losses) < 2 for curve in one.curves.values()):
        yield Finding(
            kind="one-seed",
            summary="With one seed, the intervals rest on how smooth each curve is.",
            advice="Add seeds before a costly run. The runs that are stored are used again.",
        )
    if (
        subject.verdict == "pass"
        and one.axis not in RUN_AXES
        and (worse := one.worse_than_smaller())
    ):
        yield Finding(
            kind="larger-is-worse",
            summary=f"At the transferred {one.key}, a smaller model beats {one.listed(worse)}.",
            advice="Short runs and little data cause that, and so does a fault in the scaling. "
            "Train for longer, and run a coordinate check.",
        )
    for control in controls:
        if subject.verdict == control.verdict == "pass":
            yield Finding(
                kind="control-stays-put",
                summary=f"The optimum of {control.title} stays put too, so this sweep does not "
                "tell the two apart.",
                advice="A longer range of sizes would.",
            )
