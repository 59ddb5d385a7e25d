"""Which of a table's further columns are settings that were varied, and not remarks or metrics."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from .grid import SWEEP_AXES
from .run_table import flag_for

_KNOWN = ("lr", *SWEEP_AXES)
_CHANCE = 1e-3


def other_settings(frame: pd.DataFrame, size: Sequence[str], place: Sequence[str]) -> list[str]:
    """The columns that tell apart runs which would otherwise be taken for repeats.

    Args:
        size: The columns that give a run's size.
        place: The further columns that are known to set it.

    Raises:
        ValueError: One holds names, such as those of datasets, so that the runs do not compare.
    """
    settings: list[str] = []
    runs = frame[np.isfinite(frame["loss"])]
    names = frame.columns.difference([*size, *place, "seed", "loss"], sort=False)
    levels = {name: pd.factorize(runs[name].astype(str))[0] for name in names}
    sizes, cells = _groups(runs, size), _groups(runs, [*size, *place])
    for name in sorted(names, key=lambda name: name not in _KNOWN):
        if _is_setting(runs, name, levels[name], sizes, cells):
            settings.append(name)
            cells = _groups(runs, [*size, *place, *settings])
    for name in settings:
        if frame[name].dtype.kind not in "if":
            values = runs[name].unique().tolist()
            raise ValueError(
                f"The table mixes runs with different `{name}`: {values[:4]}. Choose one, as in "
                f"{flag_for(name, values[0], '--where')}. If they are parametrizations, add "
                f"{flag_for('parametrization', name)}."
            )
    return settings


def _groups(runs: pd.DataFrame, names: Sequence[str]) -> np.ndarray:
    return runs.groupby(list(names), dropna=False).ngroup().to_numpy()


def _is_setting(
    runs: pd.DataFrame, name: str, levels: np.ndarray, sizes: np.ndarray, cells: np.ndarray
) -> bool:
    table = pd.DataFrame({"level": levels, "size": sizes, "cell": cells})
    table["loss"] = runs["loss"].to_numpy()
    table["in_cell"] = table.groupby("cell")["level"].transform("nunique")
    table = table[table["in_cell"] > 1]
    if table.empty or name in _KNOWN:
        return not table.empty
    # A setting takes the same few values in cell after cell. A metric or a run's name does not.
    in_size = table.groupby("size")["level"].transform("nunique")
    recurs = 2 * table["level"].nunique() <= len(table.drop_duplicates(["cell", "level"]))
    return recurs and (table["in_cell"] / in_size).mean() >= 0.5 and _moves_the_loss(table)


def _moves_the_loss(table: pd.DataFrame) -> bool:
    """Whether the levels differ beyond chance, as hosts and dates do not.

    Two analyses of variance ask it. One compares the levels' ranks within their cells, which a run
    that nearly diverged cannot upset. The other allows each cell an order of its own, and needs
    repeated runs.
    """
    ranks = table.groupby("cell")["loss"].rank()
    centred = ranks - ranks.groupby(table["cell"]).transform("mean")
    cells, levels = table["cell"].nunique(), table["level"].nunique()
    by_level = centred.groupby(table["level"]).transform("mean")
    by_both = centred.groupby([table["cell"], table["level"]]).transform("mean")
    pairs = len(table.drop_duplicates(["cell", "level"]))
    for fitted, used in ((by_level, levels - 1), (by_both, pairs - cells)):
        explained, rest = (fitted**2).sum(), ((centred - fitted) ** 2).sum()
        left = len(table) - cells - used
        ratio = explained / used / max(rest / max(left, 1), 1e-12)
        if left > 0 and fdtrc(used, left, ratio) < _CHANCE:
            return True
    return False
