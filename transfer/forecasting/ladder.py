"""From a table of runs to a ladder: the sizes, each with its best run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ...coord_check import Finding
from ...coord_check.fitting.fit import Array
from ..grid import spell
from ..loss_table import final_losses, without_schedule
from ..other_settings import other_settings
from ..run_table import Runs, flag_for, placed, require_rates
from .sources import NEEDS, Gathered

MODEL_SIZES = ("params", "width", "depth")
LENGTHS = ("tokens", "examples", "compute")
SIZES = (*MODEL_SIZES, *LENGTHS)
TUNED = ("lr", "batch_size")
FLOPS = 6
"""For each parameter and token."""

_MOST_SIZES = 4000
_MOST_CHECKPOINTS = 50
_MOST_NOISE = 0.01
"""Runs without seeds whose losses scatter by more than this share differ in some setting."""
_SAME_SIZE = 1.05


@dataclass(frozen=True, kw_only=True)
class Ladder:
    """Sizes, from the smallest to the largest.

    Attributes:
        names: The columns that give a size.
        settings: Those that tell apart the runs of one size.
        rows: All that the runs logged.
        finals: The last row of each run that has a loss.
        best: For each size, its best settings and their mean ``loss`` over the seeds.
        noise: The standard deviation of the log loss between seeds, or 0 without repeats.
    """

    names: list[str]
    settings: list[str]
    rows: pd.DataFrame
    finals: pd.DataFrame
    best: pd.DataFrame
    noise: float
    warnings: list[Finding]

    @classmethod
    def of(cls, gathered: Gathered, names: list[str]) -> Ladder:
        runs = gathered.runs
        if "lr" in runs.frame:
            require_rates(runs, "lr")
        rows = without_schedule(_one_parametrization(runs.frame), runs.title)
        known = _present(rows, list(dict.fromkeys([*TUNED, *gathered.settings])))
        rows = _with_fractions(rows, names, known)
        rows = placed(replace(runs, frame=_with_sizes(rows, names, runs)), names)
        every = final_losses(rows, list(dict.fromkeys([*_present(rows, SIZES), *known])))
        finals = every[every["loss"].notna()]
        _require_losses(finals, runs.title)
        _require_named(finals, names)
        compared = finals.drop(columns=["split", "step"], errors="ignore")
        settings = [*known, *other_settings(compared, names, known)]
        best, noise = _best_runs(finals, names, settings)
        warnings = [*_gaps(every, best, names), *_checkpoints(rows)]
        kept = np.unique(np.linspace(0, len(best) - 1, _MOST_SIZES).round().astype(int))
        return cls(
            names=names,
            settings=settings,
            rows=rows,
            finals=finals,
            best=best.iloc[kept].reset_index(drop=True),
            noise=noise,
            warnings=warnings,
        )

    @property
    def sizes(self) -> Array:
        return self.best[self.names].to_numpy(float)


def _present(frame: pd.DataFrame, names: Sequence[str]) -> list[str]:
    return [name for name in names if name in frame]


def _grouped(values: pd.Series, frame: pd.DataFrame, names: Sequence[str]) -> pd.Series:
    """Values by those of the columns that the frame has. With none, they are one group."""
    keys = [frame[name] for name in _present(frame, names)] or [np.zeros(len(frame))]
    return values.groupby(keys, dropna=False)


def _one_parametrization(frame: pd.DataFrame) -> pd.DataFrame:
    """The first, as in a sweep, where the others are controls."""
    if "parametrization" not in frame:
        return frame.assign(parametrization="model")
    return frame[pd.factorize(frame["parametrization"], use_na_sentinel=False)[0] == 0]


def _with_fractions(frame: pd.DataFrame, names: list[str], settings: list[str]) -> pd.DataFrame:
    """A log gets a ``fraction`` of training for each row, and the length of the whole run."""
    if "fraction" in frame:
        if frame["fraction"].max() > _SAME_SIZE:
            raise ValueError(f"fraction must run from 0 to 1, not to {frame['fraction'].max():g}.")
        frame = frame[frame["fraction"] != 0].drop(columns="step", errors="ignore")
        return frame.assign(**{name: _totals(frame, name) for name in _present(frame, LENGTHS)})
    if "step" not in frame:
        return frame
    frame = frame[(frame["step"] != 0) | (frame["step"].max() == 0)]
    run, counts = [*MODEL_SIZES, *settings, "seed"], _running_counts(frame)
    is_sparse = _grouped(frame["step"], frame, run).nunique().median() <= _MOST_CHECKPOINTS
    if is_sparse and {*counts} & {*names}:
        return frame  # Each row stands for a run of that length.
    peers = [*MODEL_SIZES, "batch_size", *(name for name in LENGTHS if name not in counts)]

    def usual(name: str) -> pd.Series:
        ends = _grouped(frame[name], frame, [*peers, *run]).transform("max")
        return _grouped(ends, frame, peers).transform("median")

    last = _grouped(frame["step"], frame, [*peers, *run]).transform("max")
    fraction = (frame["step"] / np.maximum(last, usual("step"))).fillna(1.0)
    totals = {name: usual(name) for name in counts}
    return frame.assign(fraction=fraction, **totals).drop(columns="step")


def _running_counts(frame: pd.DataFrame) -> list[str]:
    """The lengths that count what a run has seen so far, and so grow with its step."""

    def varies(values: pd.Series) -> bool:
        own = _grouped(values, frame, [*MODEL_SIZES, "batch_size"])
        return bool((own.quantile(0.9) / own.quantile(0.1)).median() > _SAME_SIZE)

    varying = [name for name in _present(frame, LENGTHS) if varies(frame[name])]
    return [name for name in varying if not varies(frame[name] / frame["step"])]


def _totals(frame: pd.DataFrame, name: str) -> pd.Series:
    """The length of each row's whole run, whether the column gives that or the length so far."""
    last = frame["fraction"].max()
    ends = np.unique(frame.loc[(frame["fraction"] == last) & (frame[name] > 0), name])
    if not len(ends) or frame.loc[frame["fraction"] < last, name].isin(ends).mean() > 0.5:
        return frame[name]
    totals = frame[name] / frame["fraction"] * last
    nearest = ends[np.searchsorted((ends[1:] + ends[:-1]) / 2, totals)]
    return totals.mask((totals / nearest).between(1 / _SAME_SIZE, _SAME_SIZE), nearest)


