"""Where a small model's first update misleads, for a reason that the recording shows."""

from __future__ import annotations

from itertools import pairwise

from .uses import Use

SWAMPING = 0.3
"""The share of a gradient from which epsilon holds an update back."""

_EPSILON = "its gradient is below epsilon only while a zero or tiny init behind it grows"
_TIED = "a tied embedding starts so sure of each token that most of its rows get no gradient"
_KEYS = "its gradient waits for zero-initialised queries, which line up slowly under SGD"
_TEMPERATURE = "what it multiplies starts small, as products of unrelated vectors do"


def mark_transients(uses: list[Use]) -> None:
    """Set each use's ``fading`` and ``transient``, before anything reads its input or update."""
    for previous, use in pairwise(uses):
        use.fading = use.gradient_fading = _fading(use, previous)
    # A readout that starts at zero takes its first size from its input, and hands that back.
    if readout := next((u for u in uses if u.role == "readout" and u.init is None), None):
        for use in uses:
            use.gradient_fading += readout.fading * ((use.t or 0) > (readout.t or 0))
    first = min((use.t for use in uses if use.t and use.role == "hidden"), default=0)
    zero_queries = any(u.has("head_size") and u.is_matrix and u.init is None for u in uses)
    for use in uses:
        if use.rate is not None and use.rule in ("Adam", "SGD"):
            use.transient = _transient(use, first, zero_queries)


def _fading(use: Use, previous: Use) -> float:
    """Torch's biases start as 1/sqrt(width), and outweigh the signal in a deep, narrow stack.

    Features then shrink with width until the signal takes over, which would pass for a multiplier.
    """
    layer = next((sibling for sibling in previous.siblings if sibling.is_matrix), previous)
    if not use.has("layer_input") or not (layer.fading or any(map(_fades, previous.siblings))):
        return 0.0
    output = (previous.factor("layer_output") * previous.units).exponent
    unexplained = (use.factor("layer_input") / use.factor("input_multiplier")).exponent
    return min(max(output, unexplained, -0.5), 0.0)


def _fades(bias: Use) -> bool:
    if bias.role != "vector" or not bias.curves.first_positive("init_rms", bias.place):
        return False
    start = bias.factor("init_rms")
    share = (start / bias.factor("layer_output")).values[:, 0]
    return (start * bias.units).exponent < -0.25 and bool((share > 0.1).any())


def _transient(use: Use, first: int, zero_queries: bool) -> str:
    """``first`` is the step of the first hidden update. A real fault of epsilon shows by then."""
    if use.epsilon_share > SWAMPING and (0 < first < (use.t or 0) or _outgrows_epsilon(use)):
        return _EPSILON
    change, rate = use.curves.get("weight_change", use.place, use.t), use.setting("lr")
    if use.twin and use.rule == "Adam" and change and rate and use.epsilon_share < SWAMPING:
        return _TIED * ((change / rate / use.factor("inner_multiplier")).exponent < -0.15)
    if use.rule == "SGD" and zero_queries and use.has("head_size") and use.init is not None:
        return _KEYS
    is_gain = use.role == "fixed" and not any(sibling.is_matrix for sibling in use.siblings)
    output = (use.factor("layer_output") * use.units).exponent
    return _TEMPERATURE * (is_gain and output < -0.25 < use.multiplier)


def _outgrows_epsilon(use: Use) -> bool:
    """The gradient has left epsilon far behind by the last step."""
    gradients, eps = use.curves.series("gradient", (use.name, 0)), use.setting("eps")
    share = (eps / gradients[max(gradients)]).at_largest if eps else 0.0
    return share < min(SWAMPING, use.epsilon_share / 30)
