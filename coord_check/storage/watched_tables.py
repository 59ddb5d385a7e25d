"""The table of a watched run: samples in the order of their steps, appended and never rewritten.

A million steps make gigabytes, so a sample is found by bisection, and a long run is read in part.
"""

from __future__ import annotations

import mmap
import os
import shutil
import warnings
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from ..._base.storage.csv_files import MAX_BYTES, table_lines
from ..schema.quantities import SETTINGS

_READ_BYTES = 2**25
"""How much is read of runs that are too long to read whole."""
_FIRST_SAMPLES, _LAST_SAMPLES, _LEAST_SAMPLES, _EVENTS = 16, 4, 16, 8
_ROWS_AT_ONCE = 2**20
_T = 2
"""The column of the step, after the size and the seed."""
_TORN = (
    "{} does not end with a line break, as if its last sample were cut short, so that sample is "
    "left out. If it is whole, add the line break."
)


class WatchedTable:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    @property
    def columns(self) -> list[str]:
        return list(pd.read_csv(self.path, nrows=0).columns) if self.size else []

    def append(self, sample: pd.DataFrame) -> None:
        """All of the sample is added, or on a full disk none of it."""
        size = self.size
        header, *rows = table_lines(sample)
        try:
            with self.path.open("a", encoding="utf-8", newline="") as file:
                file.write("".join(rows if size else [header, *rows]))
        except OSError:
            if size:
                os.truncate(self.path, size)
            else:
                self.path.unlink(missing_ok=True)
            raise

    def set_aside(self, after: int) -> None:
        """Move the samples after this step, which a restart repeats, to ``superseded-N.csv``."""
        if not self.size:
            return
        with self._samples() as samples:
            header, kept = samples.header, samples.start_of(after + 1)
        if kept == self.size:
            return
        names = (self.path.with_name(f"superseded-{number}.csv") for number in count(1))
        aside = next(name for name in names if not name.exists())
        with self.path.open("rb") as table, aside.open("xb") as file:
            file.write(header)
            table.seek(kept)
            shutil.copyfileobj(table, file)
            file.flush()
            os.fsync(file.fileno())
        os.truncate(self.path, kept if kept > len(header) else 0)

    def copy(self, destination: Path, steps: Iterable[int] | None) -> None:
        """Write the whole samples of these steps, or of all."""
        with self._samples() as samples, destination.open("wb") as file:
            file.write(samples.header)
            if steps is None:
                file.write(samples.text[len(samples.header) : samples.end])
            else:
                for t in steps:
                    file.write(samples.text[samples.start_of(t) : samples.start_of(t + 1)])

    def summary(self) -> pd.DataFrame:
        """For each step, the sum of its settings' logarithms, and whether all values are finite."""
        parts = []
        types = {"t": "float64", "quantity": "category", "l1": "float64"}
        options = {"usecols": list(types), "dtype": types, "chunksize": _ROWS_AT_ONCE}
        with pd.read_csv(self.path, **options) as chunks:
            for rows in chunks:
                is_setting = rows["quantity"].isin(SETTINGS) & (rows["l1"] > 0)
                columns = {"settings": np.log(rows["l1"].where(is_setting, 1.0))}
                columns["broken"] = ~np.isfinite(rows["l1"])
                parts.append(pd.DataFrame(columns).groupby(rows["t"]).sum())
        return pd.concat(parts).groupby(level=0).sum()

    @contextmanager
    def _samples(self) -> Iterator[_Samples]:
        with (
            self.path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
        ):
            yield _Samples(text)


class _Samples:
    """The bytes of a table. A last sample that was cut short, as by a kill, lies beyond ``end``."""

    def __init__(self, text: mmap.mmap) -> None:
        self.text, self.header = text, text[: text.find(b"\n") + 1]
        self.end = text.rfind(b"\n") + 1
        if len(self.header) < self.end < len(text):
            torn = text[self.end :].split(b",")
            self.end = self.start_of(
                int(torn[_T]) if len(torn) > _T + 1 else self._step(self.end - 1)
            )

    def start_of(self, t: int) -> int:
        """Where the first sample of this step or a later one begins."""
        return bisect_left(range(self.end), t, lo=len(self.header), key=self._step)

    def _step(self, offset: int) -> int:
        start = self.text.rfind(b"\n", 0, offset) + 1
        return int(self.text[start : self.text.find(b"\n", start)].split(b",")[_T])


def is_watched(table: Path) -> bool:
    return table.with_name("run.json").is_file()


@contextmanager
def readable(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """The tables, or copies of them without a torn sample and within the limit on size."""
    tables = [WatchedTable(path) for path in paths]
    size = sum(table.size for table in tables)
    steps = _chosen_steps(tables, size) if size > MAX_BYTES else None
    with TemporaryDirectory() as folder:
        files = list(paths)
        for at, table in enumerate(tables):
            if is_torn := _is_torn(table):
                warnings.warn(_TORN.format(table.path), stacklevel=1)
            if steps is not None or is_torn:
                files[at] = Path(folder, f"{table.path.parent.name}.csv")
                table.copy(files[at], steps)
        yield files


def _is_torn(table: WatchedTable) -> bool:
    with table.path.open("rb") as file:
        file.seek(max(table.size - 1, 0))
        return file.read(1) not in (b"", b"\n", b"\r")


def _chosen_steps(tables: Sequence[WatchedTable], size: int) -> list[int]:
    """The first and last samples, some evenly between, and those around each event.

    An event is a value that is no longer finite, or a setting that changes in one run and not in
    another.
    """
    summaries = [table.summary() for table in tables]
    runs = pd.concat(summaries, axis=1, keys=range(len(tables))).sort_index()
    steps = runs.index.to_numpy(dtype=int)
    room = max(_LEAST_SAMPLES, len(steps) * _READ_BYTES // size)
    chosen = {*steps[:_FIRST_SAMPLES], *steps[:: -(-len(steps) // room)]}
    for summary in summaries:
        chosen.update(summary.index[-_LAST_SAMPLES:].astype(int))
    changes = runs.xs("settings", axis=1, level=1).diff()
    parting = (changes.max(axis=1) - changes.min(axis=1)).fillna(0.0).to_numpy()
    breaking = (runs.xs("broken", axis=1, level=1).diff() > 0).any(axis=1).to_numpy()
    events = [*np.argsort(-parting)[:_EVENTS], *np.flatnonzero(breaking)[:1]]
    for at in events:
        chosen.update(steps[max(at - 1, 0) : at + 1])
    return sorted(map(int, chosen))
