"""Which parameters can be judged, which need not be, and which should be but cannot."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from ..report import Exemption, Finding
from .curves import Curves
from .readings import Cause
from .uses import Use

# An update this far below the layer's output is lost in fp32's rounding.
_RESOLUTION = 2e-7

_FROZEN = "frozen"
_UNUSED = "the loss does not depend on it, so it has no gradient"
_NO_RATE = "its learning rate is zero at every step"
_NOISE = (
    "its true gradient is zero (as for a bias before batch norm), so it moves on rounding noise"
)
_UNTRAINED = Cause(
    "not-in-optimizer",
    "Trainable parameters are in no optimizer, so they were taken as frozen.",
    "If that is meant, set requires_grad=False on them. Otherwise add them to the optimizer.",
)
_UNSEEN = Cause(
    "unmeasured",
    "Parameters are trained, but their effect could not be measured.",
    "They are used inside TorchScript or a custom kernel, or in too few of the runs. Check a plain "
    "PyTorch version of the layer with a larger batch, or waive these names.",
)
LATE = Cause(
    "no-gradient-yet",
    "Parameters had no gradient-driven update before the last step.",
    "Raise `steps`: each zero-initialised layer and each step at rate zero delays learning by one.",
)
_TINY = Cause(
    "update-too-small",
    "Updates are too small to tell from rounding.",
    "Raise the learning rate for the check. In half precision, also try fp32.",
)
_DROPS_OUT = Cause(
    "not-trained-when-wide",
    "Parameters train in the smallest model, but have no rate or no optimizer in the largest.",
    "Look for an integer division in the rate, or for a filter on shapes that builds the groups.",
)
_UNSEEN_ATTENTION = Cause(
    "attention-unseen",
    "Modules are named as attention, but no logits were seen, so their scale is unchecked.",
    "For the check, use scaled_dot_product_attention or a plain softmax instead of a custom "
    "kernel. If they have no query-key product, waive attention-unseen.",
)
_INSIDE_ATTENTION = re.compile(r"(.*?(?:attn|attention))\.", re.IGNORECASE)


@dataclass
class Coverage:
    judged: list[Use] = field(default_factory=list)
    exemptions: list[Exemption] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    obstacles: list[Finding] = field(default_factory=list)
    faults: list[Finding] = field(default_factory=list)


def sort_uses(uses: list[Use]) -> Coverage:
    coverage = Coverage()
    groups: dict[str | Cause, dict[str, None]] = defaultdict(dict)
    for use in uses:
        status = _status(use)
        # An update that vanishes into rounding can still be a fault. Decay's rounding is noise.
        vanishes = status is _TINY and use.gradient_share is use.curves.one
        if status is None or (vanishes and use.update and use.update.coverage >= 3):
            coverage.judged.append(use)
        if status is not None:
            groups[status][use.name] = None
        elif use.transient:
            groups[f"{use.transient}, so its rate was judged instead"][use.name] = None
    for status, names in groups.items():
        if isinstance(status, str):
            coverage.exemptions.append(Exemption(names=tuple(names), reason=status))
        else:
            targets = {_UNTRAINED: coverage.warnings, _DROPS_OUT: coverage.faults}
            target = targets.get(status, coverage.obstacles)
            target.append(Finding(**vars(status), names=tuple(names)))
    return coverage


def unseen_attention(curves: Curves, uses: list[Use]) -> list[Finding]:
    if curves.axis != "width" or curves.places("attention"):
        return []
    matches = [_INSIDE_ATTENTION.match(use.name) for use in uses if use.role == "hidden"]
    names = tuple(dict.fromkeys(match[1] for match in matches if match))
    return [Finding(**vars(_UNSEEN_ATTENTION), names=names)] if names else []


def _status(use: Use) -> str | Cause | None:
    """Why the use is exempt, or what keeps it from being judged."""
    curves, parameter = use.curves, (use.name, 0)
    rates, updates = curves.series("lr", parameter), curves.series("update", use.place)
    if not rates and use.t is None:
        return _UNTRAINED if updates else _FROZEN
    if rates and not curves.series("gradient", parameter):
        return _FROZEN if not updates and curves.get("fan_out", use.place) else _UNUSED
    if rates and not any(rate.coverage for rate in rates.values()):
        return _NO_RATE
    trained = np.any([(rate.values > 0).any(0) for rate in rates.values()], axis=0)
    if rates and curves.axis == "width" and trained[0] and not trained[-1]:
        return _DROPS_OUT
    if use.gradient_is_noise:
        return _NOISE
    if not updates or max((~np.isnan(u.values)).any(0).sum() for u in updates.values()) < 3:
        return _UNSEEN
    if use.t is None:
        return LATE
    if use.transient:
        return None
    update, output = updates[use.t], curves.get("layer_output", use.place, use.t)
    update *= use.gradient_share
    resolved = update.values > (_RESOLUTION * output.values if output else 0)
    recorded = np.isfinite(update.values).any(0)
    return None if (resolved.any(0) | ~recorded).all() else _TINY
