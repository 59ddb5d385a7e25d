"""Faults in the model itself: init, the readout and the attention scale."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from .curves import Curves, flattest
from .readings import Cause, Reading, nearest_half, rescale, sentence, trend
from .uses import Use

_LAYERS = {"hidden": "Hidden", "bottleneck": "Hidden", "input": "Input or embedding"}
_MUTED = Cause(
    "muted-layer",
    "The loss depends less and less on these layers as the model widens.",
    "Look after the first one named for a multiplier that falls with width, and make it constant.",
)


def init_reading(use: Use) -> Reading | None:
    """The factor by which a matrix scales its input at init."""
    if use.init is None or use.role == "fixed":
        return None
    start, fan_in = use.curves.steps[0], use.factor("fan_in")
    if use.role == "readout":
        # Features come to line up with the readout, so its entries add up fully, not in quadrature.
        return Reading(use.name, "init_gain", start, (use.init * fan_in * use.input).fit, -math.inf)
    gain = use.init * fan_in**0.5
    # A multiplier on the input may make up for the init, but a faulty input is not this layer's.
    either = (gain, gain * use.input)
    # Torch's RNNs divide even their first layer's weights by sqrt(width), which only delays it.
    is_rnn_input = use.role == "input" and not use.has("layer_input") and fan_in.at_largest > 1
    if use.role == "bottleneck" or is_rnn_input:
        smaller = min(either, key=lambda curve: curve.exponent)
        return Reading(use.name, "init_gain", start, smaller.fit, -math.inf)
    return Reading(use.name, "init_gain", start, flattest(*either).fit)


def init_cause(use: Use, reading: Reading) -> Cause:
    wanted = "stay the same at every width" if use.role == "input" else "fall as 1/sqrt(width)"
    size = "large" if reading.grows else "small"
    return Cause(
        f"{'input' if use.role == 'input' else 'hidden'}-init",
        f"{_LAYERS[use.role]} weights start too {size} in wide models.",
        f"With any multiplier, their standard deviation should {wanted}; "
        f"{rescale(-reading.fit.exponent)}.",
    )


def vector_init(use: Use) -> tuple[Cause, Reading] | None:
    """A bias that starts large, or a gain that starts small and takes its layer's output along."""
    rms = use.curves.get("init_rms", use.place)
    if use.role != "vector" or rms is None or not rms.is_positive:
        return None
    reading = Reading(use.name, "init_rms", use.curves.steps[0], (rms * use.units).fit)
    is_gain = use.matrix is None and abs(use.output_growth - reading.fit.exponent) < 0.2
    if not (reading.grows or (reading.vanishes and is_gain)):
        return None
    cause = Cause(
        "vector-init",
        f"Norm gains or biases start too {'large' if reading.grows else 'small'} in wide models.",
        f"They should start the same at every width; {rescale(-reading.fit.exponent, 'the init')}.",
    )
    return cause, reading


def muted_layers(judged: list[Use]) -> Iterator[tuple[Cause, Reading]]:
    """Layers that the loss hears less of than of the others, by a whole power of the width.

    This finds a multiplier that could not be followed. Half a power is normal before a layer whose
    output has a fixed size, where the backward signal has random signs at first.
    """
    signals = {}
    for use in judged:
        found = use.curves.first_positive("layer_gradient", use.place)
        if use.role == "bottleneck" and not use.has("reaches_gate"):
            return
        if found and use.role in ("input", "hidden") and not use.has("head_size"):
            units = use.factor("inner_multiplier") * use.units
            signals[use] = found[0], found[1] * use.factor("output_size") / units
    loudest = max((curve.exponent for _, curve in signals.values()), default=0.0)
    for use, (t, curve) in reversed(signals.items()):
        reading = Reading(use.name, "sensitivity", t, curve.tilted(-loudest).fit, floor=-0.75)
        if reading.vanishes:
            yield _MUTED, reading


def stray_multiplier(use: Use, init: Reading | None) -> Cause | None:
    """For a layer that is out of tolerance: a multiplier that its init and rate know nothing of."""
    multiplier = nearest_half(use.multiplier)
    spoils_init = init is None or nearest_half(init.fit.exponent) == multiplier
    if not (multiplier and spoils_init and use.has_usual_rate(0.0)):
        return None
    return Cause(
        "stray-multiplier",
        "A layer's multiplier depends on width, and neither its init nor its rate makes up for it.",
        f"The multiplier {trend(multiplier)}; make it a constant, such as its base-width value.",
    )


def readout_multiplier(use: Use) -> float:
    """The exponent of the readout's multiplier, whether it comes before or after the layer."""
    return nearest_half(use.multiplier + use.input.exponent)


