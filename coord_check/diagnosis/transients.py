"""Where a small model's first update misleads, for a reason that the recording shows."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from .uses import Use

NEAR, SWAMPING = 0.1, 0.3
"""The shares of a gradient from which epsilon affects an update, and holds it back."""

_EPSILON = "its gradient is near epsilon only while a zero or tiny init behind it grows"
_TIED = "a tied embedding starts so sure of each token that most of its rows get no gradient"
_WAITS = "its gradient waits for zero-initialised layers, which line up slowly under SGD"
_TEMPERATURE = "what it multiplies starts small, as products of unrelated vectors do"


def mark_transients(uses: list[Use]) -> None:
    """Set each use's ``fading`` and ``transient``, before anything reads its input or update."""
    for previous, use in pairwise(uses):
        use.fading = use.gradient_fading = _fading(use, previous)
    # A readout that starts at zero takes its first size from its input, and hands that back.
    if readout := next((u for u in uses if u.role == "readout" and u.init is None), None):
        for use in uses:
            use.gradient_fading += readout.fading * ((use.t or 0) > (readout.t or 0))
    start = _Start.of(uses, readout)
    for use in uses:
        if use.t and use.rate is not None and use.rule in ("Adam", "SGD"):
            use.transient = _transient(use, use.t, start)


@dataclass(frozen=True)
class _Start:
    """The steps at which learning reaches parts of the model, and how strong it is then."""

    first: float
    first_hidden: float
    first_unaligned: float
    """Of zero-initialised queries, or of a scalar gain."""
    largest_gradient: float
    output: float
    """The size of a zero-initialised readout's first output. Gradients grow with it, up to 1."""

    @classmethod
    def of(cls, uses: list[Use], zero_readout: Use | None) -> _Start:
        def earliest(chosen: Iterable[Use]) -> float:
            return min((use.t for use in chosen if use.t), default=math.inf)

        zeros = [u for u in uses if not u.curves.first_positive("init_rms", u.place)]
        gradients = [u.setting("gradient") for u in uses if u.is_matrix and u.role != "fixed"]
        output = 1.0
        if (last := zero_readout) and (update := last.curves.get("update", last.place, last.t)):
            output = min((update * last.units).at_largest, 1.0)
        return cls(
            output=output,
            first=earliest(uses),
            first_hidden=earliest(use for use in uses if use.role == "hidden"),
            first_unaligned=earliest(
                u for u in zeros if (u.has("head_size") and u.is_matrix) or _is_fixed_gain(u)
            ),
            largest_gradient=max((g.at_largest for g in gradients if g), default=0.0),
        )


def _fading(use: Use, previous: Use) -> float:
    """Torch's biases start as 1/sqrt(width), and outweigh the signal in a deep, narrow stack.

    Features then shrink with width until the signal takes over, which would pass for a multiplier.
    """
    layer = previous.matrix or previous
    if not use.has("layer_input") or not (layer.fading or any(map(_fades, previous.siblings))):
        return 0.0
    unexplained = (use.factor("layer_input") / use.factor("input_multiplier")).exponent
    return min(max(previous.output_growth, unexplained, -0.5), 0.0)


def _fades(bias: Use) -> bool:
    if bias.role != "vector" or not bias.curves.first_positive("init_rms", bias.place):
        return False
    start = bias.factor("init_rms")
    share = (start / bias.factor("layer_output")).values[:, 0]
    return (start * bias.units).exponent < -0.25 and bool((share > 0.1).any())


def _transient(use: Use, t: int, start: _Start) -> str:
    if use.epsilon_share > NEAR and _outgrows_epsilon(use, t, start):
        return _EPSILON
    change, rate = use.curves.get("weight_change", use.place, t), use.setting("lr")
    if use.twin and use.rule == "Adam" and change and rate and use.epsilon_share < SWAMPING:
        return _TIED * ((change / rate / use.factor("inner_multiplier")).exponent < -0.15)
    if use.rule == "SGD" and t > min(start.first_unaligned, start.first + 1):
        return _WAITS
    return _TEMPERATURE * (_is_fixed_gain(use) and use.output_growth < -0.25 < use.multiplier)


def _is_fixed_gain(use: Use) -> bool:
    return use.role == "fixed" and use.matrix is None


def _outgrows_epsilon(use: Use, t: int, start: _Start) -> bool:
    if t > start.first and use.epsilon_share * start.output < NEAR / 10:
        return True
    if t > start.first_hidden:
        return True  # A real fault of epsilon shows in the layers that learn earlier.
    gradients, eps = use.curves.series("gradient", (use.name, 0)), use.setting("eps")
    if eps is None:
        return False
    last_share = (eps / gradients[max(gradients)]).at_largest
    rise = use.epsilon_share / last_share
    is_negligible_elsewhere = eps.at_largest < 1e-4 * start.largest_gradient
    is_rising = t > start.first or rise > 3
    return (rise > 30 and last_share < SWAMPING) or (is_rising and is_negligible_elsewhere)
