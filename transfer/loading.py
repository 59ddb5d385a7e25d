"""Reading a stored sweep or search. Importing this module does not import torch."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .._base.storage.csv_files import Schema, column_names, read_csv
from .._base.storage.folders import kind_of
from .._base.storage.json_files import from_json_value, read_document
from ..coord_check.storage.recordings import RECORDING
from .large_run import LargeRun
from .report import SweepReport
from .run_table import header_schema, names_a_loss
from .tuning.report import TuneReport, load_search
from .verdict import judge

_LOG = Schema(
    required={name: name for name in ("step", "split", "loss")},
    text=("parametrization", "split"),
    numbers=("lr", "loss"),
    counts=("seed", "step"),
)


def load(source: str | PathLike[str]) -> SweepReport | TuneReport:
    """Read the folder of a sweep or a search, or a table of runs, and judge its losses afresh."""
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return judge(path)
    if kind_of(path) == "search":
        return load_search(path)
    if not (path / "sweep.csv").is_file():
        raise FileNotFoundError(f"{path} has no sweep.csv. If its sweep was stopped, run it again.")
    data, file = path / "sweep.csv", path / "report.json"
    if not file.is_file():
        return judge(data)
    document = read_document(file)
    try:
        options = {name: document[name] for name in ("base", "tolerance")}
        options["columns"] = {"value": str(document["key"])}
        stored = {name: dict(document[name]) for name in ("kept", "config", "versions")}
        stored["maps"] = {name: _matrices(maps) for name, maps in document["maps"].items()}
        target = from_json_value(LargeRun | None, document.get("target"))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{file} is damaged ({error!r}). Give sweep.csv by itself.") from None
    report = judge(data, **options)
    vars(report).update(stored, target=target)
    if (path / "training.csv").is_file():
        report.curves = _read_log(path / "training.csv")
    return report


def _read_log(path: Path) -> pd.DataFrame:
    """A swept count, such as a batch size, stays one."""
    frame = read_csv(path, _LOG)
    numbers = frame.select_dtypes(float).drop(columns="loss")
    are_whole = ((numbers.abs() < 2**53) & (numbers % 1 == 0)).all()
    return frame.astype(dict.fromkeys(numbers.columns[are_whole], "int64"))


def _matrices(by_size: dict[str, Any]) -> dict[str, list[list[float]]]:
    return {size: np.array(rows, dtype=float, ndmin=2).tolist() for size, rows in by_size.items()}


def holds_sweep(path: Path) -> bool:
    """Whether a file or folder is for ``load``. A table that lacks columns goes by those it has."""
    if not path.is_file():
        return kind_of(path) in ("sweep", "search")
    lacking = RECORDING.lacking([name.lower() for name in column_names(path, RECORDING)])
    if not lacking:
        return False
    return names_a_loss(column_names(path, header_schema({}))) or {"module", "t"} <= {*lacking}
