"""A table of runs as a tracker or a spreadsheet gives it, brought under our names for columns.

A loss that is absent becomes NaN, and means a run that is missing. A loss that was logged as NaN
or as infinite becomes infinite, and means a run that diverged.
"""

from __future__ import annotations

import difflib
import math
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from .._base.storage.csv_files import Cells, Schema, column_names, read_cells
from ..coord_check.fitting.fit import Array
from .grid import SWEEP_AXES

Source: TypeAlias = pd.DataFrame | str | PathLike[str]

_SIZES = (*SWEEP_AXES, "params", "examples", "compute")
_LOGARITHMS = {"log2_lr": 2.0, "log10_lr": 10.0, "ln_lr": math.e}
_NUMBERS = ("loss", "lr", "step", "fraction", *_SIZES, *_LOGARITHMS)
_TEXTS = ("parametrization", "split", "state")
COLUMNS = (*_NUMBERS, *_TEXTS, "seed", "value")
"""Our names, which ``--column OURS=THEIRS`` takes."""

_UNNAMED = "unnamed"
_UNFINISHED = ("crashed", "failed", "killed", "preempted", "running", "pending", "cancelled")
_WIDTH_HEADING = re.compile(
    r"(?:(?:width|w|d)[ =_-]?)?([1-9]\d*(?:[.,\s']\d{3})?(?:\.0)?|[1-9][.,]\d+e\+\d+)",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
_RATE = re.compile(r"(.*[^a-z])?(lr|learning.?rate)([^a-z].*)?", re.IGNORECASE)
_MOST_LEVELS = 10_000
# Only for the flag that a message suggests. No column is ever taken on such a likeness.
_LIKENESSES = {
    "loss": r"loss|bpb|nll",
    "lr": _RATE.pattern,
    "width": r"width|d_?model|n_?embd|hidden|dim|^h$",
    "params": r"^(?!.*(token|parametri)).*param|model.size|^na?$",
    "tokens": r"token(?!s?.per)|^d$",
    "batch_size": r"batch|^bs$",
    "compute": r"flop",
}


@dataclass(frozen=True, kw_only=True)
class Runs:
    """A table under our names, with its other columns beside them.

    Attributes:
        title: What a message calls it.
        found: Its own names for its columns.
        origins: By our name, the column that it was read from.
    """

    frame: pd.DataFrame
    title: str
    found: Sequence[str]
    origins: Mapping[str, str]

    def lacks(self, ours: str, needs: str) -> ValueError:
        """An error that lists the columns that were found, and the flag to type."""
        free = [name for name in self.found if name not in self.origins.values()]
        flag = flag_for(ours, [*lookalikes(ours, free), "NAME"][0])
        return ValueError(
            f"{self.title} has no column {ours}. {needs} Its columns are {_listed(self.found)}. "
            f"Say which one it is, as in {flag}."
        )


def flag_for(ours: str, theirs: object, option: str = "--column") -> str:
    return f"{option} {shlex.quote(f'{ours}={theirs}')}"


def lookalikes(ours: str, names: Collection[str]) -> list[str]:
    """The columns whose names suggest that they hold one of ours, the likeliest first."""
    like = [name for name in names if re.search(_LIKENESSES.get(ours, ours), name, re.IGNORECASE)]
    return sorted(like, key=lambda name: "val" not in name.lower())


def read_runs(
    source: Source,
    needs: str,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, Any] | None = None,
) -> Runs:
    """Read a frame, a CSV or JSON Lines.

    Args:
        needs: A sentence on the columns that the caller needs, for messages.
        columns: By our name, theirs. ``NAME:PATTERN`` takes a part of each cell of a column.
        where: Keep only the rows that have these values.
    """
    columns = dict(columns or {})
    if unknown := [name for name in columns if name not in COLUMNS]:
        raise ValueError(
            f"--column takes OURS=THEIRS, and {unknown[0]!r} is none of ours: {', '.join(COLUMNS)}."
        )
    cells = None
    if isinstance(source, pd.DataFrame):
        title, frame = "The table", _from_frame(source)
    else:
        cells = _read_file(Path(source).expanduser(), needs, columns)
        title, frame = str(source), pd.DataFrame(cells.columns, index=cells.lines, dtype=object)
        frame = frame[~frame.iloc[:, 0].str.fullmatch(r"\s*(grand )?totals?:?\s*", case=False)]
    runs = _renamed(frame, title, columns, needs)
    frame = _selected(runs.frame, frame, where or {}, title)
    if "loss" not in frame:
        frame = _stacked(frame)
    # The swept value may bear any name, and means no more than it says.
    ours = [name for name in frame if name in COLUMNS and name != runs.origins.get("value")]
    frame = _typed(frame, ours) if cells is None else _parsed(frame, ours, cells)
    return replace(runs, frame=_checked(frame.reset_index(drop=True), ours, runs))


