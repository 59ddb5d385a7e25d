"""Which parameters can be judged, which need not be, and which should be but cannot."""

from __future__ import annotations

import re

import numpy as np

from ..fitting.curves import Curves
from ..report import Finding
from .readings import finding
from .residuals import Role
from .tolerances import ROUNDING
from .uses import Use

_INSIDE_ATTENTION = re.compile(r"(.*?(?:attn|attention))\.", re.IGNORECASE)


def status(use: Use) -> str:
    """The key of the use's exemption, or of the finding that keeps it from being judged, or ""."""
    curves, lrs = use.curves, use.history("lr").values()
    updates = curves.series("update", use.place).values()
    if use.has("outside_model"):
        return "unmeasured/outside"
    if not any(update.coverage for update in updates):  # Only what never moved can be exempt.
        if not lrs:
            return "not-in-optimizer" if updates else "frozen"
        if not use.history("gradient"):
            return "frozen" if not updates and use.has("fan_out") else "unused"
        if not any(lr.coverage for lr in lrs):
            return "zero lr"
    trained = np.any([(lr.values > 0).any(0) for lr in lrs], axis=0)
    if lrs and curves.axis == "width" and trained[0] and not trained[-1]:
        return "not-trained-when-wide"
    # A bias and a weight of one operation share a backward signal. Only its sum can be zero.
    output = curves.fingerprint("layer_output", use.place)
    if output and output in (curves.fingerprint("layer_output", o.place) for o in use.dwarfed_by):
        return "no gradient"
    if max(((~np.isnan(update.values)).any(0).sum() for update in updates), default=0) < 3:
        return "unmeasured"
    if not use.t or use.transient:
        return use.transient or "no-gradient-yet"
    update = (curves.series("update", use.place)[use.t] * use.gradient_share).values
    scale = curves.get("layer_output", use.place, use.t)
    resolved = update > (ROUNDING * scale.values if scale else 0)
    return "" if (resolved.any(0) | ~np.isfinite(update).any(0)).all() else "update-too-small"


def is_judged(use: Use) -> bool:
    """An update that vanishes into rounding can still be a fault. Decay's rounding is noise."""
    if (reason := status(use)) == "update-too-small":
        return use.gradient_share is use.curves.one and use.update.coverage >= 3
    return reason == use.transient


def unseen_attention(curves: Curves, uses: list[Use]) -> list[Finding]:
    """Kernels that hid their inside, and modules that are named for attention and showed none."""
    names = [name for name, _ in curves.places("opaque")]
    if not curves.places("attention"):
        matches = [_INSIDE_ATTENTION.match(use.name) for use in uses if use.role is Role.HIDDEN]
        names += [match[1] for match in matches if match]
    return [finding("attention-unseen", names=names)] if names and curves.axis == "width" else []
