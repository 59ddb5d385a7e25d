"""The statistical diagnosis along width: from fitted curves to residuals.

Measurements decide whether anything is wrong. But one fault disturbs many of them, so where the
optimizer's rule is known, a step's residual is then taken from its recorded learning rate.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import median

import numpy as np

from ...._base.roles import Role
from ...fitting.curves import Curve, Curves
from ...tolerances import (
    ALIGNMENT,
    BF16_ROUNDING,
    FELT,
    GROWTH,
    HALFWAY,
    NEAR,
    ROUNDING,
    SAME,
    SWAMPING,
    VANISHING,
    WHOLE_POWER,
)
from .. import kinds
from ..kinds import Kind
from ..observations import Evidence, Observation, by_kind, observed, out_of_tolerance
from ..readings import Reading, names_of, read
from ..residuals import Residual, ScaleResidual, simplest
from .rank import full_rank_readings, lacks_rank
from .uses import RecordedUse


@dataclass
class _Layer:
    """A use with its readings."""

    use: RecordedUse
    multiplier: float
    """All its scalars: on its input, on its weight and on its output."""
    drift: float
    """The exponent of its input's size, apart from its own multipliers."""
    init: Reading | None
    is_disturbed: bool
    """An earlier init is wrong, so the size of the input says nothing about this layer."""
    steps: list[Reading] = field(default_factory=list)
    obstacle: Kind | None = None
    """Why its steps cannot be judged."""

    @property
    def step(self) -> Reading | None:
        return min(self.steps, key=lambda reading: not reading.is_out, default=None)


def width_evidence(curves: Curves, uses: list[RecordedUse], judged: list[RecordedUse]) -> Evidence:
    layers = list(_layers(uses, judged))
    biases: list[Reading] = []
    for layer in filter(_is_bias_behind_multiplier, layers):
        biases, layer.steps = [*biases, *layer.steps], []
    attentions = list(_attentions(curves, layers))
    logits = [attention.evidence for attention in attentions]
    steps, muted = [reading for layer in layers for reading in layer.steps], _muted(judged)
    readings = [*(layer.init for layer in layers if layer.init), *logits, *steps, *muted]
    residuals = _with_gains({layer.use: _residual(layer, layers) for layer in layers})
    if not any(reading.is_out for reading in readings):
        residuals = [
            replace(own, init=0.0, step=own.step and 0.0, epsilon=0.0) for own in residuals
        ]
    heads = [layer.init for layer in layers if layer.use.is_head and layer.init]
    small = (replace(reading, floor=-HALFWAY) for reading in heads if not reading.grows)
    found = _rounding(judged)
    found += by_kind((own.obstacle, own.use.name) for own in layers if own.obstacle)
    found += out_of_tolerance(kinds.BIAS_BEHIND_MULTIPLIER, biases)
    found += out_of_tolerance(kinds.READOUT_STARTS_SMALL, small)
    if unaligned := names_of(r for r in steps if r.floor < r.fit.exponent < VANISHING):
        found.append(observed(kinds.UNALIGNED, names=unaligned))
    return Evidence(
        residuals=residuals,
        scales=attentions,
        observations=found,
        unexplained=_unexplained(muted, steps, logits),
        readings=readings,
    )


def _unexplained(
    muted: list[Reading], steps: list[Reading], logits: list[Reading]
) -> list[Observation]:
    """The symptom that says most. Small models lag for many reasons that wide ones outgrow."""
    out = [reading for reading in steps if reading.is_out]
    lagging = [reading for reading in out if reading.vanishes and reading.is_backed]
    out = [reading for reading in out if reading not in lagging]
    return (
        out_of_tolerance(kinds.MUTED_LAYER, muted)
        or out_of_tolerance(kinds.UPDATE_SIZE, (own for own in out if own.grows == out[0].grows))
        or out_of_tolerance(kinds.ATTENTION_INPUTS, logits)
        or out_of_tolerance(kinds.UPDATE_LAGS, lagging)
    )


def _is_bias_behind_multiplier(layer: _Layer) -> bool:
    is_falling = layer.step is not None and layer.step.fit.exponent < 0
    return layer.use.use.is_added and layer.multiplier < -GROWTH and is_falling


