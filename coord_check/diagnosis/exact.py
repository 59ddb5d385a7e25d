"""From the rows of an exact check to residuals, and what they mean for the verdict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import median

import numpy as np
import pandas as pd

from ..._base.names import display, module_of
from ..fitting.curves import Curve
from ..fitting.fit import Fit
from ..report import Finding
from ..schema.kinds import EXEMPTIONS, OBSTACLES
from ..schema.quantities import TWIN
from ..schema.twin import Status, TwinRows, read_twin
from .causes import findings
from .readings import Diagnosis, Reading, exemption, finding, findings_of
from .residuals import Residual, Role, simplest
from .tolerances import HALFWAY, NEAR, SAME

Notes = dict[str, list[str]]
"""By the key of a wording, the names that it is about."""
_FLOOR = "rates-overwritten/floor"


def twin_residuals(data: pd.DataFrame) -> list[Residual]:
    """Each use's errors as measured, or nothing if no twin trained."""
    clipping = _clipping(uses := read_twin(data)[0])
    return [_residual(use, clipping) for use in uses]


def judge_twin(data: pd.DataFrame) -> Diagnosis:
    """Its ``growth`` is that of one draw of the real models, at init."""
    uses, outputs, stop = read_twin(data)
    marks = {mark for use in uses for mark in use.values}
    if "starts_as_sgd" in marks or not marks & {"step", *OBSTACLES}:
        kind = "starts-as-sgd" if "starts_as_sgd" in marks else "nothing-trained"
        return Diagnosis(blocker=_stopped(stop) if stop else finding(kind))
    clipping, notes = _clipping(uses), defaultdict[str, list[str]](list)
    residuals = [_accepted(use, _residual(use, clipping), notes) for use in uses]
    found = Diagnosis(faults=findings(_with_epsilon(uses, residuals, notes)))
    found.obstacles += [_stopped(stop)] if stop else []
    spectral = (_reading(use, "spectral", 1, HALFWAY) for use in uses if use.power("spectral"))
    found.faults += findings_of("grows-at-init/spectral", (r for r in spectral if r.grows))
    floors = findings_of(_FLOOR, filter(None, map(_floor, filter(_has_high_floor, uses))))
    found.faults += floors
    for use in uses:
        for key in _remarks(use, clipping):
            if not (floors and key == _FLOOR):
                notes[key].append(use.name)
    for key, names in notes.items():
        if key in EXEMPTIONS:
            found.exemptions.append(exemption(key, names))
        else:
            others = found.obstacles if key in OBSTACLES else found.warnings
            note = finding(key, (), names, where=names[0], reason="its updates depart from it")
            (found.faults if key == Status.STALLED.value else others).append(note)
    grown = jumps({output.name: output.power("activation") or 0.0 for output in outputs})
    growing = [output for output in outputs if module_of(output.name) in grown]
    found.growth = findings_of(
        "grows-at-init", (_reading(o, "activation", 1, HALFWAY) for o in growing)
    )
    return found


def jumps(growth: Mapping[str, float]) -> list[str]:
    """The modules whose real outputs grow clearly more than all before them.

    One draw of a narrow model drifts from layer to layer, but a mistake comes at once.
    """
    found, level = [], 0.0
    for name, power in growth.items():
        found += [module_of(name)] * (power > level + HALFWAY)
        level = max(level, power)
    return found


def _stopped(row: TwinRows) -> Finding:
    (key,), (name, _, reason) = row.values, row.name.partition(": ")
    return finding(key, (), [name] * bool(name), where=display(name), reason=reason)


def _reading(use: TwinRows, quantity: str, t: int, allowed: float = SAME) -> Reading:
    power = use.power(quantity, t) or 0.0
    curve = Curve(np.array(use.widths), np.array([use.values[quantity][t]]))
    return Reading(use.name, TWIN + quantity, t, Fit(power, power, power), -allowed, allowed, curve)


def _clipping(uses: list[TwinRows]) -> dict[int, float]:
    """By step, the power of width by which clipping scaled all gradients."""
    steps = {t for use in uses for t in use.steps}
    return {t: median(u.power("clipping", t) or 0.0 for u in uses if t in u.steps) for t in steps}


def _residual(use: TwinRows, clipping: dict[int, float]) -> Residual:
    """Its step is the first that is off, or else the first."""
    gradient_power, weight_power = use.setting("gradient_power"), use.setting("weight_power")
    errors = {t: (use.power("step", t) or 0.0) - gradient_power * clipping[t] for t in use.steps}
    first = min(errors, default=0)
    t, error = next(((t, e) for t, e in errors.items() if abs(e) > SAME), (first, 0.0))
    # Where a multiplier stood in for the repair of the weight, it has changed the step too.
    error += (use.power("repaired") or 0.0) * (1 + gradient_power - weight_power)
    init = use.power("init")
    return Residual(
        name=use.name,
        role=next(role for role in Role if role.value in use.values),
        init=None if init is None else simplest(init),
        step=simplest(error) if errors else None,
        multiplier=simplest(use.power("multiplier") or 0.0),
        gradient_power=gradient_power,
        weight_power=weight_power,
        lr=use.power("lr", t),
        built_lr=use.power("lr", first) if t > first else use.power("built_lr"),
        fan_in=use.power("fan_in") or 0.0,
        fan_out=use.power("fan_out") or 0.0,
        tied=use.tied,
        init_evidence=None if init is None else _reading(use, "init", 1),
        step_evidence=_reading(use, "step", t) if errors else None,
    )


