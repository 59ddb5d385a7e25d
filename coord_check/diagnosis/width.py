"""The statistical diagnosis along width: from fitted curves to residuals.

Measurements decide whether anything is wrong. But one fault disturbs many of them, so where the
optimizer's rule is known, a step's residual is then taken from its recorded learning rate.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import median

from ..fitting.curves import Curve, Curves
from . import causes
from .readings import Diagnosis, Reading, exemption, findings_of, names_of, read
from .residuals import Residual, Role, simplest
from .tolerances import ALIGNMENT, GROWTH, HALFWAY, NEAR, SAME, SWAMPING, VANISHING, WHOLE_POWER
from .uses import Use


@dataclass
class _Layer:
    """A use with its readings."""

    use: Use
    multiplier: float
    """All its scalars: on its input, on its weight and on its output."""
    init: Reading | None
    is_disturbed: bool
    """An earlier init is wrong, so the size of the input says nothing about this layer."""
    steps: list[Reading] = field(default_factory=list)

    @property
    def step(self) -> Reading | None:
        return min(self.steps, key=lambda reading: not reading.is_out, default=None)


def diagnose_width(curves: Curves, uses: list[Use], judged: list[Use]) -> Diagnosis:
    layers, found = list(_layers(uses, judged)), Diagnosis()
    biases: list[Reading] = []
    for layer in layers:
        is_bias = layer.use.matrix and not layer.use.is_matrix
        if is_bias and layer.multiplier < -GROWTH and layer.step and layer.step.fit.exponent < 0:
            biases, layer.steps = [*biases, *layer.steps], []
    attentions = list(_attentions(curves, layers))
    logits = [attention.init_evidence for attention in attentions if attention.init_evidence]
    steps, muted = [reading for layer in layers for reading in layer.steps], _muted(judged)
    found.readings = [*(layer.init for layer in layers if layer.init), *logits, *steps, *muted]
    if any(reading.is_out for reading in found.readings):
        found.faults = causes.findings([_residual(layer, layers) for layer in layers] + attentions)
    out = [reading for reading in steps if reading.is_out]
    found.faults = (
        found.faults
        or findings_of("muted-layer", muted)
        or findings_of("update-size", (reading for reading in out if reading.grows == out[0].grows))
        or findings_of("attention-scale/inputs", logits)
    )
    readouts = [layer.init for layer in layers if layer.use.role is Role.READOUT and layer.init]
    small = (replace(reading, floor=-HALFWAY) for reading in readouts if not reading.grows)
    found.warnings = findings_of("bias-behind-multiplier", biases)
    found.warnings += findings_of("readout-init/small", small)
    unaligned = names_of(r for r in steps if r.floor < r.fit.exponent < VANISHING)
    found.exemptions = [exemption("unaligned", unaligned)] if unaligned else []
    return found


def _layers(uses: list[Use], judged: list[Use]) -> Iterator[_Layer]:
    is_disturbed = follows_bottleneck = False
    is_starved = any(use.update.fit.high < VANISHING for use in judged if not use.transient)
    for use in uses:
        traced = use.factor("input_multiplier").exponent
        size = use.curves.one.tilted(traced) if is_disturbed else use.input
        is_traced = abs(traced) > SAME and abs(size.exponent - traced) < HALFWAY
        owns_input = use.role is Role.READOUT or (is_traced and not is_disturbed)
        init = _vector_init(use, is_starved) if use.role is Role.VECTOR else None
        if use.init and use.is_matrix and use.role is not Role.FIXED:
            init, owns_input = _matrix_init(use, use.init, size, owns_input)
        on_input = (traced if is_traced else round(2 * size.exponent) / 2) * owns_input
        layer = _Layer(use, on_input + use.weight_multiplier + use.multiplier, init, is_disturbed)
        layer.steps = _step_readings(layer, follows_bottleneck) if use in judged else []
        yield layer
        is_disturbed |= bool(init and init.is_out and use.role is not Role.READOUT)
        follows_bottleneck |= use.is_bottleneck and use.output_growth < -HALFWAY


def _vector_init(use: Use, is_starved: bool) -> Reading | None:
    """A bias may start small, and so may a gain, unless it starves the layers behind it."""
    reading = read(use.name, "init_rms", use.curves.steps[0], use.init or use.curves.one)
    is_gain = use.matrix is None and abs(use.output_growth - reading.fit.exponent) < GROWTH
    return reading if reading.grows or (reading.vanishes and is_gain and is_starved) else None


def _matrix_init(use: Use, init: Curve, size: Curve, owns_input: bool) -> tuple[Reading, bool]:
    """What it does to the size of its input, and whether that size is a multiplier of its own."""
    # Features come to align with a readout, so its entries add up fully, not in quadrature.
    gain = init * use.factor("fan_in") ** (1 if use.role is Role.READOUT else 0.5)
    # Torch's RNNs divide even their first layer's weights by sqrt(width), which only delays it.
    is_rnn_input = not use.has("layer_input") and use.factor("fan_in").at_largest > 1
    floor = VANISHING
    if use.role in (Role.READOUT, Role.INNER) or (use.role is Role.INPUT and is_rnn_input):
        floor, owns_input = -math.inf, owns_input or size.exponent < 0
    else:
        owns_input |= abs((gain * size).exponent) < abs(gain.exponent)
    gain = gain * size if owns_input else gain
    reading = read(use.name, "init_gain", use.curves.steps[0], gain, floor)
    return replace(reading, is_backed=floor == -math.inf or gain.exponent > -HALFWAY), owns_input


def _step_readings(layer: _Layer, follows_bottleneck: bool) -> list[Reading]:
    """The effective update as it will be in a wide model, and as measured."""
    use, floor = layer.use, VANISHING
    lr_gain = use.lr_gain(layer.multiplier)
    by_lr = read(use.name, "rate_gain", use.t, lr_gain, -HALFWAY) if lr_gain else None
    if by_lr and use.transient:
        return [by_lr]
    if by_lr and by_lr.fit.high < -GROWTH:  # Is the update nearer to that, or to no fault?
        floor = max(by_lr.fit.high / 2, -HALFWAY)
    if use.epsilon_share > SWAMPING:  # The fall that has begun can only steepen.
        floor = max(floor, -HALFWAY + SAME * (use.epsilon_share > 1))
    # Under SGD, a gradient that sums over width has random signs until features have moved.
    is_unaligned = use.is_sgd and (use.role in (Role.FIXED, Role.INNER) or use.has_growing_head)
    start = use.input.exponent if use.has("layer_input") else use.output_growth
    floor -= ALIGNMENT * (is_unaligned or (follows_bottleneck and round(2 * start) in (-1, -3)))
    readings = [measured := read(use.name, "update", use.t, use.update, floor)]
    if use.aligned_update:
        aligned = read(use.name, "aligned_update", use.t, use.aligned_update, floor)
        if use.gradient_share is not use.curves.one:
            readings = [aligned]  # Much of what was measured is decay.
        elif not (aligned.is_out and measured.is_out):  # Alignment itself varies at small widths.
            floor = min(floor, VANISHING) - ALIGNMENT
            readings = [aligned, replace(measured, floor=floor, ceiling=GROWTH + ALIGNMENT)]
    # What holds the first update back can hide a learning rate that is too large.
    is_held_back = use.epsilon_share > NEAR or (use.is_sgd and use.has_growing_head)
    is_hidden = is_held_back and not any(reading.grows for reading in readings)
    if by_lr and by_lr.grows and is_hidden:
        return [by_lr]
    is_backed = by_lr is not None and abs(by_lr.fit.exponent) <= GROWTH
    return [replace(reading, is_backed=is_backed) for reading in readings]


def _residual(layer: _Layer, layers: list[_Layer]) -> Residual:
    use, (_, gradient_power, weight_power) = layer.use, layer.use.rule
    init = simplest(layer.init.fit.exponent, SAME, GROWTH) if layer.init else None
    is_out = bool(layer.init and layer.init.is_out)
    step = _step_error(layer, layers, weight_power * (init or 0) * is_out)
    if init is not None and use.role is Role.INNER:  # It may start as a readout or a hidden layer.
        init = init + use.fan_in / 2 if is_out else None
    elif init is not None and init < -HALFWAY and not is_out:
        # Adam makes up for a small start. It is a fault under SGD, or as part of another fault.
        starves = any(other.use.is_sgd and other.step and other.step.vanishes for other in layers)
        is_fault = use.role is Role.READOUT and (starves or init * (1 + gradient_power) == step)
        init = init if is_fault else None
    elif init and not is_out:
        init = 0.0
    evidence, lr_gain = layer.step, use.lr_gain(layer.multiplier)
    if step and lr_gain and evidence and not evidence.is_out:  # Another fault masks its update.
        evidence = read(use.name, "rate_gain", use.t, lr_gain, -GROWTH)
    residual = replace(use.as_residual(), init=init, step=step, step_evidence=evidence)
    residual = replace(residual, multiplier=layer.multiplier, init_evidence=layer.init)
    eps, is_swamped = use.setting("eps"), use.epsilon_share > SWAMPING
    if step == 0 and eps and is_swamped and layer.step and layer.step.vanishes:
        error = simplest(eps.exponent + use.fan_out - layer.multiplier, SAME)
        return replace(residual, step=-error, epsilon=error)
    return residual


def _step_error(layer: _Layer, layers: list[_Layer], repair: float) -> float | None:
    """``repair`` is what the step will lose when the weight's init is mended, as under LAMB."""
    if layer.step is None:
        return None
    if lr_gain := layer.use.lr_gain(layer.multiplier):
        error, measured = simplest(lr_gain.exponent - repair, SAME), layer.step.fit.exponent
        is_masked = layer.is_disturbed or layer.use.is_sgd or layer.use.tied or repair
        is_shown = measured * error > 0 and (layer.step.is_out or abs(measured) > abs(error) / 2)
        return error if abs(error) > GROWTH and (is_masked or is_shown) else 0.0

    def own(other: _Layer) -> float:
        stray = other.use.input.exponent - other.use.factor("input_multiplier").exponent
        return other.steps[0].fit.exponent - stray * other.is_disturbed

    # With no rule to go by, the layers of one role that err alike share their estimate.
    like = [other for other in layers if other.steps and other.use.role is layer.use.role]
    like = [layer, *(other for other in like if abs(own(other) - own(layer)) < HALFWAY)]
    error = simplest(median(map(own, like)) - repair, SAME, GROWTH)
    fit = layer.step.fit
    is_shown = fit.low * fit.high > 0 and any(other.steps[0].is_out for other in like)
    return error if abs(error) > GROWTH and is_shown else 0.0


def _attentions(curves: Curves, layers: list[_Layer]) -> Iterator[Residual]:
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
        reading, is_shown = (shown or readings)[0], bool(shown)
        yield Residual(name=name, role=Role.ATTENTION, init=error * is_shown, init_evidence=reading)


def _muted(judged: list[Use]) -> list[Reading]:
    """The layers, last first, that the loss hears less of, through a multiplier out of sight.

    Half a power is normal before a layer of a fixed size, where the backward signal is unaligned.
    """
    signals = []
    for use in reversed(judged):
        found = use.curves.first_positive("layer_gradient", use.place)
        if use.role is Role.INNER and use.is_bottleneck:
            return []
        if found and use.role in (Role.INPUT, Role.HIDDEN) and not use.has("head_size"):
            signal = (found[1] * use.factor("output_size")).tilted(-use.multiplier)
            signals.append((use.name, found[0], signal))
    loudest = max((signal.exponent for *_, signal in signals), default=0.0)
    readings = (read(n, "sensitivity", t, s.tilted(-loudest), -WHOLE_POWER) for n, t, s in signals)
    return [reading for reading in readings if reading.vanishes]