def _with_sizes(frame: pd.DataFrame, names: list[str], runs: Runs) -> pd.DataFrame:
    """Of parameters, tokens and compute, the last two follow from the others."""
    if "tokens" in names and "tokens" not in frame and {"params", "compute"} <= {*frame}:
        frame = frame.assign(tokens=frame["compute"] / FLOPS / frame["params"])
        if frame["tokens"].min() < 1:
            raise ValueError(
                f"{runs.title} has no tokens, and its compute is not in FLOPs: compute / "
                f"({FLOPS} params) is {frame['tokens'].min():.3g}. Give --at compute=N or "
                "--at params=N alone, in the table's unit."
            )
    if "compute" in names and "compute" not in frame and {"params", "tokens"} <= {*frame}:
        frame = frame.assign(compute=float(FLOPS) * frame["params"] * frame["tokens"])
    for name in names:
        if name not in frame:
            found = ", ".join(_present(frame, SIZES))
            raise runs.lacks(name, f"{NEEDS} It could name {found}." if found else NEEDS)
    return frame


def _require_losses(finals: pd.DataFrame, title: str) -> None:
    if not np.isfinite(finals["loss"]).any():
        raise ValueError(f"{title} has no run that finished with a finite loss.")
    if (least := finals["loss"].min()) <= 0:
        raise ValueError(f"{title} has a loss of {least:g}. A scaling law needs losses above 0.")


