"""Which parameters can be judged, which need not be, and which should be but cannot."""

from __future__ import annotations

import re

import numpy as np

from ...._base.roles import Role
from ...fitting.curves import Curves
from ...tolerances import LEAST_SIZES, ROUNDING
from .. import kinds
from ..kinds import Kind
from ..observations import Observation, observed
from .uses import RecordedUse

_INSIDE_ATTENTION = re.compile(r"(.*?(?:attn|attention))\.", re.IGNORECASE)


def status(use: RecordedUse) -> Kind | None:
    """The use's exemption, or what keeps it from being judged."""
    curves, lrs = use.curves, use.history("lr").values()
    updates = curves.series("update", use.place).values()
    if use.has("outside_model"):
        return kinds.OUTSIDE_THE_MODEL
    if not any(update.coverage for update in updates):  # Only what never moved can be exempt.
        if not lrs:
            return kinds.NOT_IN_OPTIMIZER if updates else kinds.FROZEN
        if not use.history("gradient"):
            return kinds.FROZEN if not updates and use.has("fan_out") else kinds.UNUSED
        if not any(lr.coverage for lr in lrs):
            return kinds.ZERO_LR
    trained = np.any([(lr.values > 0).any(0) for lr in lrs], axis=0)
    if lrs and not curves.axis.adds_blocks and trained[0] and not trained[-1]:
        return kinds.NOT_TRAINED_WHEN_WIDE
    # A bias and a weight of one operation share a backward signal. Only its sum can be zero.
    output = curves.fingerprint("layer_output", use.place)
    if output and output in (curves.fingerprint("layer_output", o.place) for o in use.dwarfed_by):
        return kinds.NO_GRADIENT
    sizes = max(((~np.isnan(update.values)).any(0).sum() for update in updates), default=0)
    if sizes < LEAST_SIZES:
        return kinds.UNMEASURED
    if not use.t:
        return kinds.NO_GRADIENT_YET
    update = (curves.series("update", use.place)[use.t] * use.gradient_share).values
    scale = curves.get("layer_output", use.place, use.t)
    # Beside masked logits, which are infinite, nothing is rounded.
    resolved = update > (ROUNDING * np.nan_to_num(scale.values, posinf=0.0) if scale else 0)
    is_resolved = (resolved.any(0) | ~np.isfinite(update).any(0)).all()
    return None if is_resolved else kinds.UPDATE_TOO_SMALL


def is_judged(use: RecordedUse) -> bool:
    """An update that vanishes into rounding can still be a fault. Decay's rounding is noise."""
    if (reason := status(use)) is kinds.UPDATE_TOO_SMALL:
        return use.gradient_share is use.curves.one and use.update.coverage >= LEAST_SIZES
    return reason is None


def unseen_attention(curves: Curves, uses: list[RecordedUse]) -> list[Observation]:
    """Kernels that hid their inside, and modules that are named for attention and showed none."""
    names = [name for name, _ in curves.places("opaque")]
    if not curves.places("attention"):
        matches = [_INSIDE_ATTENTION.match(use.name) for use in uses if use.role is Role.HIDDEN]
        names += [match[1] for match in matches if match]
    return [observed(kinds.ATTENTION_UNSEEN, names=names)] if names else []
