"""A check's recorded data on disk: ours, mup's, nanoGPT-mup's and home-made tables."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection
from contextlib import nullcontext
from os import PathLike
from pathlib import Path

import pandas as pd

from ..._base.axes import AXES
from ..._base.storage.csv_files import Schema, read_csv, require_small
from ..._base.storage.folders import kind_of
from ..._base.storage.json_files import from_json_value, read_document
from ..schema.supplement import FILE, Supplement
from .watched_tables import is_watched, readable

_STEPS = ("t", "iter", "step")
_LAYER = re.compile(r"(.+?)[_./](?:act_abs_mean|abs_mean|l1)|(?:abs_mean|l1)[_./](.+)")
_RUN_KEY = re.compile(rf"(?<![a-z])({'|'.join(AXES)}|seed)[=_-]?(\d+)", re.IGNORECASE)


def _layers(columns: Collection[str]) -> dict[str, str]:
    """The module of each column that holds one. A table with a ``module`` column has none."""
    matches = () if "module" in columns else map(_LAYER.fullmatch, columns)
    return {found[0]: found[1] or found[2] for found in matches if found}


RECORDING = Schema(
    required={
        "width (or depth)": "|".join(AXES),
        "module": f"module|{_LAYER.pattern}",
        "t": "|".join(_STEPS),
    },
    text=("quantity", "module"),
    numbers=("l0", "l1", "l2", "max", "mean", "std"),
    more_numbers=_layers,
    counts=("seed", "call", *_STEPS),
    advice="Name the columns on one line above the data. If each layer has a column, call it "
    "NAME_l1, or reshape the table: frame.melt(['width', 'seed', 't'], None, 'module', 'l1').",
)
_LOG = Schema(
    required={"iter": "|".join(_STEPS), "*_act_abs_mean": _LAYER.pattern},
    more_numbers=_layers,
    counts=_STEPS,
    short_first_row=True,
    advice="Train with mup_enable_coord_check_logging=True.",
)


def read_table(path: str | PathLike[str]) -> pd.DataFrame:
    """Read recorded data, with typed columns and nothing filled in.

    Args:
        path: A CSV or TSV file; a folder with a ``data.csv``; a folder of such folders, which
            are combined; or a folder of runs such as nanoGPT-mup's ``width256_seed1/log.csv``.
            Of watched runs that together exceed 256 MiB, a selection of the samples is read.

    Folders that are combined must be parts of one check: they are refused if two hold the same
    width and seed, if their columns differ, or if they have no module in common. That they were
    trained with the same settings is yours to ensure. Of nanoGPT-mup's logs, each column
    ``NAME_act_abs_mean`` becomes the module ``NAME``, and the row ``iter=k`` becomes ``t=k``.

    Raises:
        FileNotFoundError: There is no such data.
        ValueError: It is malformed, ambiguous or too large. The message names the line.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return _with_supplement(_read_file(path), path)
    if (path / "data.csv").is_file():
        return _with_supplement(_read_tables([path / "data.csv"], path), path / "data.csv")
    folders = [entry for entry in path.iterdir() if entry.is_dir() and entry.name[0] != "."]
    folders.sort(key=_in_numeric_order)
    tables = [folder / "data.csv" for folder in folders if (folder / "data.csv").is_file()]
    logs = [folder / "log.csv" for folder in folders if _run_keys(folder)]
    for other in (folder for folder in folders if tables and folder / "data.csv" not in tables):
        if kind_of(other) or (other / "log.csv" in logs and (other / "log.csv").is_file()):
            raise _clash(tables[0].parent, other, "hold different kinds of result")
    for missing in (log for log in logs if not tables and not log.is_file()):
        raise FileNotFoundError(f"{missing} is missing: finish that run, or move its folder away.")
    if tables:
        return _read_tables(tables, path)
    if logs:
        require_small(sum(log.stat().st_size for log in logs), path)
        return _read_logs(logs)
    raise FileNotFoundError(
        f"{path} holds no data.csv, no folders with one, and no width{{W}}_depth{{D}}_seed{{S}} "
        "folders. Give the CSV file itself, or the folder directly above the runs."
    )


def _with_supplement(frame: pd.DataFrame, table: Path) -> pd.DataFrame:
    if table.name != "data.csv" or not (path := table.with_name(FILE)).is_file():
        return frame
    document = read_document(path)
    del document["format_version"]
    try:
        return from_json_value(Supplement, document).attach_to(frame)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Run the check again.") from None


