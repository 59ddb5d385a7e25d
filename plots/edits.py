"""Heat maps of layer x position, as of an editor's edits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from .canvas import MUTED, Canvas, house_style, set_title, shorten

EDIT_NORM = "Norm of the edit, relative to the hidden state"
_LEFT, _TOP, _WIDTH, _GAP, _BAR = 0.65, 0.8, 4.0, 0.3, 1.0


@house_style()
def plot_edits(edits: Any, *, title: str = EDIT_NORM) -> Canvas:
    """Draw a (layer, position) array, or several by label, on one colour scale.

    An array of (batch, layer, position), as the editor returns, is averaged over the batch.
    """
    named = edits if isinstance(edits, Mapping) else {"": edits}
    maps = {str(label): _matrix(values) for label, values in named.items()}
    if not maps:
        raise ValueError("There are no edits to draw.")
    columns, rows = min(len(maps), 2), (len(maps) + 1) // 2
    height = float(np.clip(0.28 * max(map(len, maps.values())), 0.8, 3.0))
    right = _LEFT + columns * (_WIDTH + _GAP)
    figure = Canvas(figsize=(right + _BAR - _GAP, _TOP + rows * (height + 0.7) - 0.1))
    figure.write(_LEFT, 0.3, shorten(title, 24 * columns + 24), size=12, weight="bold")
    values = np.concatenate([matrix[np.isfinite(matrix)] for matrix in maps.values()])
    scale = {"vmin": values.min(initial=0), "vmax": values.max(initial=0) or 1}
    for index, (label, matrix) in enumerate(maps.items()):
        row, column = divmod(index, columns)
        left, top = _LEFT + column * (_WIDTH + _GAP), _TOP + row * (height + 0.7)
        axes = figure.panel(left, top, _WIDTH, height)
        image = axes.imshow(matrix, cmap="magma_r", aspect="auto", origin="lower", **scale)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        axes.set_xlabel("position" * (index + columns >= len(maps)), color=MUTED)
        axes.set_ylabel("layer" * (column == 0), color=MUTED)
        set_title(axes, shorten(label, 50), loc="left")
    bar = figure.colorbar(image, cax=figure.panel(right - _GAP / 2, _TOP, 0.14, height))
    bar.outline.set_visible(False)  # type: ignore[operator]
    return figure


def _matrix(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().float().cpu().numpy()
    array = np.asarray(values, dtype=float)
    if array.ndim not in (2, 3) or not array.size:
        raise ValueError(f"Edits have the shape (layer, position), not {array.shape}.")
    return array.mean(0) if array.ndim == 3 else array
