"""Where one watched run keeps its rows, beside the runs of the other widths."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ..._base.sharding import local
from ..._base.storage.folders import claim, staged
from ..._base.storage.json_files import read_document, write_document
from ..._base.versions import versions
from ..recording.rows import Rows
from ..storage.watched_tables import WatchedTable

Sketch = list[list[float]]

_MATRICES, _ENTRIES = 7, 64
_IDENTICAL = 1 - 1e-12
_RELATED = 0.5
"""Independent sketches correlate by about 1/sqrt(entries), and a run's own by nearly 1."""
_UNDATED = (
    "these weights were trained by the run in {folder}, but the optimizer does not say for how "
    "many steps. Nothing more is recorded. Give watch the `step`."
)


def sketch(parameters: Iterable[Tensor]) -> Sketch:
    """A few entries of this rank's last matrices, by which a later job can recognise the run."""
    matrices = [parameter for parameter in parameters if parameter.ndim > 1][-_MATRICES:]
    entries = (local(matrix).flatten().real for matrix in matrices)
    return [own[:: max(len(own) // _ENTRIES, 1)][:_ENTRIES].tolist() for own in entries]


class RunFolder:
    """``width{W}_seed{S}/data.csv``, which grows by a sample at a time.

    Args:
        keys: The run's width or depth, and its seed.
        statistics: The names of the columns of values.
    """

    def __init__(
        self, root: Path, keys: Mapping[str, int], statistics: Iterable[str], every: int
    ) -> None:
        self._root, self._keys = root, keys
        self._folder = root / "_".join(f"{key}{value}" for key, value in keys.items())
        self._table = WatchedTable(self._folder / "data.csv")
        self._columns = [*keys, "t", "quantity", "module", "call", *statistics]
        self._document: dict[str, Any] = {**keys, "every": every, "versions": versions()}
        self._steps_taken: int | None = None
        self._size: int | None = None

    def require_usable(self) -> None:
        """Refuse a folder that holds something else. A job that has used it is never refused."""
        try:
            if not self._folder.exists() and (claim(self._root) / "data.csv").exists():
                raise FileExistsError(
                    f"{self._root} holds a finished check, which would hide these runs from "
                    "`mupcheck judge`. Choose another folder."
                )
        except FileExistsError:
            raise
        except OSError:  # The disk may be full, or away for now. Each sample tries again.
            return

    def begin(self, steps_taken: int, weights: Sketch | None) -> str | None:
        """Say where training begins, and get any reason why its samples cannot be kept.

        Args:
            weights: Their sketch, if ``steps_taken`` is only the optimizer's word.
        """
        earlier = {}
        with suppress(OSError, ValueError):
            earlier = read_document(self._folder / "run.json")
        self._document["initial"] = earlier.get("initial") if steps_taken else weights
        if not steps_taken and weights and _is_trained(weights, earlier):
            return _UNDATED.format(folder=self._folder)
        self._steps_taken = steps_taken
        return None

    def append(self, t: int, rows: Rows, weights: Sketch) -> None:
        if self._steps_taken is None:
            return
        with staged(self._folder) as stage:
            write_document(self._document | {"latest": weights}, stage / "run.json")
        if self._size is None:
            self._table.set_aside(after=self._steps_taken)
            self._size = self._table.size
        if self._size != self._table.size:
            raise FileExistsError(
                f"Another job is writing to {self._folder}. Give each its own `seed`."
            )
        columns = self._table.columns or self._columns
        self._table.append(pd.DataFrame(rows).assign(**self._keys, t=t).reindex(columns=columns))
        self._size = self._table.size
        if columns != self._columns:
            self._columns = columns
            raise ValueError(f"The run keeps the `statistics` that it began with: {columns[6:]}.")


def _is_trained(weights: Sketch, earlier: Mapping[str, Sketch]) -> bool:
    """Whether they are like the earlier job's latest, and are not just its init drawn again."""
    latest, initial = (_correlation(weights, earlier.get(key)) for key in ("latest", "initial"))
    return latest > _RELATED and initial < _IDENTICAL


def _correlation(weights: Sketch, others: Sketch | None) -> float:
    """That of the median matrix."""
    if not others or list(map(len, others)) != list(map(len, weights)):
        return 0.0
    with np.errstate(all="ignore"):
        pairs = (np.array(pair, dtype=float) for pair in zip(weights, others, strict=True))
        cosines = [a @ b / np.sqrt((a @ a) * (b @ b)) for a, b in pairs]
    return float(np.median(np.nan_to_num(cosines)))