def _accepted(use: TwinRows, found: Residual, notes: Notes) -> Residual:
    """The residual without what does no harm at any width, or has no cause."""
    init, step, is_added = found.init or 0.0, found.step or 0.0, "added" in use.values
    is_later = found.step_evidence and found.step_evidence.t > use.steps[0]
    if is_added and step and found.multiplier * (1 + found.gradient_power) - SAME < step < 0:
        notes["bias-behind-multiplier"].append(use.name)
        found = replace(found, step=0.0)
    elif is_later and abs(step) < 0.5 - SAME and found.lr == found.built_lr:
        notes[Status.MISMATCH.value].append(use.name)  # An optimizer's state may drift apart.
        found = replace(found, step=0.0)
    # A small start tends to a zero init, from which only SGD is slow to recover.
    is_small = init < 0 and not found.step and found.gradient_power < 0.5
    if "magnified" in use.values and not init:  # It has too few entries to be sure.
        notes["twin-mismatch/term"].append(use.name)
    if use.power("repaired") or not init or "magnified" in use.values:
        return found
    if found.role is Role.READOUT and is_small:
        notes["readout-init/small"].append(use.name)
    elif found.role is Role.INNER and (is_small or 0 < init < 0.5 + SAME):
        notes["fixed-inner-size"].append(use.name)
    elif not (is_added and init < 0):
        return found
    return replace(found, init=0.0)


def _with_epsilon(uses: list[TwinRows], residuals: list[Residual], notes: Notes) -> list[Residual]:
    """Behind a zero init gradients start far too small, so only the first to learn count."""
    start = min((t for use in uses for t in use.steps), default=0)
    effects = {
        at: use.power("epsilon", start) or 0.0
        for at, use in enumerate(uses)
        if start in use.steps and residuals[at].role is not Role.FIXED
    }
    is_swamped = median(effects.values() or [0.0]) < -HALFWAY
    residuals = list(residuals)
    for at, effect in effects.items():
        if effect < -SAME and is_swamped and not residuals[at].step:
            evidence = _reading(uses[at], "epsilon", start)
            residuals[at] = replace(residuals[at], step=effect, epsilon=1, step_evidence=evidence)
        elif effect < -SAME and residuals[at].role is Role.HIDDEN:
            notes["epsilon-near-gradient"].append(uses[at].name)
    return residuals


def _floor(use: TwinRows) -> Reading | None:
    """The learning rate at which the schedule will end, over that of the last step seen."""
    t = max(use.steps, default=0)
    floor, lr = use.power("lr_floor", t), use.power("lr", t)
    if floor is None or lr is None or abs(floor - lr) <= SAME:
        return None
    curve = Curve(np.array(use.widths), np.divide([use.values["lr_floor"][t]], use.values["lr"][t]))
    return Reading(use.name, TWIN + "lr_floor", t, Fit(*[floor - lr] * 3), -SAME, SAME, curve)


def _has_high_floor(use: TwinRows) -> bool:
    """One that is far below the wide model's learning rate is only worth a warning."""
    return use.setting("lr_floor") > NEAR * max(use.setting("built_lr"), use.setting("lr"))


def _remarks(use: TwinRows, clipping: dict[int, float]) -> Iterator[str]:
    yield from (status.value for status in Status if status.value in use.values)
    yield from ["hidden-init/part"] * ("part" in use.values)
    yield from ["twin-mismatch/part"] * ("normed_part" in use.values)
    yield from ["vector-init/uncopied"] * ("uncopied" in use.values)
    # Learning rates are doubles, so a floor that all groups share shows long before it matters.
    lrs = [lr for lr in use.values.get("lr", {}).values() if min(lr) > 0]
    ratios = [wide / narrow for narrow, wide in lrs if float(np.float32(wide)) != wide]
    if _floor(use) or (ratios and 1e-13 < max(ratios) / min(ratios) - 1 < SAME):
        yield _FLOOR
    for t in use.steps[:1]:
        lr, decay = use.power("lr", t), use.power("weight_decay", t)
        is_scaled = lr is not None and decay is not None and abs(lr + decay) > SAME
        if is_scaled or "own_decay" in use.values:
            yield "decay-changes-with-width"
        if use.setting("l2_decay"):
            yield "coupled-decay"
        if (clipped := abs(use.setting("gradient_power") * clipping[t])) > SAME:
            yield "clipping-changes-with-width" if clipped < HALFWAY else Status.MISMATCH.value