def names_a_loss(names: Collection[str]) -> bool:
    return bool(lookalikes("loss", names)) or _has_width_columns(names)


@dataclass(frozen=True, kw_only=True)
class _Header(Schema):
    """Any line of names among which one is ours or was given by the user, or a line of widths."""

    known: Collection[str]

    def lacking(self, names: Collection[str]) -> list[str]:
        words = [name for name in names if name]
        numbers = sum(bool(_NUMBER.fullmatch(word)) for word in words)
        is_named = len(words) > 1 and any(_plain(word) in self.known for word in words)
        is_header = _has_width_columns(words) or (is_named and not numbers)
        return [] if is_header else list(self.required)


def header_schema(columns: Mapping[str, str]) -> Schema:
    theirs = [part for name in columns.values() for part in (name, name.partition(":")[0])]
    known = {*COLUMNS, *map(_plain, theirs)} - {"value", "state", "split"}
    return _Header(required={"loss": "loss"}, known=known, unnamed=_UNNAMED, most_columns=4096)


def _read_file(path: Path, needs: str, columns: Mapping[str, str]) -> Cells:
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    schema = header_schema(columns)
    if not (names := column_names(path, schema)):
        raise ValueError(f"{path} is empty.")
    if schema.lacking(names):
        # Its names say what is wrong, without its rows.
        _renamed(pd.DataFrame(columns=list(dict.fromkeys(names))), str(path), columns, needs)
    return read_cells(path, schema)


def _from_frame(frame: pd.DataFrame) -> pd.DataFrame:
    if any(frame.index.names) or frame.index.dtype.kind == "f":  # As a pivot leaves it.
        frame = frame.reset_index(names=[name or _UNNAMED for name in frame.index.names])
    frame = frame.rename(columns=str).rename(columns={"Unnamed: 0": _UNNAMED})
    if twice := list(frame.columns[frame.columns.duplicated()]):
        raise ValueError(f"Two columns are named {twice[0]!r}. Keep one.")
    return frame.reset_index(drop=True)


def _plain(name: str) -> str:
    return re.sub(r"[\s()-]+", "_", name.lower()).strip("_")


def _listed(names: Sequence[Any], most: int = 40) -> str:
    shown = ", ".join(str(name)[:60] for name in names[:most] if name != "") or "none"
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def _has_width_columns(names: Collection[str]) -> bool:
    others = [name for name in names if name and not _WIDTH_HEADING.fullmatch(name)]
    unknown = [name for name in others if _plain(name) not in (*COLUMNS, _UNNAMED)]
    is_row = len(unknown) > 1 or any(map(_NUMBER.fullmatch, unknown))
    return sum(map(bool, names)) - len(others) > 1 and not is_row


def _renamed(frame: pd.DataFrame, title: str, columns: Mapping[str, str], needs: str) -> Runs:
    found = list(frame.columns)
    if _has_width_columns(found) and {_plain(name) for name in found}.isdisjoint(
        ["lr", *_LOGARITHMS]
    ):
        frame = frame.rename(columns={_UNNAMED: "lr"})
    taken, origins = {}, {}
    for ours, theirs in columns.items():
        origin, column = _column(frame, ours, theirs, title)
        # The swept value keeps its own name, which the report shows.
        is_whole = ours == "value" and _plain(origin) == _plain(theirs)
        name = origin if is_whole else ours
        taken[name], origins[ours] = column, origin if is_whole or ours != "value" else ours
    for name in frame.columns.difference([*origins.values(), _UNNAMED], sort=False):
        ours = _plain(name) if _plain(name) in COLUMNS and _plain(name) not in frame else name
        if ours not in taken:
            taken[ours] = frame[name]
            if ours in COLUMNS and ours != "value":
                origins[ours] = name
    seeds = [name for name in taken if re.search(r"(?<![a-z])seed(?![a-z])", name.lower())]
    if "seed" not in taken and seeds:
        taken["seed"], origins["seed"] = taken.pop(seeds[0]), seeds[0]
    runs = Runs(frame=pd.DataFrame(taken), title=title, found=found, origins=origins)
    if "loss" not in taken and not _has_width_columns(found):
        raise runs.lacks("loss", needs)
    return runs


