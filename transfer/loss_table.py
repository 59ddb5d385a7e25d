"""A sweep in a table of runs: its axis, its swept value, and a curve of losses for each size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ..coord_check import Finding
from .grid import SWEEP_AXES, Scale, spell, spell_sizes
from .loss_curves import LossCurve
from .other_settings import other_settings
from .run_table import COLUMNS, Runs, flag_for, placed, require_rates

NEEDS = (
    "A sweep needs loss, lr or another swept value, and a size: width, depth, batch_size or tokens."
)
MOST_SIZES = 256
LEAST_VALUES = 3

_LEAST_LOG = 10
_MOST_SEEDS = 32
_MOST_VALUES = 64
_SAME_VALUE = 0.02
"""In octaves. Trackers round a learning rate, or store it in single precision."""


@dataclass(frozen=True, kw_only=True)
class LossTable:
    """A row for each run: ``parametrization``, the axis, the key, other settings, seed and loss."""

    data: pd.DataFrame
    axis: str
    key: str
    settings: list[str]

    @classmethod
    def of(cls, runs: Runs) -> LossTable:
        frame = runs.frame
        if "parametrization" not in frame:
            frame = frame.assign(parametrization="model")
        frame = without_schedule(frame, runs.title)
        runs = replace(runs, frame=frame)
        axis = _axis_of(runs)
        key = _key_of(runs, axis)
        if "value" not in runs.origins:
            require_rates(runs, key)
        frame = placed(replace(runs, frame=frame), ["parametrization", axis, key])
        frame = frame.astype({"parametrization": str})
        if frame[axis].nunique() > MOST_SIZES:
            raise ValueError(f"{runs.title} is above the limit of {MOST_SIZES} values of {axis}.")
        if frame[key].dtype == bool:
            frame[key] = frame[key].map({True: "true", False: "false"})
        frame = final_losses(frame, ["parametrization", axis, key])
        settings = other_settings(frame, ["parametrization", axis], [key])
        place = ["parametrization", axis, key, *settings]
        if "seed" not in frame:
            frame["seed"] = frame.groupby(place, dropna=False).cumcount()
        return cls(data=frame[[*place, "seed", "loss"]], axis=axis, key=key, settings=settings)

    def judged(self, scale: Scale) -> pd.DataFrame:
        """The runs that have a loss, at one value of each other setting for each size."""
        parts = []
        for name, runs in self.data.groupby("parametrization", sort=False):
            runs = runs[runs["loss"].notna()]
            if self.settings and len(runs):
                runs = self._held(runs)
            if not runs.groupby(self.axis)[self.key].nunique().gt(1).any():
                raise ValueError(
                    f"In the sweep's table, the runs of {name!r} have no other {self.key} beside "
                    "them at any size. Correct the table, or give it to `mupcheck forecast`."
                )
            parts.append(self._gridded(runs) if scale.unit == "octaves" else runs)
        return pd.concat(parts)

    def warnings(self, judged: pd.DataFrame) -> Iterator[Finding]:
        if missing := int(self.data["loss"].isna().sum()):
            yield Finding(
                kind="missing-runs",
                summary=f"{missing} of {len(self.data)} runs did not finish or have no loss, and "
                "are left out.",
                advice="If one diverged, give its loss as inf.",
            )
        if self.settings:
            subject = judged[judged["parametrization"] == judged["parametrization"].iloc[0]]
            held = []
            for values, runs in subject.groupby(self.settings, dropna=False, sort=False):
                pairs = zip(self.settings, values, strict=True)
                sizes = spell_sizes(self.axis, sorted(runs[self.axis].unique()))
                held.append(f"{', '.join(f'{n}={spell(v)}' for n, v in pairs)} ({sizes})")
            yield Finding(
                kind="other-settings",
                summary=f"Other settings vary too. The verdict and the best {self.key} hold for "
                f"{'; '.join(held)}.",
                advice=f"Choose another value with --where {self.settings[0]}=VALUE, or judge that "
                f"setting itself with {flag_for('value', self.settings[0])}.",
            )

    def _held(self, runs: pd.DataFrame) -> pd.DataFrame:
        """Hold the other settings where the largest size does best, among the most widely swept.

        A size that was not swept there takes its own best.
        """
        choice = runs.groupby(self.settings, dropna=False).ngroup().rename("choice")
        means = runs.groupby([self.axis, choice, self.key])["loss"].mean()
        curves = means.groupby(level=[0, 1]).agg(["min", "size"]).reset_index()
        curves["is_swept"] = curves["size"] >= LEAST_VALUES
        curves["sizes"] = curves.groupby("choice")["is_swept"].transform("sum")
        order = ["sizes", "is_swept", self.axis, "min"]
        common = curves.sort_values(order, ascending=[False, False, False, True])["choice"].iloc[0]
        curves["is_common"] = curves["choice"] == common
        ranked = curves.sort_values(
            ["is_swept", "is_common", "min"], ascending=[False, False, True]
        )
        chosen = ranked.drop_duplicates(self.axis).set_index(self.axis)["choice"]
        return runs[choice == runs[self.axis].map(chosen)]

    def _gridded(self, runs: pd.DataFrame) -> pd.DataFrame:
        """Values that lie too close for a parabola, as a random search leaves them, become one."""
        counts = runs.groupby(self.axis)[self.key].nunique()
        if counts.min() == runs[self.key].nunique() <= _MOST_VALUES:
            return runs
        return runs.assign(**{self.key: runs.groupby(self.axis)[self.key].transform(merged_values)})


def merged_values(values: pd.Series) -> pd.Series:
    """Positive values, with those that lie too close for a parabola at their geometric mean."""
    distinct, index = np.unique(values, return_inverse=True)
    octaves = np.log2(distinct)
    gaps = np.diff(octaves, prepend=-np.inf)
    bins = np.cumsum(gaps > _SAME_VALUE)
    is_scattered = len(distinct) > 10 and np.mean(gaps < 0.2) > 0.2 and bins[-1] > 10
    if is_scattered or len(distinct) > _MOST_VALUES:
        bins = (octaves - octaves[0]) // min(0.5, np.ptp(octaves) / 10)
    if len(set(bins)) == len(distinct):
        return values.astype(float)
    return 2 ** np.log2(values).groupby(bins[index]).transform("mean")


def _axis_of(runs: Runs) -> str:
    """A size that is the same in all rows is only a remark, and one that is swept is no axis."""
    frame = runs.frame
    present = [name for name in SWEEP_AXES if name in frame and name != runs.origins.get("value")]
    if not present:
        raise runs.lacks("width", NEEDS)
    varying = [name for name in present if "lr" in frame and frame[name].nunique() > 1]
    return (varying or present)[0]


def _key_of(runs: Runs, axis: str) -> str:
    """The learning rate, unless it is fixed and just one other column is swept."""
    frame = runs.frame
    if "value" in runs.origins:
        return runs.origins["value"]
    if "lr" in frame and frame.groupby(axis)["lr"].nunique().max() > 1:
        return "lr"
    taken = ({*COLUMNS} - {*SWEEP_AXES, "value"}) | {axis}
    others = [name for name in frame if name not in taken]
    if len(others) > 1 or (others and frame[others[0]].nunique() == len(frame) > 3):
        others = [name for name in others if _is_swept(frame, name, axis)]
    if len(others) == 1:
        return others[0]
    if "lr" in frame:
        return "lr"
    others_go = "Another swept value takes --column value=NAME, and a ladder `mupcheck forecast`."
    raise runs.lacks("lr", f"{NEEDS} {others_go}")


def _is_swept(frame: pd.DataFrame, name: str, axis: str) -> bool:
    values = frame[name].astype(str)
    return values.groupby(frame[axis]).nunique().max() > 1 and 2 * values.nunique() <= len(frame)


def without_schedule(frame: pd.DataFrame, title: str) -> pd.DataFrame:
    """A tracker logs the learning rate of each step, which is no setting of the run."""
    clock = next((name for name in ("fraction", "step") if name in frame), None)
    if clock is None or "lr" not in frame:
        return frame

    def distinct(name: str, *more: str) -> pd.Series:
        run = ("parametrization", "params", "width", "depth", "batch_size", "seed", *more)
        return frame.groupby([own for own in run if own in frame], dropna=False)[name].nunique()

    if distinct(clock).median() < _LEAST_LOG or distinct(clock, "lr").median() > 2:
        return frame
    if distinct("lr", "tokens", "compute", clock).max() > 1:
        raise ValueError(
            f"In {title}, lr changes during a run, so it does not tell runs apart. Name the column "
            "of each run's peak rate, as in --column lr=peak_lr."
        )
    return frame.drop(columns="lr")


def final_losses(frame: pd.DataFrame, place: Sequence[str]) -> pd.DataFrame:
    """Of a table with a row for each step, the last validation loss of each run.

    A run whose log stops before those of the others of its size is missing, unless it diverged.
    """
    if "split" in frame and (frame["split"] == "validation").any():
        frame = frame[frame["split"] == "validation"]
    clock = next((name for name in ("fraction", "step") if name in {*frame} - {*place}), None)
    if clock is None:
        return frame.copy()
    run = [name for name in dict.fromkeys([*place, "lr", *SWEEP_AXES, "seed"]) if name in frame]
    keys, time = [frame[name] for name in run], frame[clock].fillna(np.inf)
    # A tracker's log has rows for other metrics too, in which the loss is empty.
    has_loss = frame["loss"].notna()
    counts = has_loss | ~has_loss.groupby(keys, dropna=False).transform("any")
    frame = frame[time == time.where(counts).groupby(keys, dropna=False).transform("max")]
    peers = [name for name in ("parametrization", "params", *SWEEP_AXES) if name in frame]
    ends = frame.groupby(peers, dropna=False)[clock]
    usual = frame[clock].max() if clock == "fraction" else ends.transform("median")
    is_short = (frame[clock] < 0.99 * usual) & np.isfinite(frame["loss"])
    return frame.assign(loss=frame["loss"].mask(is_short)).drop(columns=clock)


def curves_of(runs: pd.DataFrame, axis: str, key: str, scale: Scale) -> dict[float, LossCurve]:
    """Each size's losses by seed and position. Runs that repeat a seed are averaged."""
    curves = {}
    for size, own in runs.groupby(axis):
        values, column = np.unique(own[key].to_numpy(), return_inverse=True)
        table = pd.DataFrame({"position": scale.positions(values.tolist())[column]})
        table["seed"], seeds = pd.factorize(own["seed"], sort=True, use_na_sentinel=False)
        table["loss"] = own["loss"].to_numpy()
        # A seed that serves one run pairs it with no other, and is only a repeat.
        is_paired = table.groupby("seed")["position"].transform("nunique").mean() >= 2
        labels = seeds.astype(str).tolist()
        if not is_paired:
            table["seed"], labels = table.groupby("position").cumcount(), []
        # The means of groups of seeds scatter as seeds do, and keep the work linear.
        table["seed"] %= _MOST_SEEDS
        table["diverged"] = np.isinf(table["loss"])
        table["loss"] = table["loss"].mask(table["diverged"])
        cells = table.groupby(["seed", "position"]).agg({"loss": "mean", "diverged": "any"})
        grid = cells["loss"].mask(cells["diverged"], np.inf).unstack()
        curves[size] = LossCurve(grid.columns.to_numpy(), grid.to_numpy(), tuple(labels))
    return curves
