"""Bringing a recorded frame, ours or another tool's, into the form that the judge reads."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd

from ..._base.axes import AXES, WIDTH, Axis, axis_named
from ..._base.names import unwrapped

_KEYS = ["seed", "t", "quantity", "module", "call"]
_STATISTICS = ("l0", "l1", "l2", "max", "mean", "std", "loss")
_NAMES_A_SEED = re.compile(r"seed|(\b|_)(run|trial|rep|repeat|replicate)(\b|_)", re.IGNORECASE)


def normalize(frame: pd.DataFrame, axis: Axis | str | None = None) -> tuple[pd.DataFrame, str]:
    """Return a copy with the columns ``axis, seed, t, quantity, module, call`` first, and the axis.

    Steps are made to count from 1. Without a seed column, repeats of a row are taken for seeds, as
    mup writes them, except for those that a module called twice in each pass explains.
    """
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(
            f"Expected a DataFrame, not {type(frame).__name__}. For a file, use read_table."
        )
    axis = _axis_of(frame, axis)
    missing = [column for column in (axis, "module", "t") if column not in frame]
    if missing or frame.empty:
        problem = f"has no column {', '.join(missing)}" if missing else "has no rows"
        raise ValueError(
            f"The table {problem}. It needs {axis}, module, t and a statistic such as l1."
        )
    frame = frame.reset_index(drop=True)
    for column in (axis, "t"):
        frame[column] = _numbers(frame[column], positive=column == axis)
    if frame["t"].min() == 0:
        frame["t"] += 1
    names = frame["module"].astype(object).where(frame["module"].notna(), "").astype(str)
    frame["module"] = names.map({name: unwrapped(name) for name in names.unique()})
    if "quantity" not in frame:
        frame["quantity"] = "activation"
        for marker, quantity in ((":in[", "input"), (":param[", "parameter")):
            frame.loc[names.str.contains(marker, regex=False), "quantity"] = quantity
    require_one_experiment(frame, axis, "t", ["quantity", "module", "call"])
    _number_repeats(frame, axis)
    keys = [axis, *_KEYS]
    return frame[keys + [column for column in frame if column not in keys]], axis


def require_one_experiment(frame: pd.DataFrame, axis: str, along: str, place: list[str]) -> None:
    """Refuse a table in which some further column tells two experiments apart.

    Args:
        along: The column along which one experiment's rows run, such as the step.
        place: The columns that, with it, the size and the seed, say what a row is about.
    """
    place = [along, *(name for name in place if name in frame)]
    runs = [axis, "seed"] if "seed" in frame else [axis]
    for name in frame.columns.difference([*runs, *place, *_STATISTICS], sort=False):
        if _parts_experiments(frame[name], frame, runs, place):
            raise ValueError(
                f"The table mixes runs with different `{name}`: "
                f"{frame[name].dropna().unique().tolist()[:4]}. Judge each on its own, or drop "
                "that column if they are one experiment."
            )


def _parts_experiments(
    column: pd.Series, frame: pd.DataFrame, runs: list[str], place: list[str]
) -> bool:
    is_number = pd.api.types.is_numeric_dtype(column) and column.dtype != bool
    values = column if is_number else column.astype(str).str.casefold().where(column.notna())
    axis, along, is_setting = runs[0], place[0], column.name in ("lr", "optimizer")

    def varies_at(*keys: str) -> bool:
        return bool(values.groupby([frame[key] for key in keys]).nunique().max() > 1)

    # A number may follow from the size, as that of heads does, and a measurement seldom recurs.
    spans = frame[[axis, along]].groupby(values).nunique()
    lasts = spans[along].median() > 1 or (not is_number and frame[along].nunique() == 1)
    keys = [axis, *place] if is_number else place
    if not (is_setting or lasts) or not varies_at(*keys):
        return False
    if _NAMES_A_SEED.search(str(column.name)) and values.astype(str).str.contains(r"\d").all():
        return "seed" in runs and varies_at(*runs, *place)
    return is_setting or varies_at(*runs, *place) or spans[axis].max() > 1


def _axis_of(frame: pd.DataFrame, axis: Axis | str | None) -> str:
    present = [name for name in AXES if name in frame]
    varying = [name for name in present if frame[name].nunique() > 1]
    if len(varying) > 1:
        first, second = varying[:2]
        raise ValueError(
            f"Both {first} and {second} vary. Keep the rows of one {second}, or of one {first}."
        )
    return axis_named(axis or (varying or present or [WIDTH.name])[0]).name


def _numbers(column: pd.Series, positive: bool) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce")
    bad = ~np.isfinite(numbers.astype(float)) | (numbers <= 0 if positive else numbers < 0)
    if bad.any():
        raise ValueError(
            f"Row {bad.idxmax() + 1} has {column.name}={column.tolist()[bad.idxmax()]!r}; "
            f"it must be a {'positive' if positive else 'non-negative'} number."
        )
    return numbers.astype("int64") if (numbers % 1 == 0).all() else numbers


def _has_adjacent_repeats(keys: pd.DataFrame) -> bool:
    return bool((keys == keys.shift()).all(axis=1).any())


def _number_repeats(frame: pd.DataFrame, axis: str) -> None:
    """Fill in ``seed`` and ``call``, so that no two rows have the same keys."""
    known = [axis, *(key for key in _KEYS if key in frame)]
    if frame[known].isna().any(axis=None):
        raise ValueError(f"Some rows have an empty cell in one of the columns {', '.join(known)}.")
    groups = frame.groupby(known, sort=False)[axis]
    repeat = groups.cumcount()
    if "seed" not in frame and not frame["module"].any() and _has_adjacent_repeats(frame[known]):
        raise ValueError("The column `module` is empty, so the rows cannot be told apart.")
    if "seed" not in frame and "call" not in frame:
        repeats = groups.transform("size")
        seeds = repeats.groupby([frame[axis], frame["t"]]).transform("min")
        calls = repeats // seeds
        frame["seed"], frame["call"] = repeat // calls, repeat % calls
    elif "seed" not in frame or "call" not in frame:
        frame["call" if "seed" in frame else "seed"] = repeat
    elif repeat.any():
        row = frame.loc[repeat.idxmax(), known].to_dict()
        raise ValueError(f"Two rows have the same keys: {row}. Give each run its own seed.")
