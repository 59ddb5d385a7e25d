"""The evidence of the schedule: whether learning rates keep the ratios that they start with."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..fitting.curves import Curve, Curves
from ..fitting.fit import Fit
from ..schema.supplement import Schedule, Track
from ..schema.twin import Pair, exponent
from ..tolerances import BEND, NEAR, SAME
from . import kinds
from .observations import Evidence, Observation, observed
from .readings import Reading
from .residuals import Residual, Rule, plain_error

_IDLE = (kinds.FROZEN, kinds.UNUSED, kinds.ZERO_LR, kinds.NOT_IN_OPTIMIZER)


def recorded_schedule(curves: Curves) -> Schedule:
    """As far as the recorded steps show it."""
    tracks = []
    for place in curves.places("lr"):
        series = {t: np.nan_to_num(lr.values[0]) for t, lr in curves.series("lr", place).items()}
        lrs = [(series[t][0], series[t][-1]) if t in series else (0.0, 0.0) for t in curves.steps]
        tracks.append(Track(names=(place[0],), lrs=tuple(lrs)))
    sizes = curves.sizes[0], curves.sizes[-1]
    return Schedule(sizes=sizes, steps=tuple(curves.steps), tracks=tuple(tracks))


def with_schedule(evidence: Evidence, schedule: Schedule) -> Evidence:
    """Add the departures of the schedule, and judge the tensors that start to train late."""
    if schedule.sizes[0] == schedule.sizes[1]:
        return evidence
    idle = {name for own in evidence.observations if own.kind in _IDLE for name in own.names}
    late = {n: track for track in schedule.tracks for n in track.names if track.start and n in idle}
    found = [
        replace(own, names=tuple(name for name in own.names if name not in late))
        if own.kind in _IDLE
        else own
        for own in evidence.observations
    ]
    found = [own for own in found if own.names or own.kind not in _IDLE]
    residuals = [
        _starting_late(own, late[own.use.name], schedule) if own.use.name in late else own
        for own in evidence.residuals
    ]
    if unjudged := late.keys() - {own.use.name for own in residuals if own.step is not None}:
        found.append(observed(kinds.STARTS_LATE, names=sorted(unjudged)))
    found += [replace(own, is_exact=evidence.is_exact) for own in _departures(schedule)]
    return replace(evidence, residuals=residuals, observations=found)


def bends(curves: Curves) -> list[Observation]:
    """Settings that follow no one power of width, between the twin's two."""
    chosen = curves.of("lr", "attention_scale")
    share = np.log(curves.sizes / curves.sizes[0]) / np.log(curves.sizes[-1] / curves.sizes[0])
    with np.errstate(all="ignore"):
        logs = np.log(curves.values[chosen, 0])
        off = logs - logs[:, :1] * (1 - share) - logs[:, -1:] * share
    off = np.nan_to_num(off, posinf=0, neginf=0)
    names = curves.table["module"][chosen][np.abs(off).max(1) > np.log(BEND)]
    if names.empty:
        return []
    curve, size = np.unravel_index(np.abs(off).argmax(), off.shape)
    words = {"width": curves.sizes[size], "factor": np.exp(off[curve, size])}
    return [replace(observed(kinds.SETTING_BENDS, (), names, (), **words), is_exact=True)]


def _reading(schedule: Schedule, name: str, quantity: str, t: int, values: Pair) -> Reading:
    power = exponent(values[1], values[0], schedule.sizes[1] / schedule.sizes[0])
    curve = Curve(np.array(schedule.sizes), np.array([values]))
    return Reading(name, quantity, t, Fit(power, power, power), -SAME, SAME, curve)


def _starting_late(own: Residual, track: Track, schedule: Schedule) -> Residual:
    """No update was measured, but an entrywise optimizer's follows from its learning rate."""
    rule, t = Rule.of(track.rule), track.start or 0
    narrow, wide = track.lrs[schedule.steps.index(t)]
    if not rule.is_entrywise or rule.weight_power or not wide:
        return own
    k = schedule.sizes[1] / schedule.sizes[0]
    usual = own.usual_lr(rule.gradient_power, own.multiplier)
    evidence = _reading(schedule, own.use.name, "rate_gain", t, (narrow, wide / k**usual))
    step = plain_error(own.use, evidence.fit.exponent)
    return replace(own, rule=rule, lr=exponent(wide, narrow, k), step=step, step_evidence=evidence)


def _departures(schedule: Schedule) -> Iterator[Observation]:
    """A departure matters once it is a fair share of the largest learning rate that was meant."""
    large: list[Reading] = []
    slight: list[Reading] = []
    for track in schedule.tracks:
        lrs = np.array(track.lrs).reshape(-1, 2)
        steps, (narrow, wide) = np.array(schedule.steps), lrs.T
        is_training = (lrs > 0).all(1)
        if not is_training.any():
            continue
        first = is_training.argmax()
        meant = narrow * wide[first] / narrow[first]
        powers = np.log(wide[is_training] / meant[is_training])
        powers /= np.log(schedule.sizes[1] / schedule.sizes[0])
        departs = np.flatnonzero(is_training)[np.abs(powers) > SAME]
        matters = departs[np.abs(wide - meant)[departs] > NEAR * meant.max()]
        if len(departs):
            at = matters[0] if len(matters) else departs[-1]
            values, t = (1.0, float(wide[at] / meant[at])), int(steps[at])
            readings = [_reading(schedule, name, "lr", t, values) for name in track.names]
            (large if len(matters) else slight).extend(readings)
    for kind, readings in ((kinds.SCHEDULE_DEPARTS, large), (kinds.SCHEDULE_FLOOR, slight)):
        if readings:
            readings.sort(key=lambda reading: reading.t)
            yield observed(kind, readings, t=readings[0].t)