def _find(name: str, names: Collection[str]) -> str | None:
    if name in names:
        return name
    return next((own for own in names if _plain(own) == _plain(name)), None)


def _column(frame: pd.DataFrame, ours: str, theirs: str, title: str) -> tuple[str, pd.Series]:
    """The column that ``NAME`` or ``NAME:PATTERN`` stands for, with the name that it came from."""
    if whole := _find(theirs, frame.columns):
        return whole, frame[whole]
    head, _, pattern = theirs.partition(":")
    if not pattern or not (name := _find(head, frame.columns)):
        raise _no_such_column(theirs, list(frame.columns), title)
    try:
        search = re.compile(pattern).search
    except re.error as error:
        raise ValueError(f"In {flag_for(ours, theirs)}, the pattern is wrong: {error}.") from None
    texts = frame[name].astype(str)
    matches = {text: search(text) for text in set(texts)}
    if matches and not any(matches.values()):
        raise ValueError(f"{flag_for(ours, theirs)} matches no cell, such as {texts.iloc[0]!r}.")
    parts = {text: found[min(found.re.groups, 1)] for text, found in matches.items() if found}
    return name, texts.map(parts).fillna("").astype(object)


def _no_such_column(name: str, names: Sequence[str], title: str) -> ValueError:
    near = difflib.get_close_matches(name, names, 1)
    return ValueError(
        f"{title} has no column {name!r}. Its columns are {_listed(names)}."
        + (f" Did you mean {near[0]!r}?" if near else "")
    )


def _selected(
    frame: pd.DataFrame, original: pd.DataFrame, where: Mapping[str, Any], title: str
) -> pd.DataFrame:
    keep = pd.Series(True, frame.index)
    for name, wanted in where.items():
        table = frame if _find(name, frame.columns) else original
        if not (own := _find(name, table.columns)):
            raise _no_such_column(name, list(original.columns), title)
        values = table[own][keep].unique()
        if not (equal := [value for value in values if _level(value) == _level(wanted)]):
            raise ValueError(f"No row has {name}={wanted}. There are {_listed(list(values), 12)}.")
        keep &= table[own].isin(equal)
    return frame[keep]


def _level(value: Any) -> float | str:
    """A cell as a number or in lower case, so that 1e-3 equals 0,001 and true equals True."""
    text = str(value).strip().lower()
    if _NUMBER.fullmatch(text):
        with suppress(ValueError):
            return float(text.replace(",", "."))
    return text


def _stacked(frame: pd.DataFrame) -> pd.DataFrame:
    """A row for each run, from a column for each width."""
    widths = {name: found[1] for name in frame if (found := _WIDTH_HEADING.fullmatch(name))}
    others = [name for name in frame if name not in (*widths, "width")]
    unknown = [name for name in others if name not in COLUMNS]
    # One such column may be a second setting, whose values recur. Losses do not.
    for name in unknown:
        if len(others) > 1 and 2 * frame[name].nunique() > max(len(frame), 2):
            raise ValueError(
                f"Among columns of widths, {name!r} is no width. Correct or remove it."
            )
    # A width is whole, so a mark before three digits sets thousands apart.
    widths = {name: re.sub(r"\D(?=\d{3}$)", "", width) for name, width in widths.items()}
    long = frame.melt(others, list(widths), "width", "loss", ignore_index=False)
    return long.assign(width=long["width"].map(widths).astype(object))