def _require_named(finals: pd.DataFrame, names: list[str]) -> None:
    """A size that the target leaves open must follow from those that it gives."""
    implied = {*names, *({"width", "depth"} if {"params", "compute"} & {*names} else ())}
    if "tokens" in finals or "tokens" in names:
        implied.add("compute")
    for name in _present(finals, SIZES):
        if name in implied:
            continue
        ends = finals.groupby(names)[name].agg(["min", "max"])
        # Along a single size, it may grow from rung to rung.
        highest = ends["max"].cummax() if len(names) == 1 else ends["max"]
        if (highest > _SAME_SIZE * ends["min"]).any():
            needed = ("params", "tokens") if "compute" in (name, *names) else (*names, name)
            raise ValueError(
                f"The runs differ in {name}, which does not follow from {' and '.join(names)}. "
                f"Give --at {','.join(f'{own}=N' for own in needed)}, or keep one value with "
                f"{flag_for(name, finals[name].iloc[0], '--where')}."
            )


def _best_runs(
    finals: pd.DataFrame, names: list[str], settings: list[str]
) -> tuple[pd.DataFrame, float]:
    """Settings at which some seed diverged come last. Of runs with one seed, the best counts."""
    place = [*names, *settings]
    if "seed" not in finals:
        logs = np.log(finals["loss"].replace(np.inf, np.nan))
        are_repeats = _grouped(logs, finals, place).std().median() <= _MOST_NOISE
        finals = finals.assign(seed=np.arange(len(finals)) if are_repeats else 0)
    seeds = finals.groupby([*place, "seed"], dropna=False)["loss"].min().reset_index()
    seeds["diverged"] = np.isinf(seeds["loss"])
    seeds["loss"] = seeds["loss"].mask(seeds["diverged"])
    cells = seeds.groupby(place, dropna=False).agg(
        loss=("loss", "mean"), scatter=("loss", "std"), diverged=("diverged", "any")
    )
    ranked = cells.reset_index().dropna(subset="loss").sort_values(["diverged", "loss"])
    best = ranked.drop_duplicates(names)
    best = best.iloc[np.argsort(np.log(best[names].to_numpy(float)).sum(1), kind="stable")]
    noise = np.sqrt(((best["scatter"] / best["loss"]) ** 2).mean())
    return best[[*place, "loss"]], float(np.nan_to_num(noise))


def _gaps(every: pd.DataFrame, best: pd.DataFrame, names: list[str]) -> Iterator[Finding]:
    lost = len(every.drop_duplicates(names)) - len(best)
    if (missing := int(every["loss"].isna().sum())) or lost:
        yield Finding(
            kind="missing-runs",
            summary=f"Of {len(every)} runs, {missing} did not finish or have no loss, and "
            f"{np.isinf(every['loss']).sum()} diverged. That leaves {len(best)} of "
            f"{len(best) + lost} sizes.",
            advice="A size whose best run is among them looks worse than it is.",
        )
    largest = best.iloc[-1]
    smaller = best[(best[names] <= largest[names]).all(axis=1)]
    if smaller["loss"].min() < (1 - _MOST_NOISE) * largest["loss"]:
        yield Finding(
            kind="larger-is-worse",
            summary=f"The largest size reaches {largest['loss']:#.5g}, and a smaller one "
            f"{smaller['loss'].min():#.5g}. The law can only fall.",
            advice="See that the larger runs finished, and that their learning rate is tuned.",
        )


def _checkpoints(rows: pd.DataFrame) -> Iterator[Finding]:
    if "step" in rows and (counts := _running_counts(rows)):
        yield Finding(
            kind="checkpoints",
            summary=f"Within a model, {counts[0]} grows with the step, up to "
            f"{spell(float(rows[counts[0]].max()))}. Each row is taken for a finished run.",
            advice="That is right for separate runs, and for checkpoints at a constant learning "
            "rate. For the log of a run whose rate decays, add a column `fraction`.",
        )
