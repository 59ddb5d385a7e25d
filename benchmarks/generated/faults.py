"""Faults to plant. Each gives the faulty case, or None if it does not fit this one."""

import math
from dataclasses import replace

from .case import LARGE_EPS, TIED_READOUT, attentions, declared
from .loops import LATE_STEP, Loop
from .optimizers import OPTIMIZERS
from .scaling import errors

POWERS = (-1, -0.5, 0.5, 1)


def _untouched(case):
    """Two faults in one block may cancel, so the second goes elsewhere."""
    touched = {_part(name) for name, _, _ in case.changes}
    if case.style.is_tied and touched & {"stem", "head"}:
        touched |= {"stem", "head"}
    return [(n, weight) for n, _, weight in declared(case.widest) if _part(n) not in touched]


def _part(name):
    return ".".join(name.split(".")[: 2 if name.startswith("blocks") else 1])


def _on_one(rng, case, setting, fits):
    names = [name for name, weight in _untouched(case) if fits(weight)]
    return case.changed([(rng.choice(names), setting, rng.choice(POWERS))]) if names else None


def one_lr(rng, case):
    return _on_one(rng, case, "lr", lambda weight: True)


def one_init(rng, case):
    """An inner layer may start as a hidden one or as a readout does, so its init is left alone."""
    roles = ("input", "hidden")
    return _on_one(rng, case, "init", lambda w: w.role in roles and w.std and not w.is_normed)


def one_multiplier(rng, case):
    return _on_one(rng, case, "multiplier", lambda w: w.takes_multiplier and not w.is_normed)


def lrs_of_a_role(rng, case):
    role, power = rng.choice(["hidden", "hidden", "input", "vector"]), rng.choice(POWERS)
    return case.changed([(name, "lr", power) for name, w in _untouched(case) if w.role == role])


def hidden_inits(rng, case):
    fitting = (n for n, w in _untouched(case) if w.role == "hidden" and not w.is_normed)
    return case.changed([(name, "init", 0.5) for name in fitting])


def readout(rng, case):
    if case.style.head == "weight-normed":
        return case.changed([("head.gain", "init", 0.5), ("head.gain", "lr", 0.5)])
    if case.style.head == "plain" and rng.random() < 0.4:
        return case.changed([("head.weight", "init", rng.choice([0.5, 1]))])
    return case.changed([(TIED_READOUT, "multiplier", rng.choice([1, 1, 0.5, -1]))])


def attention_scale(rng, case):
    touched = {_part(name) for name, _, _ in case.changes}
    found = [(name, own) for name, own in attentions(case.widest) if _part(name) not in touched]
    return case.changed([(n, "attention_scale", 0.5 if own.grows else -0.5) for n, own in found])


def other_optimizers_rates(rng, case):
    """SGD's learning rates under Adam, and Adam's under SGD."""
    if case.optimizer not in ("adam", "adamw", "sgd", "nesterov") or case.changes:
        return None
    m, changes = case.widest.m, []
    for name, _, weight in declared(case.widest):
        other, _ = OPTIMIZERS["adam" if case.rule(weight).follows_gradient else "sgd"]
        step = errors(weight, other, case.settings(name, weight, m), m)["step"]
        changes.append((name, "lr", -step))
    return case.changed(changes)


def epsilon(rng, case):
    fits = OPTIMIZERS[case.optimizer][0].has_eps and case.form != "one init"
    return replace(case, eps=LARGE_EPS, scales_eps=False) if fits else None


def growing_decay(rng, case):
    hidden = [name for name, w in _untouched(case) if w.role == "hidden"]
    return replace(case, decay=0.1, scales_decay=True).changed(
        [(name, "weight_decay", 1) for name in hidden]
    )


def coupled_decay(rng, case):
    fits = case.optimizer == "adam" and case.form != "one init"
    return replace(case, decay=0.1, is_decay_coupled=True) if fits else None


def _scales_rates(case):
    m = case.widest.m
    rates = [case.settings(name, weight, m).lr for name, _, weight in declared(case.widest)]
    return any(abs(math.log(rate, m)) > 0.4 for rate in rates)


def overwritten_rates(rng, case):
    if case.changes or not _scales_rates(case):
        return None
    loop = replace(case.loop or Loop(), writes_from=rng.choice([1, 1, LATE_STEP]))
    return replace(case, loop=loop, schedule="constant")


def shared_floor(rng, case):
    fits = _scales_rates(case) and not case.changes and not (case.loop and case.loop.writes_from)
    return replace(case, schedule="shared floor") if fits else None


def cap_before_multiplier(rng, case):
    return replace(case, style=replace(case.style, cap="before"))


def z_loss_before_multiplier(rng, case):
    return replace(case, style=replace(case.style, z_loss="before", returns_loss=True))


FAULTS = {
    one_lr: 5,
    one_init: 4,
    one_multiplier: 4,
    lrs_of_a_role: 3,
    hidden_inits: 1,
    readout: 4,
    attention_scale: 5,
    other_optimizers_rates: 2,
    epsilon: 2,
    growing_decay: 1,
    coupled_decay: 4,
    overwritten_rates: 2,
    shared_floor: 1,
    cap_before_multiplier: 0.7,
    z_loss_before_multiplier: 0.5,
}
"""With their weights in the draw."""


def planted(rng, case):
    """With one more fault, of a kind that it does not have."""
    while True:
        (fault,) = rng.choices(list(FAULTS), list(FAULTS.values()))
        faulty = None if fault.__name__ in case.faults else fault(rng, case)
        if faulty is None or faulty.is_mup:
            continue
        before, after = ((own.wrong_settings(), own.has_wrong_code) for own in (case, faulty))
        if before != after:
            return replace(faulty, faults=(*case.faults, fault.__name__))
