"""From residuals to causes, with the fewest fixes that together remove them all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..._base.roles import Role
from ..schema.fixes import Fix, Setting
from ..tolerances import SAME
from . import kinds
from .kinds import Kind
from .observations import Observation, observed
from .readings import Reading
from .residuals import Residual, ScaleResidual, plain_error, simplest

Errors = dict[Setting, float]
"""By how much each setting is too large, the one that names the fault first."""

_INITS = {
    Role.INPUT: kinds.INPUT_INIT,
    Role.HIDDEN: kinds.HIDDEN_INIT,
    Role.READOUT: kinds.READOUT_INIT,
    Role.VECTOR: kinds.VECTOR_INIT,
    Role.FIXED: kinds.VECTOR_INIT,
}
_RATES = {
    Role.INPUT: kinds.INPUT_RATE,
    Role.READOUT: kinds.READOUT_RATE,
    Role.VECTOR: kinds.VECTOR_RATE,
    Role.FIXED: kinds.FIXED_RATE,
}
# The model's faults disturb the updates, and a wrong attention scale disturbs least.
_BODY, _HEAD, _GROWING_STEP, _VANISHING_STEP, _DECAY, _ATTENTION = range(6)


@dataclass(frozen=True, kw_only=True)
class _Fault:
    kind: Kind
    name: str
    errors: Errors
    rank: int
    evidence: tuple[Reading | None, ...]
    is_exact: bool
    use: Any = ""
    """Which use of a tied table, where both have one name."""

    @property
    def grows(self) -> bool:
        return next(iter(self.errors.values()), 0.0) > 0 or (
            not self.errors and self.rank == _GROWING_STEP
        )


def causes(residuals: Sequence[Residual], scales: Sequence[ScaleResidual]) -> list[Observation]:
    """The faults behind residuals in forward order: root cause first, like ones merged."""
    is_standard = _is_standard(residuals)
    ordered = sorted(residuals, key=lambda own: not _grows(own)) if is_standard else residuals
    faults = [fault for residual in ordered for fault in _faults(residual, residuals)]
    faults += [_scale_fault(scale) for scale in scales if scale.error]
    if is_standard:
        faults = [_as_standard(fault) if fault.errors else fault for fault in faults]
    groups = defaultdict(list)
    for fault in sorted(faults, key=lambda fault: fault.rank):
        groups[fault.kind, fault.grows or fault.kind.has_both_signs].append(fault)
    return [_merged(group) for group in groups.values()]


def _as_standard(fault: _Fault) -> _Fault:
    evidence = fault.evidence[::-1] if "init" in list(fault.errors)[:1] else fault.evidence
    return replace(fault, kind=kinds.STANDARD_PARAMETRIZATION, rank=_BODY, evidence=evidence)


def _scale_fault(scale: ScaleResidual) -> _Fault:
    setting: Setting = "attention_scale" if scale.is_attention else "multiplier"
    return _Fault(
        kind=kinds.ATTENTION_SCALE if scale.is_attention else kinds.STRAY_MULTIPLIER,
        name=scale.module,
        errors={setting: scale.error},
        rank=_ATTENTION if scale.is_attention else _BODY,
        evidence=(scale.evidence,),
        is_exact=scale.is_exact,
    )


def _faults(own: Residual, model: Sequence[Residual]) -> Iterator[_Fault]:
    use, errors = own.use, _errors(own, model)
    in_model = _HEAD if use.is_head else _BODY
    in_step = _VANISHING_STEP if (own.step or 0) < 0 else _GROWING_STEP
    by_step, by_init = (
        (own.step_evidence, own.init_evidence),
        (own.init_evidence, own.step_evidence),
    )

    def fault(kind: Kind, errors: Errors, rank: int, evidence: Any) -> _Fault:
        about: dict[str, Any] = {
            "name": use.name,
            "is_exact": own.is_exact,
            "use": _tied_use(own, model),
        }
        return _Fault(kind=kind, errors=errors, rank=rank, evidence=evidence, **about)

    decay = _decay_error(own, errors.get("lr", 0.0)) if not use.tied else {}
    if decay and _decay_error(own, 0.0):
        yield fault(kinds.DECAY_GROWS, decay, _DECAY, (own.decay_evidence,))
        decay = {}
    # Mending a multiplier changes the gradient that epsilon has to follow.
    eps = own.epsilon + errors.get("multiplier", 0.0)
    if own.epsilon_evidence and not use.tied and eps > 0:
        yield fault(kinds.EPSILON, {"eps": eps}, _VANISHING_STEP, (own.epsilon_evidence,))
    if _coupled_decay_grows(own):
        yield fault(kinds.COUPLED_DECAY, {}, _DECAY, ())
    if "multiplier" in errors:
        if overwritten := _overwritten(own):
            yield fault(kinds.RATES_OVERWRITTEN, {"lr": overwritten}, in_step, by_step)
            errors = _nonzero(errors | {"lr": errors.get("lr", 0.0) - overwritten})
        yield fault(_multiplier_kind(own, errors["multiplier"]), errors | decay, in_model, by_step)
        return
    if "init" in errors:
        kind = kinds.HIDDEN_INIT if use.is_inner else _INITS[use.role]
        yield fault(kind, {"init": errors["init"]}, in_model, by_init)
    if "lr" in errors and _has_usual_lr(own):
        yield fault(kinds.UPDATE_SIZE, {}, in_step, by_step)
    elif "lr" in errors:
        kind = _lr_kind(own, errors["lr"], model)
        yield fault(kind, {"lr": errors["lr"], **decay}, in_step, by_step)


def _tied_use(own: Residual, model: Sequence[Residual]) -> str:
    if own.use.tied == own.use.name:
        return "readout"
    is_read_out = any(other.use.tied == other.use.name == own.use.name for other in model)
    return "embedding" if is_read_out else ""


def _errors(own: Residual, model: Sequence[Residual]) -> Errors:
    """The fewest settings that account for the residual.

    A multiplier that is off by e shifts the init by e and the step by e x leverage, so there is a
    line of equivalent fixes. Of two that are equally short, the one nearer the usual form wins.
    """
    use, leverage = own.use, own.rule.leverage
    embeddings = (o for o in model if o.use.name == use.tied and o.use.role is Role.INPUT)
    if embedding := next(embeddings, None):  # Its init and its lr are the embedding's to mend.
        shared = _errors(embedding, model)
        init = 0.0 if own.init is None else own.init - shared.get("init", 0)
        step = 0.0 if own.step is None else own.step - shared.get("lr", 0)
        return _nonzero({"multiplier": init if abs(init) >= SAME else step / (leverage or 1)})

    def errors(multiplier: float) -> Errors:
        init = 0.0 if own.init is None else own.init - multiplier
        lr = 0.0 if own.step is None else own.step - multiplier * leverage
        return _nonzero({"multiplier": multiplier, "init": init, "lr": lr})

    def cost(multiplier: float) -> tuple[int, float]:
        found = errors(multiplier)  # An overwritten learning rate has to be mended in any case.
        left = _nonzero(found | {"lr": found.get("lr", 0.0) - _overwritten(own)})
        return len(left), abs(own.multiplier - multiplier - usual)

    usual = -use.fan_in if use.is_head else 0.0
    choices = [0.0, own.multiplier - usual]
    # A multiplier may be out of sight, but then it leaves the learning rate looking right.
    is_unseen = own.step is not None and _same(own.lr, own.usual_lr(own.rule.gradient_power, 0))
    if own.init and (own.multiplier or is_unseen or use.role is Role.READOUT):
        choices.append(own.init)
    return errors(min(choices, key=cost))


def _has_usual_lr(own: Residual) -> bool:
    """Then something else disturbs the step, and another learning rate would only hide it."""
    is_known = own.rule.is_entrywise and not own.rule.weight_power
    return is_known and _same(own.lr, own.usual_lr(own.rule.gradient_power, own.multiplier))


def _overwritten(own: Residual) -> float:
    """The part of the step's error that comes from a learning rate other than the group's own."""
    if own.lr is None or own.built_lr is None or not own.step or own.use.tied:
        return 0.0
    change = simplest(own.lr - own.built_lr)
    return change if abs(change) >= SAME and abs(own.step - change) < abs(own.step) else 0.0


def _decay_error(own: Residual, lr_error: float) -> Errors:
    """By how much the shrinkage in each step grows, once the learning rate is right."""
    if own.weight_decay is None or own.lr is None:
        return {}
    growth = own.weight_decay
    if own.rule.decay_follows_lr:
        growth += own.lr - lr_error
    growth = plain_error(own.use, growth)
    return {"weight_decay": growth} if growth > 0 else {}


def _coupled_decay_grows(own: Residual) -> bool:
    """Whether decay x weight gains on the gradient, to which it is added."""
    if own.coupled_decay is None or own.use.role is Role.FIXED:
        return False
    summed = own.use.fan_in if own.use.role is Role.READOUT else own.use.fan_in / 2
    weight, gradient = -summed - own.multiplier, own.multiplier - own.use.fan_out
    return own.coupled_decay + weight - gradient >= SAME


def _nonzero(errors: Errors) -> Errors:
    return {setting: error for setting, error in errors.items() if abs(error) >= SAME}


def _same(first: float | None, second: float) -> bool:
    return first is not None and abs(first - second) < SAME


def _multiplier_kind(own: Residual, error: float) -> Kind:
    if own.use.is_head:
        return kinds.READOUT_MULTIPLIER_MISSING if error > 0 else kinds.READOUT_MULTIPLIER_DOUBLED
    if own.use.is_inner and own.multiplier <= 0:
        return kinds.INNER_MULTIPLIER_MISSING if error > 0 else kinds.INNER_MULTIPLIER_DOUBLED
    return kinds.STRAY_MULTIPLIER


def _lr_kind(own: Residual, error: float, model: Sequence[Residual]) -> Kind:
    if own.lr is not None and _same(own.built_lr, own.lr - error):
        return kinds.RATES_OVERWRITTEN
    trained = [other for other in model if other.step is not None]
    sized = [other for other in trained if other.use.role in (Role.INPUT, Role.HIDDEN, Role.VECTOR)]
    hidden = [other for other in sized if other.use.role is Role.HIDDEN]
    opposite = 1 - own.rule.gradient_power
    if 0 < len(hidden) < len(sized) and all(
        _same(other.lr, other.usual_lr(opposite, other.multiplier)) for other in sized
    ):
        return kinds.ADAM_RULES_UNDER_SGD if own.rule.is_sgd else kinds.SGD_RULES_UNDER_ADAM
    if own.use.role is not Role.HIDDEN and not own.use.is_inner:
        return _RATES[own.use.role]
    if _same(own.lr, 0) and error > 0:
        scaled = sum(not other.step and not _same(other.lr, 0) for other in hidden)
        return (
            kinds.TENSOR_LEFT_OUT if 0 < len(hidden) <= 2 * scaled else kinds.HIDDEN_RATE_UNSCALED
        )
    if own.lr is not None and own.lr < 0 and _same(own.lr, -error):
        return kinds.HIDDEN_RATE_HALF_SCALED
    if error < 0 and _same(own.lr, 2 * error):
        return kinds.HIDDEN_RATE_SCALED_TWICE
    return kinds.HIDDEN_RATE


def _grows(own: Residual) -> bool:
    return (own.use.role is Role.HIDDEN or own.use.is_head) and (own.step or 0) > 0


def _is_standard(model: Sequence[Residual]) -> bool:
    """SP has multipliers of its own, such as sqrt(width) on embeddings, but none that shrinks."""
    return any(map(_grows, model)) and all(
        _same(own.lr or 0, 0)
        and _same(own.built_lr or 0, 0)
        and own.multiplier > -SAME
        and (not own.use.is_head or own.init is None or own.init > 0)
        for own in model
    )


def _merged(faults: list[_Fault]) -> Observation:
    first = faults[0]
    groups: dict[tuple[Setting, float, Any], dict[str, None]] = defaultdict(dict)
    for fault in faults:
        for setting, error in fault.errors.items():
            use = fault.use if setting == "multiplier" else ""
            groups[setting, simplest(-error), use][fault.name] = None
    fixes = [
        Fix(names=tuple(names), setting=setting, exponent=exponent, use=use)
        for (setting, exponent, use), names in groups.items()
    ]
    cited = sorted(filter(None, first.evidence), key=lambda reading: not reading.is_out)
    found = observed(first.kind, cited, (fault.name for fault in faults), fixes)
    return replace(found, grows=first.grows, is_exact=all(own.is_exact for own in faults))