def _parsed(frame: pd.DataFrame, ours: list[str], cells: Cells) -> pd.DataFrame:
    """Our columns must hold numbers. Another does if it can, and never stands in the way."""
    columns = {name: frame[name].tolist() for name in frame}
    cells = replace(cells, columns=columns, lines=frame.index.tolist())
    numbers = cells.numbers([name for name in frame if name in {*ours, "lr"} and name in _NUMBERS])
    for name in frame.columns.difference([*numbers, *({*ours} & {*_TEXTS})]):
        if frame[name].nunique() <= _MOST_LEVELS and cells.holds_numbers(name):
            with suppress(ValueError):
                numbers[name] = _beside_losses(cells, name)
    absent = np.flatnonzero(np.isnan(numbers["loss"]))
    numbers["loss"][[row for row in absent if "nan" in columns["loss"][row].lower()]] = math.inf
    return pd.DataFrame({n: numbers[n] if n in numbers else cells.text(n) for n in columns})


def _beside_losses(cells: Cells, name: str) -> Array:
    try:
        return cells.numbers([name])[name]
    except ValueError:  # Read alone, 1,125 is in doubt. The losses show the decimal mark.
        return cells.numbers(["loss", name])[name]


def _typed(frame: pd.DataFrame, ours: list[str]) -> pd.DataFrame:
    typed = {}
    for name in {*ours} & {*_NUMBERS}:
        try:
            typed[name] = pd.to_numeric(frame[name].replace("", None)).astype(float)
        except (TypeError, ValueError) as error:
            if name == "lr" and pd.to_numeric(frame[name], errors="coerce").isna().all():
                continue  # They are choices.
            raise ValueError(f"The column {name} must hold numbers: {error}.") from None
    return frame.assign(**typed)


def _checked(frame: pd.DataFrame, ours: list[str], runs: Runs) -> pd.DataFrame:
    if frame.empty:
        raise ValueError(f"{runs.title} has no rows.")
    frame["loss"] = frame["loss"].replace(-math.inf, math.inf)
    if "state" in ours:
        # What a tracker holds of an unfinished run is its last loss, and not its final one.
        is_unfinished = frame.pop("state").astype(str).str.lower().isin(_UNFINISHED)
        frame["loss"] = frame["loss"].mask(is_unfinished & np.isfinite(frame["loss"]))
    for name in sorted({*ours} & {*_LOGARITHMS}):
        powers = _LOGARITHMS[name] ** frame.pop(name)
        if "lr" not in frame or name != runs.origins.get(name):
            frame["lr"] = powers
    for name in frame.select_dtypes(float).columns.drop("loss"):
        values = frame[name]
        if ((values.abs() < 2**53) & (values % 1 == 0)).all():  # A count stays one.
            frame[name] = values.astype("int64")
    return frame


def require_rates(runs: Runs, name: str) -> None:
    """Refuse logarithms of learning rates, whose base no table shows."""
    values = runs.frame[name]
    if _RATE.fullmatch(name) and values.dtype.kind in "if" and values.min() < 0:
        theirs = runs.origins.get(name, name)
        raise ValueError(
            f"{runs.title}: {theirs} runs from {values.min():g} to {values.max():g}, so it holds "
            f"logarithms of learning rates. Give their base: {flag_for('log2_lr', theirs)}, or "
            "log10_lr or ln_lr."
        )


def placed(runs: Runs, names: Sequence[str]) -> pd.DataFrame:
    """The rows that have all these columns. Only a run without a loss may lack one."""
    frame = runs.frame
    for name in names:
        values = frame[name]
        is_placed = values.notna() & ~values.isin(["", math.inf, -math.inf])
        is_size = name in _SIZES and name != runs.origins.get("value")
        if is_size:
            is_placed &= values > 0
        if len(lost := frame[~is_placed & frame["loss"].notna()]):
            row = ", ".join(f"{own} {lost[own].iloc[0]}" for own in (*names, "loss"))
            wanted = "to be above 0" if is_size else "filled in"
            raise ValueError(
                f"{runs.title}: the row with {row} needs its {name} {wanted}. Correct or remove it."
            )
        frame = frame[is_placed]
    if frame["loss"].isna().all():
        raise ValueError(f"{runs.title} has no run with a loss.")
    return frame.reset_index(drop=True)
