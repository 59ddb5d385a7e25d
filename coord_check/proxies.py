"""The changes with which narrow models train as an unchanged wide one would, and their proof.

Any width can be muP's base. With the target as the base, every fix leaves the target as it is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from .._base.arguments import require_count
from .._base.axes import WIDTH
from .._base.roles import Role
from .diagnosis import kinds
from .diagnosis.residuals import Residual, plain_error
from .diagnosis.verdict import Assessment
from .procedure import Procedure, Runner
from .report import Finding, Report
from .schema.fixes import Changes, Fix, GradientGrowth, Setting
from .tolerances import SAME

_MOST_CHECKS = 3
"""One fault can hide another, so a check with the fixes may find more."""

_JOINT_PATH = (
    "The depth or the number of experts grows with the width, and proxies are scaled down in width "
    "alone. Give them the target's depth and experts."
)
_NO_EFFECT = Finding(
    kind="fixes-without-effect",
    summary="These faults remain although their fixes were applied.",
    advice="Fixes cannot reach an optimizer that steps flat copies of the parameters, as "
    "DeepSpeed's ZeRO does, nor a loop that redraws its weights. Run the proxies without that.",
)


def scale_down(
    procedure: Callable[..., Procedure], runner: Runner, target: int
) -> tuple[Report, Changes]:
    """Find the changes, and check the models with them. The report is that of the last check."""
    require_count("target_width", target, 1)
    if (axis := procedure().axis) != WIDTH:
        raise ValueError(f"`target_width` is for a check of widths, and not of {axis.plural}.")
    changes = Changes(base=target)
    if procedure().method != "statistical":  # The twin finds most fixes, in two or three runs.
        changes = _extended(changes, procedure(method="exact", is_brief=True).measure(runner))
    latest = changes.fixes
    for left in reversed(range(_MOST_CHECKS)):
        proof = procedure(changes=changes)
        report = proof.report(found := proof.measure(runner))
        if any(own.kind is kinds.JOINT_PATH for own in found.warnings):
            raise ValueError(_JOINT_PATH)
        more = _extended(changes, found)
        is_stuck = (
            bool(found.fixes) and _exponents(found.fixes).items() <= _exponents(latest).items()
        )
        is_settled = more == changes or (report.verdict == "pass" and more.fixes == changes.fixes)
        if is_stuck or is_settled or not left:
            break
        changes, latest = more, found.fixes
    report.config = {"steps": proof.steps}
    if is_stuck:
        report.warnings.insert(0, _NO_EFFECT)
    # A pass leaves open what acts only in longer runs: decay that fades, and later clipping.
    return report, more if report.verdict == "pass" else changes


def _extended(changes: Changes, found: Assessment) -> Changes:
    """With the fixes of a check that was made under these changes."""
    residuals = [_after(own, found.fixes, found.residuals) for own in found.residuals]
    by_parameter = {own.use.parameter: own for own in reversed(residuals)}
    firsts = [own for own in residuals if own is by_parameter[own.use.parameter]]
    decays = [
        Fix(names=(own.use.parameter,), setting="weight_decay", exponent=-_decay_growth(own))
        for own in firsts
    ]
    gradients = [
        GradientGrowth(
            name=own.use.parameter,
            entry=_gradient_growth(own),
            count=own.use.fan_in + own.use.fan_out,
        )
        for own in firsts
    ]
    fixes = _merged([*changes.fixes, *found.fixes, *decays])
    return Changes(base=changes.base, fixes=fixes, gradients=tuple(gradients))


def _after(own: Residual, fixes: Sequence[Fix], model: Sequence[Residual]) -> Residual:
    """The settings of a use once the fixes are applied."""
    aliases = {other.use.name for other in model if other.use.parameter == own.use.parameter}
    use = "readout" if own.use.is_head else "embedding"

    def change(setting: Setting, names: set[str]) -> float:
        chosen = (fix for fix in fixes if fix.setting == setting and fix.use in ("", use))
        return sum(fix.exponent for fix in chosen if names.intersection(fix.names))

    decay = change("weight_decay", aliases)
    return replace(
        own,
        multiplier=own.multiplier + change("multiplier", {own.use.name}),
        lr=(own.lr or 0.0) + change("lr", aliases),
        weight_decay=None if own.weight_decay is None else own.weight_decay + decay,
        coupled_decay=None if own.coupled_decay is None else own.coupled_decay + decay,
    )


def _gradient_growth(own: Residual) -> float:
    """Under muP, the backward signal at each of n outputs goes as 1/n."""
    return own.multiplier - own.use.fan_out


def _decay_growth(own: Residual) -> float:
    """A check lets decay fade with width, but a proxy must have as much of it as its target."""
    if own.coupled_decay is not None:  # It is added to the gradient, and must keep in step with it.
        summed = own.use.fan_in if own.use.role is Role.READOUT else own.use.fan_in / 2
        weight = -summed - own.multiplier
        return plain_error(own.use, own.coupled_decay + weight - _gradient_growth(own))
    if own.weight_decay is None:
        return 0.0
    lr = (own.lr or 0.0) if own.rule.decay_follows_lr else 0.0
    return plain_error(own.use, own.weight_decay + lr)


def _exponents(fixes: Iterable[Fix]) -> dict[tuple[Fix, str], float]:
    """The sum for each setting of each name. The key's fix says only which setting that is."""
    exponents: dict[tuple[Fix, str], float] = defaultdict(float)
    for fix in fixes:
        for name in fix.names:
            if fix.exponent:
                exponents[replace(fix, names=(), exponent=0.0), name] += fix.exponent
    return exponents


def _merged(fixes: Iterable[Fix]) -> tuple[Fix, ...]:
    """One fix for all the names that share a setting and an exponent."""
    names = defaultdict(list)
    for (fix, name), exponent in _exponents(fixes).items():
        if abs(exponent) >= SAME:
            names[replace(fix, exponent=exponent)].append(name)
    return tuple(replace(fix, names=tuple(own)) for fix, own in names.items())