def _read_tables(tables: list[Path], folder: Path) -> pd.DataFrame:
    with readable(tables) if all(map(is_watched, tables)) else nullcontext(tables) as files:
        require_small(sum(file.stat().st_size for file in files), folder)
        return _combine(dict(zip(tables, map(_read_file, files), strict=True)))


def _in_numeric_order(folder: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", folder.name)]


def _run_keys(folder: Path) -> dict[str, int]:
    """The sizes and the seed in a name such as ``depth2_width256_seed1``, if it has a size."""
    keys = {key.lower(): int(value) for key, value in _RUN_KEY.findall(folder.name)}
    return keys if keys.keys() & AXES.keys() else {}


def _read_file(path: Path) -> pd.DataFrame:
    if path.name == "log.csv" and _run_keys(path.absolute().parent):
        raise ValueError(f"{path} is a single run. Give the folder that holds all the runs.")
    frame = _in_long_form(read_csv(path, RECORDING), path)
    if "quantity" in frame:
        # Autocorrection is undone, because the judge would overlook the rows of an "Update.".
        if "" in (names := set(frame["quantity"])):
            raise ValueError(
                f"{path}: a quantity is ''. Every row needs one, such as 'activation'."
            )
        known = {*names, "activation", "update", "attention", "change"}
        plain = {name: unicodedata.normalize("NFKC", name).lower().strip(".*") for name in names}
        frame["quantity"] = [
            plain[name] if plain[name] in known else name for name in frame["quantity"]
        ]
    return frame


def _in_long_form(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    """With the step as ``t``, and a row for each layer where the table has a column for each."""
    frame = frame.rename(columns={next(name for name in _STEPS if name in frame): "t"})
    if not (layers := _layers(frame.columns)):
        return frame
    # nanoGPT-mup logs step 0 before any forward pass.
    frame = frame[(frame["t"] != 0) | frame[list(layers)].notna().any(axis=1)]
    if frame.empty:
        raise ValueError(f"{path} has no activations: the run stopped before its first step.")
    others = [name for name in frame if name not in (*layers, "l1")]
    long = frame[[*others, *layers]].melt(others, None, "module", "l1", ignore_index=False)
    long["module"] = long["module"].map(layers)
    return long.sort_index(kind="stable").reset_index(drop=True)


def _combine(frames: dict[Path, pd.DataFrame]) -> pd.DataFrame:
    """Join the parts of one check, refusing what looks like two."""
    first, model = next(iter(frames.items()))
    keys = [name for name in (*AXES, "seed") if name in model]
    modules = set(model["module"].unique()) - {""}
    owners: dict[tuple[float, ...], Path] = {}
    for path, frame in frames.items():
        if differing := set(frame.columns) ^ set(model.columns):
            raise _clash(first, path, f"do not both have {', '.join(sorted(differing))}")
        if modules and modules.isdisjoint(frame["module"].unique()):
            raise _clash(first, path, "have no module in common")
        for run in frame[keys].drop_duplicates().itertuples(index=False, name=None):
            if owners.setdefault(run, path) != path:
                where = ", ".join(f"{key} {value}" for key, value in zip(keys, run, strict=True))
                raise _clash(owners[run], path, f"both hold {where}")
    return pd.concat(frames.values(), ignore_index=True)


def _clash(one: Path, other: Path, problem: str) -> ValueError:
    return ValueError(
        f"{one} and {other} {problem}, so they are not parts of one check. "
        "Give one folder at a time, or move the odd one away."
    )


def _read_logs(logs: list[Path]) -> pd.DataFrame:
    """nanoGPT-mup's runs, whose row ``iter=k`` holds the forward pass before update ``k``."""

    def experiment(log: Path) -> list[str]:
        return sorted(re.split("[_,-]", _RUN_KEY.sub(r"\1", log.parent.name).lower()))

    frames = {}
    for log in logs:
        if experiment(log) != experiment(logs[0]):
            raise _clash(logs[0], log, "differ in more than width, depth and seed")
        frame = _in_long_form(read_csv(log, _LOG), log)
        if frame.duplicated(["t", "module"]).any():
            raise ValueError(f"{log} has the same iter twice. Keep the rows of one run.")
        frames[log] = frame[["t", "module", "l1"]].assign(**{"seed": 0} | _run_keys(log.parent))
    frame = _combine(frames)
    sizes = [axis for axis in AXES if axis in frame]
    varying = [axis for axis in sizes if frame[axis].nunique() > 1] or sizes[:1]
    if len(varying) > 1:
        raise ValueError(
            f"The runs in {logs[0].parent.parent} differ in both width and depth. "
            "Give a folder in which only one of the two changes."
        )
    return frame[[*varying, "seed", "t", "module", "l1"]]
