"""Reading and writing recorded data as CSV. Importing this module does not import torch."""

from __future__ import annotations

from os import PathLike
from pathlib import Path

import pandas as pd

_TEXT = ("module", "quantity")


def write_table(frame: pd.DataFrame, path: str | PathLike[str]) -> None:
    """Write a frame so that ``read_table`` gives it back and a spreadsheet runs none of it."""
    escaped = {
        name: frame[name].astype(str).str.replace(r"^(?='*[=+\-@\s])", "'", regex=True)
        for name in _TEXT
        if name in frame
    }
    frame.assign(**escaped).to_csv(path, index=False, na_rep="NaN")


def read_table(path: str | PathLike[str]) -> pd.DataFrame:
    """Read recorded data from a file or a result folder."""
    path = Path(path)
    frame = pd.read_csv(
        path / "data.csv" if path.is_dir() else path,
        converters=dict.fromkeys(_TEXT, str),
        float_precision="round_trip",
    )
    for name in _TEXT:
        if name in frame:
            frame[name] = frame[name].str.replace(r"^'(?='*[=+\-@\s])", "", regex=True)
    return frame.loc[:, ~frame.columns.str.startswith("Unnamed: ")]