def _rounding(judged: list[RecordedUse]) -> list[Observation]:
    """What half-precision weights lose of their steps, or may, where a step is below their ulp."""
    travels, small = [], []
    for use in (use for use in judged if use.is_in_half_precision and use.travel):
        lr, size = use.setting("lr") or use.curves.one, use.factor("init_rms")
        peak = use.curves.get("built_lr", (use.name, 0)) or lr
        if use.travel and (lr / peak).at_largest > SWAMPING:  # A warm-up's steps say nothing.
            travel = Curve(lr.sizes, np.maximum(use.travel.values, ROUNDING))
            travels.append(
                replace(read(use.name, "travel", use.t, travel, -SAME), ceiling=math.inf)
            )
        gradient = (use.setting("gradient") or use.curves.one) ** use.rule.gradient_power
        share = peak * gradient * use.factor("inner_multiplier") / size
        if use.init and share.at_largest < BF16_ROUNDING and share.exponent < -SAME:
            small.append(use.name)
    lost = out_of_tolerance(kinds.LOST_TO_ROUNDING, travels)
    return lost or by_kind((kinds.MAY_BE_ROUNDED, name) for name in small)


def _layers(uses: list[RecordedUse], judged: list[RecordedUse]) -> Iterator[_Layer]:
    is_disturbed = follows_bottleneck = is_fading = False
    is_starved = any(use.update.fit.high < VANISHING for use in judged)
    for use in uses:
        traced, size = use.input_multiplier, use.input
        if is_disturbed or is_fading or use.follows_fixed_output:
            size = use.curves.one.tilted(traced)
        is_traced = abs(traced) > SAME and abs(size.exponent - traced) < HALFWAY
        owns_input = use.is_head or (is_traced and not is_disturbed)
        size = size if is_traced else _as_far_as_called_for(use, size)
        init = _vector_init(use, is_starved) if use.role is Role.VECTOR else None
        if use.init and use.is_matrix and use.role is not Role.FIXED:
            init, owns_input = _matrix_init(use, use.init, size, owns_input)
        on_input = 0.0
        if owns_input:
            on_input = traced if is_traced else _unfollowed(use, size)
        layer = _Layer(
            use,
            multiplier=use.weight_multiplier + use.multiplier + on_input,
            drift=use.input.exponent - on_input,
            init=init,
            is_disturbed=is_disturbed or is_fading,
        )
        if use in judged and (at_full_rank := full_rank_readings(use, layer.drift)):
            layer.obstacle = kinds.RANK_SENSITIVE if lacks_rank(*at_full_rank) else None
            layer.steps = [] if layer.obstacle else list(at_full_rank)
        elif use in judged and use.is_rewritten:
            layer.obstacle = kinds.WEIGHTS_REWRITTEN
        elif use in judged:
            layer.steps = _step_readings(layer, follows_bottleneck)
        yield layer
        is_disturbed |= bool(init and init.is_out and not use.is_head)
        follows_bottleneck |= use.is_bottleneck and use.output_growth < -HALFWAY
        is_fading = _fades(use, is_fading)


def _as_far_as_called_for(use: RecordedUse, size: Curve) -> Curve:
    """An input's size that was only measured may excuse an init, but not accuse it."""
    if use.role is Role.READOUT or not (use.init and use.is_matrix):
        return size
    called_for = -use.init.exponent - use.use.fan_in / 2
    overshoots = size.exponent * called_for > 0 and abs(size.exponent) > abs(called_for)
    return use.curves.one.tilted(called_for) if overshoots else size


def _unfollowed(use: RecordedUse, size: Curve) -> float:
    """A multiplier on the input. No init calls for a head's, so there all seeds must agree."""
    power = round(2 * size.exponent) / 2
    agree = power - HALFWAY < size.fit.low and size.fit.high < power + HALFWAY
    return power if agree or not use.is_head else 0.0


def _fades(use: RecordedUse, did: bool) -> bool:
    """Whether features shrink with width because a bias that does makes up much of them."""
    if not (use.use.is_added and use.init):
        return did and use.output_growth < -SAME
    share = (use.factor("init_rms") / use.factor("layer_output")).values[:, 0]
    return did or bool((share > NEAR).any() and use.output_growth < -SAME)


