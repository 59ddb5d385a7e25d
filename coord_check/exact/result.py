"""What a finished wide run amounts to, as a record from which it can be judged."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..schema.quantities import RULE
from ..schema.twin import Pair, Status, TwinResult, TwinStep, TwinUse, exponent
from ..tolerances import RESOLUTION, ROUNDING
from .uses import PlannedUse, without_choice
from .wide import Wide

_SETTINGS = ("lr", "built_lr", "weight_decay", "l2_decay", "eps", *RULE)


def result_of(wide: Wide, widths: Pair) -> TwinResult:
    narrow = wide.narrow
    result = TwinResult(
        widths=widths,
        obstacle=wide.departure if wide.saturates else wide.obstacle or wide.departure,
        model_class=narrow.model_class,
        optimizer_classes=tuple(narrow.optimizer_classes),
    )
    if wide.obstacle and not (wide.has_stepped and wide.faults):
        return result  # What a first step has shown stands, if it is a fault.
    sizes = wide.twin.graph.sizes
    return replace(
        result,
        uses=tuple(_use(wide, planned) for planned in wide.repairs.uses),
        scales=tuple(wide.repairs.unowned),
        outputs={
            name: (own, sizes[name]) for name, own in narrow.real.sizes.items() if name in sizes
        },
    )


def _use(wide: Wide, planned: PlannedUse) -> TwinUse:
    name, twin, narrow = planned.parameter, wide.twin, wide.narrow
    scale, drawn = wide.scales.get(name, 0.0), twin.drawn.get(name)
    init = planned.init if drawn else None
    if drawn and (name in narrow.biases or (name in wide.suspects and not init)):
        init = twin.init_error(name, scale)  # Its twin was not given this size.
    # A twin's scale is for the axis that its first use sums over. A tied readout sums over another.
    unseen_sum = planned.use.fan_in - twin.first_use[name].use.fan_in
    smaller_part = drawn.smaller_part if drawn else 0.0
    return TwinUse(
        use=replace(planned.use, is_added=planned.use.is_added or name in narrow.biases),
        init=init,
        multiplier=planned.repaired - scale - unseen_sum,
        repaired=planned.repaired,
        spectral=twin.spectral.get(name),
        smaller_part=smaller_part,
        uncopied=twin.uncopied.get(name, 0.0),
        is_magnified=bool(twin.restoring) if smaller_part else name in twin.magnified,
        is_nonlinear=name in twin.graph.nonlinear,
        own_decay=wide.tensors[name].own_decay,
        steps=tuple(_steps(wide, name)),
        status=_status(wide, name),
    )


def _steps(wide: Wide, name: str) -> Iterator[TwinStep]:
    record = wide.tensors[name]
    for t, error in _errors(wide, name).items():
        theirs, own = (
            s.get(name, {}) for s in (wide.narrow.steps[t - 1].settings, wide.settings[t - 1])
        )
        yield TwinStep(
            t=t,
            error=error,
            epsilon=record.epsilon.get(t, 0.0),
            epsilon_share=record.epsilon_share.get(t, 0.0),
            clipping=record.clipping.get(t, 0.0),
            settings={
                key: (theirs[key], own[key]) for key in _SETTINGS if key in theirs and key in own
            },
        )


def _errors(wide: Wide, name: str) -> dict[int, float]:
    """A step too small for fp32 to resolve follows from its gradient, by the optimizer's rule."""
    record = wide.tensors[name]
    if record.noise and name in wide.narrow.biases and any(wide.narrow.real.dropout.values()):
        return record.errors or _by_lr(wide, name)
    if record.errors or not (record.is_too_small and record.clipping):
        return record.errors
    moving = (t for t in record.clipping if wide.settings[t - 1][name].get("lr"))
    t, copies = min(moving, default=min(record.clipping)), wide.twin.copies[name]
    theirs, own = wide.narrow.steps[t - 1].settings[name], wide.settings[t - 1][name]
    before, after = wide.narrow.values[t - 1][name], wide.narrow.values[t][name]
    is_in_fp32 = 0 < (after - before).norm() <= RESOLUTION * ROUNDING * before.norm()
    is_known = "entrywise" in own and not own["weight_power"] and own.get("lr") and theirs.get("lr")
    if not (is_in_fp32 and is_known and any(other.errors for other in wide.tensors.values())):
        return {}
    scale = wide.scales[name]
    gradient = record.clipping[t] - scale - exponent(copies.sharers, 1.0, wide.k)
    lr = exponent(own["lr"] * copies.growth(copies.summed), theirs["lr"], wide.k)
    return {t: lr + own["gradient_power"] * gradient - scale}


def _by_lr(wide: Wide, name: str) -> dict[int, float]:
    """Dropout, which a twin lacks, may give a gradient to a bias that a norm would else remove."""
    for t, (step, settings) in enumerate(zip(wide.narrow.steps, wide.settings, strict=False), 1):
        theirs, own = step.settings.get(name, {}), settings.get(name, {})
        is_like_adam = "entrywise" in own and not (own["gradient_power"] or own["weight_power"])
        if is_like_adam and own.get("lr") and theirs.get("lr"):
            return {t: exponent(own["lr"], theirs["lr"], wide.k)}
    return {}


def _status(wide: Wide, name: str) -> Status | None:
    record = wide.tensors[name]
    settings = [step.settings[name] for step in wide.narrow.steps if name in step.settings]
    reasons = {
        Status.STALLED: record.is_stalled,
        Status.RANK_SENSITIVE: any("rank_sensitive" in own for own in settings),
        Status.MISMATCH: record.is_unlike,
        Status.FEW_ENTRIES: name in wide.twin.doubtful,
        None: bool(_errors(wide, name)),
        Status.NOISE: bool(record.noise),
        Status.TOO_SMALL: record.is_too_small,
        Status.FROZEN: name not in wide.narrow.trainable,
        Status.UNUSED: not record.has_gradient,
        Status.NO_OPTIMIZER: not settings,
        Status.NO_LR: not any(own.get("lr") for own in settings),
    }
    status = next((status for status, holds in reasons.items() if holds), Status.LATE)
    is_constant = status is Status.LATE and name in without_choice(wide.twin.graph)
    return Status.NOISE if is_constant else status
