"""``forecast``: runs -> ladder -> trends, with their back-tests -> report."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..._base.storage.json_files import to_json_value
from ..._base.versions import versions
from ...coord_check import Verdict
from ..grid import is_number, spell_count
from ..run_table import Runs, Source
from . import findings
from .curves import Curves, Progress, read_log
from .ladder import FLOPS, LENGTHS, SIZES, TUNED, Ladder
from .report import Forecast, ForecastReport, Setting
from .sources import Gathered, difference, gather
from .trends import Trend, loss_trend, setting_trend

_FURTHEST = 1e5
"""A target this many times beyond the runs is given in another unit than they are."""


def forecast(
    source: Source | Sequence[Source],
    at: Mapping[str, float] | Sequence[Mapping[str, float]],
    *,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, Any] | None = None,
    log: Source | None = None,
    steps: int | None = None,
) -> ForecastReport:
    """Forecast a large run's loss, curve and best settings from smaller runs.

    Args:
        source: A DataFrame, a CSV or JSON Lines, the folder of a sweep or of several, or a list
            of those.
        at: The target, as in ``{"params": 7e9, "tokens": 1.4e11}`` or ``{"width": 4096}``, or a
            list of targets. The law is fitted against the sizes that they name.
        columns: By our name for a column, the table's own, as in ``{"loss": "val/loss"}``.
        where: Keep only the rows that have these values.
        log: The log so far of the run at the first target: ``loss``, with ``fraction``,
            ``tokens`` or ``step``.
        steps: The length of that whole run, for a log that counts steps.
    """
    targets = _checked([at] if isinstance(at, Mapping) else at)
    if steps is not None and (log is None or not is_number(steps) or not steps >= 1):
        raise ValueError("--steps is the length of the run in --log: give both, and at least 1.")
    logged = None if log is None else read_log(log, columns or {}, steps, targets[0].get("tokens"))
    return _report(gather(source, columns or {}, where or {}), targets, logged)


def forecast_target(
    source: Source,
    sizes: Mapping[str, Any],
    *,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, Any] | None = None,
    config: Mapping[str, Any] | None = None,
) -> ForecastReport:
    """The forecast for ``Target.target``, against those of its sizes that the runs give.

    Args:
        config: The proxy's. The runs must then be a sweep of the same model and data.
    """
    gathered = gather(source, columns or {}, where or {})
    training = ("parametrization", "scaling", "optimizer.name")
    if config and (key := difference(gathered.config, to_json_value(config), *training)):
        raise ValueError(f"The sweep in {source} has another `{key}`.")
    found = {*gathered.runs.frame}
    found |= {"tokens"} if {"params", "compute"} <= found else set()
    own = {**sizes, "params": sizes["parameters"], "examples": sizes["steps"] * sizes["batch_size"]}
    model = ["params"] if "params" in found else ["width", *found & {"depth"}]
    length = [name for name in ("tokens", "examples") if name in found][:1]
    at = {name: own[name] for name in [*model, *length] if own[name]}
    return _report(gathered, _checked([at]))


def _report(
    gathered: Gathered, targets: list[dict[str, float]], log: pd.DataFrame | None = None
) -> ForecastReport:
    ladder = Ladder.of(gathered, list(targets[0]))
    _require_near(ladder, targets)
    trends, warnings = {"loss": loss_trend(ladder)}, list(ladder.warnings)
    for name in TUNED:
        trend, on_edge = setting_trend(ladder, name)
        warnings += findings.unsettled(name, trend, on_edge)
        trends |= {name: trend} if trend else {}
    curves, log = _matched(Curves.of(ladder), log)
    forecasts = [_forecast_at(target, trends, curves) for target in targets]
    warnings += findings.distance(trends["loss"], forecasts)
    if "params" in ladder.names and "params" in gathered.runs.origins:
        warnings += findings.other_counts(gathered.runs)
    faults, obstacles, progress = [], list(findings.obstacles(trends["loss"], forecasts)), None
    if log is not None:
        progress = Progress.of(log, forecasts[0].curve)
        faults = list(findings.departures(progress, forecasts[0]))
        obstacles += [] if faults else findings.doubts(progress, forecasts[0])
    verdict: Verdict = "fail" if faults else "inconclusive" if obstacles else "pass"
    is_named = "parametrization" in gathered.runs.frame
    return ForecastReport(
        verdict=verdict,
        forecasts=forecasts,
        findings=[*faults, *obstacles],
        warnings=warnings,
        columns={name: _origin(name, gathered.runs) for name in (*ladder.names, "loss")},
        ladder=ladder.best,
        trends=trends,
        parametrization=str(ladder.rows["parametrization"].iloc[0]) if is_named else None,
        split=curves.split if curves else None,
        progress=progress,
        versions=dict(versions()),
    )


def _checked(at: Sequence[Mapping[str, float]]) -> list[dict[str, float]]:
    """The targets, with the model's sizes before the run's."""
    if not at or not all(isinstance(target, Mapping) and target for target in at):
        raise ValueError("A forecast needs a target, as in --at params=7e9,tokens=1.4e11.")
    names = list(at[0])
    for target in at:
        for name, size in target.items():
            if name not in SIZES:
                raise ValueError(f"--at takes {', '.join(SIZES)}, and not {name!r}.")
            if not is_number(size) or not 0 < size < math.inf:
                raise ValueError(f"In --at, {name} must be a number above 0, not {size!r}.")
        if {*target} != {*names}:
            raise ValueError(f"Every --at must name the same sizes: {', '.join(names)}.")
    is_twice = len({*names} & {*LENGTHS}) > 1 or {"params", "width"} <= {*names}
    if is_twice or ("compute" in names and len(names) > 1):
        raise ValueError(
            f"In --at, {' and '.join(names)} overlap. Give params or width, with tokens if those "
            "vary, or compute alone."
        )
    return [{name: float(target[name]) for name in SIZES if name in names} for target in at]


def _require_near(ladder: Ladder, targets: list[dict[str, float]]) -> None:
    for name in ladder.names:
        low, high = ladder.best[name].min(), ladder.best[name].max()
        for target in targets:
            if not low / _FURTHEST < target[name] < high * _FURTHEST:
                raise ValueError(
                    f"The runs have {name} from {spell_count(low)} to {spell_count(high)}, and the "
                    f"target {spell_count(target[name])}. Give --at in the table's own unit."
                )


def _forecast_at(at: dict[str, float], trends: dict[str, Trend], curves: Curves | None) -> Forecast:
    target, settings = np.array(list(at.values())), {}
    for name in (name for name in TUNED if name in trends):
        value, interval = trends[name].at(target)
        settings[name] = Setting(value=value, interval=interval)
    loss, interval = trends["loss"].at(target)
    return Forecast(
        at=at,
        loss=loss,
        interval=interval,
        extrapolation=dict(zip(at, (target / trends["loss"].sizes.max(0)).tolist(), strict=True)),
        settings=settings,
        curve=curves.band(trends["loss"], target) if curves else [],
    )


def _matched(
    found: list[Curves], log: pd.DataFrame | None
) -> tuple[Curves | None, pd.DataFrame | None]:
    """The curves to forecast, and the rows of the log that measure the same loss."""
    if log is None:
        return next(iter(found), None), None
    if not found:
        raise ValueError(
            "--log needs the small runs' curves: a row for each tenth of a run or less."
        )
    ours, theirs = [own.split for own in found], set(log.get("split", [None]))
    for curves in found:
        if curves.split is not None and curves.split in theirs:
            return curves, log[log["split"] == curves.split]
    if len(ours) == len(theirs) == 1 and None in (*ours, *theirs):
        return found[0], log
    raise ValueError(
        "The log and the small runs' curves must measure the same loss. Give both a column `split` "
        f"with a value in common. The curves have {ours}, and the log has {sorted(theirs)}."
    )


def _origin(name: str, runs: Runs) -> str:
    """The table's own name for a column, or how it was worked out."""
    origins = runs.origins
    if name == "tokens" and name not in runs.frame:
        return f"{origins['compute']} / ({FLOPS} {origins['params']})"
    if name == "compute" and name not in runs.frame:
        return f"{FLOPS} {origins['params']} x {origins.get('tokens', 'tokens')}"
    return origins.get(name, name)