def _vector_init(use: RecordedUse, is_starved: bool) -> Reading | None:
    """A bias may start small, and so may a gain, unless it starves the layers behind it."""
    reading = read(use.name, "init_rms", use.curves.steps[0], use.init or use.curves.one)
    is_gain = use.matrix is None and abs(use.output_growth - reading.fit.exponent) < GROWTH
    may_grow = reading.grows or reading.fit.exponent > HALFWAY
    return reading if may_grow or (reading.vanishes and is_gain and is_starved) else None


def _matrix_init(
    use: RecordedUse, init: Curve, size: Curve, owns_input: bool
) -> tuple[Reading, bool]:
    """What it does to the size of its input, and whether that size is a multiplier of its own."""
    # Features come to align with a readout, so its entries add up fully, not in quadrature.
    gain = init * use.factor("fan_in") ** (1 if use.is_head else 0.5)
    # Torch's RNNs divide even their first layer's weights by sqrt(width), which only delays it.
    is_rnn_input = not use.has("layer_input") and use.factor("fan_in").at_largest > 1
    floor = VANISHING
    if use.role is Role.READOUT or (use.role is Role.INPUT and is_rnn_input):
        floor, owns_input = -math.inf, owns_input or size.exponent < 0
    else:
        owns_input |= abs((gain * size).exponent) < abs(gain.exponent)
    gain = gain * size if owns_input else gain
    reading = read(use.name, "init_gain", use.curves.steps[0], gain, floor)
    # Without the size of the input, which varies by chance, nothing in it is measured.
    exact = gain.exponent
    if owns_input:
        exact += use.input_multiplier - size.exponent
    is_backed = exact < HALFWAY and (floor == -math.inf or exact > -HALFWAY)
    return replace(reading, is_backed=is_backed, is_at_init=True), owns_input


def _step_readings(layer: _Layer, follows_bottleneck: bool) -> list[Reading]:
    """The effective update as it will be in a wide model, and as measured."""
    use, floor = layer.use, VANISHING
    lr_gain = use.lr_gain(layer.multiplier)
    by_lr = read(use.name, "rate_gain", use.t, lr_gain, -HALFWAY) if lr_gain else None
    if use.later_alignment:  # Its measured update has yet to align, unlike the matrix's.
        return [by_lr] if by_lr else []
    if by_lr and by_lr.fit.high < -GROWTH:  # Is the update nearer to that, or to no fault?
        floor = max(by_lr.fit.high / 2, -HALFWAY)
    if use.epsilon_share > SWAMPING:  # The fall that has begun can only steepen.
        floor = max(floor, SAME - HALFWAY if use.epsilon_share > 1 else -HALFWAY)
    # Under SGD, a gradient that sums over width has random signs until features have moved.
    is_unaligned = use.rule.is_sgd and (
        use.role is Role.FIXED or use.is_inner or use.has_growing_head
    )
    start = use.input.exponent if use.has("layer_input") else use.output_growth
    start = layer.drift if use.follows_fixed_output else start
    # So has an input that starts half a power small, as behind a low-rank adapter's first matrix.
    if is_unaligned or (follows_bottleneck and round(2 * start) in (-1, -3)):
        floor -= ALIGNMENT
    update = use.update
    if use.role is Role.HIDDEN and not by_lr:  # No setting would tell its fault from its input's.
        update = update.tilted(-layer.drift)
    readings = [measured := read(use.name, "update", use.t, update, floor)]
    if use.aligned_update:
        aligned = read(use.name, "aligned_update", use.t, use.aligned_update, floor)
        if use.gradient_share is not use.curves.one:
            readings = [aligned]  # Much of what was measured is decay.
        elif not (aligned.is_out and measured.is_out):  # Alignment itself varies at small widths.
            floor = min(floor, VANISHING) - ALIGNMENT
            readings = [aligned, replace(measured, floor=floor, ceiling=GROWTH + ALIGNMENT)]
    # What holds the first update back can hide a learning rate that is too large.
    is_held_back = use.epsilon_share > NEAR or (use.rule.is_sgd and use.has_growing_head)
    is_held_back |= use.role is Role.FIXED and use.output_growth < -HALFWAY < use.multiplier
    is_hidden = is_held_back and not any(reading.grows for reading in readings)
    if by_lr and by_lr.grows and is_hidden:
        return [by_lr]
    is_backed = by_lr is not None and abs(by_lr.fit.exponent) <= GROWTH
    return [replace(reading, is_backed=is_backed) for reading in readings]


