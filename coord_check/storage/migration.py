"""Reading what format 1 stored otherwise than today's format. Nothing else knows of it.

Its twin is rows ``twin_*``. A power is 1 at the narrow width and k**power at the wide one, a mark
is a row at the wide width alone, and the reason for an early stop is the name of call -1.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

import pandas as pd

from ..schema.quantities import TWIN
from ..schema.supplement import Schedule, Supplement, Track
from ..schema.twin import (
    Cause,
    Obstacle,
    Pair,
    Status,
    TwinResult,
    TwinScale,
    TwinStep,
    TwinUse,
    exponent,
)
from ..schema.uses import Use

_STATUSES = {
    "twin-mismatch": Status.MISMATCH,
    "noisy/init": Status.FEW_ENTRIES,
    "not-trained-when-wide": Status.STALLED,
    "update-too-small": Status.TOO_SMALL,
    "no-gradient-yet": Status.LATE,
    "not-in-optimizer": Status.NO_OPTIMIZER,
    "frozen": Status.FROZEN,
    "unused": Status.UNUSED,
    "zero lr": Status.NO_LR,
    "no gradient": Status.NOISE,
}
_SETTINGS = (
    *("lr", "built_lr", "weight_decay", "l2_decay"),
    *("gradient_power", "weight_power", "starts_as_sgd"),
)


def with_update_rules(data: pd.DataFrame) -> pd.DataFrame:
    """The earliest recordings show SGD only by ``momentum``, and Adam only by ``eps``."""
    quantity = data["quantity"]
    if (quantity == "gradient_power").any():
        return data
    signs = data[quantity.isin(["momentum", "eps"])]
    signs = signs.drop_duplicates([*data.columns[:3], "module"])
    is_sgd = signs["module"].isin(data["module"][quantity == "momentum"])
    rule = {"gradient_power": is_sgd.astype(float), "weight_power": 0.0, "entrywise": 1.0}
    rows = [signs.assign(quantity=name, l1=value) for name, value in rule.items()]
    return pd.concat([data, *rows], ignore_index=True) if len(signs) else data


def is_format_1(twin_rows: pd.DataFrame) -> bool:
    return not (twin_rows["quantity"] == TWIN + "size").any()


@dataclass
class _Rows:
    """Those of one call, as ``values[quantity][t]``."""

    k: float
    name: str = ""
    tied: str | None = None
    values: dict[str, dict[int, Pair]] = field(default_factory=dict)

    def power(self, quantity: str, t: int = 1) -> float | None:
        pair = self.values.get(quantity, {}).get(t)
        return None if pair is None else exponent(pair[1], pair[0], self.k)


def supplement_from(rows: pd.DataFrame, axis: str) -> Supplement:
    """From the rows ``twin_*`` of format 1."""
    narrow, wide = rows[axis].min().item(), rows[axis].max().item()
    calls: dict[int, _Rows] = defaultdict(lambda: _Rows(wide / narrow))
    outputs: dict[str, _Rows] = defaultdict(lambda: _Rows(wide / narrow))
    columns = (rows[key].tolist() for key in (axis, "quantity", "module", "call", "t", "l1"))
    for width, quantity, name, call, t, value in zip(*columns, strict=True):
        quantity = quantity.removeprefix(TWIN)
        if quantity.endswith("_class"):
            continue
        owner = outputs[name] if quantity == "activation" else calls[call]
        setattr(owner, "tied" if quantity == "tied" else "name", name)
        few, many = owner.values.setdefault(quantity, {}).get(t, (0.0, 0.0))
        owner.values[quantity][t] = (few, value) if width == wide else (value, many)
    stop = calls.pop(-1, None)
    ordered = [calls[call] for call in sorted(calls)]
    scales = [own for own in ordered if own.values.keys() & {"attention", "scalar"}]
    uses = [own for own in ordered if own not in scales]
    twin = TwinResult(
        widths=(narrow, wide),
        uses=tuple(map(_use, uses)),
        scales=tuple(map(_scale, scales)),
        outputs={name: own.values["activation"][1] for name, own in outputs.items()},
        obstacle=_obstacle(stop) if stop else None,
    )
    return Supplement(twin=twin, schedule=_schedule(uses, twin.widths) if uses else None)


def _obstacle(stop: _Rows) -> Obstacle:
    place, _, reason = stop.name.partition(": ")
    return Obstacle(Cause.NO_TWIN if "no-twin" in stop.values else Cause.MISMATCH, place, reason)


def _scale(rows: _Rows) -> TwinScale:
    is_attention = "attention" in rows.values
    return TwinScale(module=rows.name, error=rows.power("init") or 0.0, is_attention=is_attention)


def _use(rows: _Rows) -> TwinUse:
    marks = rows.values
    use = Use(name=rows.name, parameter=rows.tied or rows.name, tied=rows.tied)
    use = replace(use, fan_in=rows.power("fan_in") or 0.0, fan_out=rows.power("fan_out") or 0.0)
    use = replace(use, is_matrix="vector" not in marks, is_added="added" in marks)
    return TwinUse(
        use=replace(use, is_last="readout" in marks),
        init=rows.power("init"),
        multiplier=rows.power("multiplier") or 0.0,
        repaired=rows.power("repaired") or 0.0,
        spectral=rows.power("spectral"),
        smaller_part=rows.power("part") or rows.power("normed_part") or 0.0,
        uncopied=rows.power("uncopied") or 0.0,
        is_magnified="magnified" in marks or "normed_part" in marks,
        own_decay=-1 if "own_decay" in marks else 0,
        steps=tuple(_step(rows, t) for t in sorted(marks.get("step", ()))),
        status=next((status for mark, status in _STATUSES.items() if mark in marks), None),
    )


def _step(rows: _Rows, t: int) -> TwinStep:
    series = {key: rows.values.get(key, {}) for key in _SETTINGS}
    steps = {key: 1 if key == "built_lr" else t for key in series}
    return TwinStep(
        t=t,
        error=rows.power("step", t) or 0.0,
        epsilon=rows.power("epsilon", t) or 0.0,
        clipping=rows.power("clipping", t) or 0.0,
        settings={key: own[steps[key]] for key, own in series.items() if steps[key] in own},
    )


def _schedule(uses: list[_Rows], widths: Pair) -> Schedule:
    """A scheduler's floor, where one was read, is taken for one more step."""
    steps = sorted({t for own in uses for t in own.values.get("lr", ())})
    tracks = []
    for own in uses:
        lrs = [own.values.get("lr", {}).get(t, (0.0, 0.0)) for t in steps]
        floors = list(own.values.get("lr_floor", {}).values())
        tracks.append(Track(names=(own.name,), lrs=(*lrs, *(floors or lrs)[-1:])))
    after = [t + 1 for t in steps[-1:]]
    return Schedule(sizes=widths, steps=(*steps, *after), tracks=tuple(tracks))