def readout_cause(
    use: Use, update: Reading | None, init: Reading | None
) -> tuple[Cause, Reading] | None:
    """Tell a wrong multiplier, which spoils both init and update, from a wrong init or rate."""
    multiplier = readout_multiplier(use)
    if update is None or not update.is_out:
        return (_readout_init(init.fit.exponent), init) if init and init.is_out else None
    # A tied tensor's init and rate are the embedding's, so only its multiplier can be mended.
    # It is also the one fix for an init and an update that are both too small by its size.
    # Under SGD it counts twice, in the gradient and in the output.
    error = nearest_half(update.fit.exponent / (2 if use.rule == "SGD" else 1))
    alike = init is not None and multiplier <= error == nearest_half(init.fit.exponent) < 0
    wanted = multiplier - error if use.twin or alike else -1
    advice = f"Its multiplier {trend(multiplier)}; {rescale(wanted - multiplier, 'the logits')}."
    if update.vanishes and multiplier < wanted - 0.2:
        summary = "The readout is scaled down too far, so the output stops learning in wide models."
        return Cause("readout-multiplier-doubled", summary, advice), update
    compensated = multiplier == 0 and use.rate is not None and use.rate < -0.25
    compensated = compensated or (init is not None and init.fit.exponent < 0.25)
    if update.grows and (use.twin or (multiplier > -0.8 and not compensated)):
        summary = "The readout is not scaled down by 1/width, so the output's updates grow."
        return Cause("readout-multiplier-missing", summary, advice), update
    return (_readout_init(init.fit.exponent), init) if init and init.is_out else None


def _readout_init(exponent: float) -> Cause:
    return Cause(
        "readout-init",
        f"The readout starts too {'large' if exponent > 0 else 'small'} in wide models.",
        "Its standard deviation times its multiplier should fall as 1/width; "
        f"{rescale(-exponent, 'the init')}, or start it at zero.",
    )


def small_readout(use: Use) -> tuple[Cause, Reading] | None:
    """A readout that starts too small. Adam makes up for it, but SGD's first updates vanish."""
    reading = init_reading(use) if use.role == "readout" else None
    if reading is None:
        return None
    reading = Reading(reading.name, reading.quantity, reading.t, reading.fit, floor=-0.25)
    return (_readout_init(reading.fit.exponent), reading) if reading.vanishes else None


def suffers_from_attention_scale(use: Use) -> bool:
    """A layer that makes queries or keys, whose rate would be right if the scale were 1/d."""
    is_usual = use.has_usual_rate(use.factor("inner_multiplier").exponent)
    return use.has("head_size") and is_usual and abs(use.units.exponent) > 0.15


def attention_readings(
    curves: Curves, updates_suffer: bool
) -> Iterator[tuple[Reading, Cause | None]]:
    """Each attention's logits at full alignment, with the cause if its own scale is to blame.

    At init the logits themselves mislead: with a growing head, the wrong scale looks flatter.
    ``updates_suffer`` says that the scale spoils the updates of queries or keys, which shows even
    where queries start near zero.
    """
    for place in curves.places("attention_bound"):
        found = curves.first_positive("attention_bound", place)
        if found is None:
            continue
        reading = Reading(place[0], "attention_bound", found[0], found[1].fit)
        head, scale = (curves.factor(q, place) for q in ("head_size", "attention_scale"))
        error = head * scale
        change = curves.first_positive("query_change_bound", place)
        if abs(error.exponent) > 0.15 and updates_suffer and not reading.is_out:
            reading = Reading(place[0], "scale_times_head_size", found[0], error.fit)
        elif error.exponent > 0.15 and change and not reading.is_out:
            yield replace(reading, floor=-math.inf), None
            reading = Reading(place[0], "query_change_bound", change[0], change[1].fit, -math.inf)
        if abs(error.exponent) > 0.15 and error.exponent * reading.fit.exponent > 0:
            yield reading, _attention_cause(head.exponent, scale.exponent)
        else:  # Queries may start near zero. Their layer's own init and updates are judged.
            yield replace(reading, floor=-math.inf), None


def _attention_cause(head: float, scale: float) -> Cause:
    return Cause(
        "attention-scale",
        f"Attention logits will {'grow' if scale + head > 0 else 'vanish'} with width once queries "
        "and keys line up.",
        sentence(
            f"the head size d {trend(head)} and the attention scale {trend(scale)}; scale the "
            "logits by 1/d, or by sqrt(base d)/d"
            if head > 0.1
            else f"the head size is fixed but the attention scale {trend(scale)}; keep it constant"
        ),
    )