def _residual(layer: _Layer, layers: list[_Layer]) -> Residual:
    use, rule = layer.use, layer.use.rule
    init = simplest(layer.init.fit.exponent, SAME, GROWTH) if layer.init else None
    is_out = bool(layer.init and layer.init.is_out)
    step = _step_error(layer, layers, rule.weight_power * (init or 0) if is_out else 0.0)
    if init is not None and use.is_inner:  # It may start as a readout or a hidden layer.
        init += use.use.fan_in / 2
        is_multiplied = layer.multiplier and init * rule.leverage == step
        init = init if is_out or is_multiplied else None
    elif init is not None and init < -HALFWAY and not is_out:
        # Adam makes up for a small start. It is a fault under SGD, or as part of another fault.
        starves = any(
            other.use.rule.is_sgd and other.step and other.step.vanishes for other in layers
        )
        is_fault = (use.is_head and starves) or init * (1 + rule.gradient_power) == step
        init = init if is_fault else None
    elif init and not is_out:
        init = 0.0
    evidence, lr_gain = layer.step, use.lr_gain(layer.multiplier)
    if step and lr_gain and evidence and not evidence.is_out:  # Another fault masks its update.
        evidence = read(use.name, "rate_gain", use.t, lr_gain, -GROWTH)
    residual = replace(use.as_residual(), init=init, step=step, step_evidence=evidence)
    residual = replace(residual, multiplier=layer.multiplier, init_evidence=layer.init)
    if use.role is Role.HIDDEN and layer.step:
        residual = _with_direct_readings(residual, layer, layers)
    eps, is_swamped = use.setting("eps"), use.epsilon_share > SWAMPING and _feels_epsilon(layers)
    if eps and is_swamped and layer.step and (step or layer.step.vanishes):
        error = simplest(eps.exponent + use.use.fan_out - layer.multiplier, SAME)
        return replace(residual, epsilon=max(error, 0.0), epsilon_evidence=layer.step)
    return residual


def _with_gains(residuals: dict[RecordedUse, Residual]) -> list[Residual]:
    """A matrix that is divided by its own norm has the size that its gain gives it."""
    for gain in (use for use in residuals if use.has("fan_in") and not use.is_matrix):
        if not (gain.matrix and gain.matrix.has("normalized")):
            continue
        own = residuals[gain.matrix]
        if error := own.init:
            its = residuals[gain]
            step = its.step and its.step - error * its.rule.weight_power
            residuals[gain] = replace(its, init=error, step=step, init_evidence=own.init_evidence)
            left = own.step and own.step - error * own.rule.leverage
            residuals[gain.matrix] = replace(
                own,
                init=0.0,
                step=left and simplest(left, SAME, GROWTH),
                epsilon=own.epsilon and own.epsilon + error,
                multiplier=own.multiplier - error,
            )
    return list(residuals.values())


def _first_to_learn(layers: list[_Layer]) -> list[RecordedUse]:
    """The gradients of the others have passed through a zero init that has only just moved."""
    trained = [layer.use for layer in layers if layer.steps and layer.use.role is not Role.FIXED]
    return [use for use in trained if use.t == min(other.t for other in trained)]


def _feels_epsilon(layers: list[_Layer]) -> bool:
    return median([use.epsilon_share for use in _first_to_learn(layers)] or [0.0]) > FELT


def _with_direct_readings(residual: Residual, layer: _Layer, layers: list[_Layer]) -> Residual:
    """What needs no reasoning about causes, and so can contradict a twin."""
    use = layer.use
    if use.init and use.has("layer_input"):
        gain = use.factor("layer_output") * use.units / use.input
        is_alone = not layer.multiplier and not use.has("head_size")
        if is_alone:
            residual = replace(residual, real_gain=read(use.name, "layer_output", 1, gain))
    is_first = use.t == min(other.use.t for other in layers if other.steps)
    if is_first and use.epsilon_share < NEAR and not use.has("head_size"):
        update = read(use.name, "update", use.t, use.update, VANISHING - ALIGNMENT)
        residual = replace(residual, real_update=update)
    return residual


def _step_error(layer: _Layer, layers: list[_Layer], repair: float) -> float | None:
    """``repair`` is what the step will lose when the weight's init is mended, as under LAMB."""
    if layer.step is None:
        return None
    if lr_gain := layer.use.lr_gain(layer.multiplier):
        error = simplest(lr_gain.exponent - repair, SAME, SAME + layer.use.use.slack)
        measured = layer.step.fit.exponent
        is_masked = layer.is_disturbed or layer.use.rule.is_sgd or layer.use.embedding or repair
        is_shown = measured * error > 0 and (layer.step.is_out or abs(measured) > abs(error) / 2)
        return error if abs(error) > GROWTH and (is_masked or is_shown) else 0.0

    def own(other: _Layer) -> float:
        has_drift = other.is_disturbed and other.use.role is not Role.HIDDEN
        return other.steps[0].fit.exponent - (other.drift if has_drift else 0.0)

    # With no rule to go by, the layers of one role that err alike share their estimate.
    like = [other for other in layers if other.steps and other.use.role is layer.use.role]
    like = [other for other in like if other.use.is_head == layer.use.is_head]
    like = [layer, *(other for other in like if abs(own(other) - own(layer)) < HALFWAY)]
    error = simplest(median(map(own, like)) - repair, SAME, GROWTH)
    fit = layer.step.fit
    is_shown = fit.low * fit.high > 0 and any(other.steps[0].is_out for other in like)
    return error if abs(error) > GROWTH and is_shown else 0.0


def _attentions(curves: Curves, layers: list[_Layer]) -> Iterator[ScaleResidual]:
    """Each attention's logits at full alignment. At init, the wrong scale would look flatter."""
    for place in curves.places("attention_bound"):
        name, bound = place[0], curves.first_positive("attention_bound", place)
        if bound is None:
            continue
        head, scale = (curves.factor(q, place) for q in ("head_size", "attention_scale"))
        error = simplest(e, SAME) if abs(e := (head * scale).exponent) > GROWTH else 0.0
        readings = [read(name, "attention_bound", *bound, VANISHING if error < 0 else -math.inf)]
        if error > 0 and (change := curves.first_positive("query_change_bound", place)):
            readings.append(read(name, "query_change_bound", *change, -math.inf))
        cites_scale = bool(error) and layers[-1].is_disturbed  # Wrong inits may hide it from both.
        # Queries or keys may take the scale as their own multiplier, if their lr allows for it.
        for layer in (o for o in layers if o.use.has("head_size") and o.use.name.startswith(name)):
            if abs(share := layer.use.units.exponent) > SAME:
                usual = layer.use.lr_gain(layer.multiplier - share)
                if layer.init or not usual or abs(usual.exponent) > SAME:
                    error, readings = 0.0, [replace(readings[0], floor=-math.inf)]
                    break
                layer.multiplier, cites_scale = layer.multiplier - share, True
        if error and cites_scale:
            readings.append(read(name, "scale_times_head_size", bound[0], head * scale))
        shown = [r for r in readings if r.is_out and error * r.fit.exponent > 0]
        error, evidence = (error, shown[0]) if shown else (0.0, readings[0])
        yield ScaleResidual(module=name, error=error, is_attention=True, evidence=evidence)


def _muted(judged: list[RecordedUse]) -> list[Reading]:
    """The layers, last first, whose backward signal falls, through a multiplier out of sight.

    Half a power is normal before a layer of a fixed size, where the backward signal is unaligned.
    """
    signals = []
    for use in reversed(judged):
        found = use.curves.first_positive("layer_gradient", use.place)
        if use.is_inner and use.is_bottleneck:
            return []
        if found and use.role in (Role.INPUT, Role.HIDDEN) and not use.has("head_size"):
            signal = (found[1] * use.factor("output_size")).tilted(-use.multiplier)
            signals.append((use.name, found[0], signal))
    largest = max((signal.exponent for *_, signal in signals), default=0.0)
    readings = (read(n, "sensitivity", t, s.tilted(-largest), -WHOLE_POWER) for n, t, s in signals)
    return [reading for reading in readings if reading.vanishes]
