"""Heat maps of layer x position, as of an editor's edits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator

from .axes import set_title, set_xlabel, size_of
from .lettering import scaled, wrap
from .sheet import Grid, UserAxes, open_sheet

EDIT_NORM = "Norm of the edit, relative to the hidden state"
_WIDTH, _BAR = 4.0, 1.0


def plot_edits(
    edits: Any, *, title: str = EDIT_NORM, ax: UserAxes = None, fig: FigureBase | None = None
) -> Figure:
    """Draw a (layer, position) array, or several by label, on one colour scale.

    An array of (batch, layer, position), as the editor returns, is averaged over the batch.

    Args:
        title: What the colours measure.
        ax: Your own axes, one for each array.
        fig: Your own figure or subfigure.
    """
    named = edits if isinstance(edits, Mapping) else {"": edits}
    maps = {str(label): _matrix(values) for label, values in named.items()}
    if not maps:
        raise ValueError("There are no edits to draw.")
    columns = min(len(maps), 2) if ax is None else len(maps)
    height = float(np.clip(0.28 * max(map(len, maps.values())), 1.4, 3.0))
    widths, heights = [_WIDTH + _BAR / columns] * columns, [height] * math.ceil(len(maps) / columns)
    values = np.concatenate([matrix[np.isfinite(matrix)] for matrix in maps.values()])
    scale = {"vmin": values.min(initial=0), "vmax": values.max(initial=0) or 1}
    with open_sheet(ax, fig) as sheet:
        sheet.lay_out(Grid(widths=widths, heights=heights, column_gap=0.45, right=0.4))
        for index, (label, matrix) in enumerate(maps.items()):
            axes = sheet.panels[index]
            image = axes.imshow(matrix, cmap="magma_r", aspect="auto", origin="lower", **scale)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
            if index + columns >= len(maps):
                set_xlabel(axes, "position")
            if index % columns == 0:
                axes.set_ylabel("layer")
            set_title(axes, label)
        for axes in sheet.panels[len(maps) :]:
            axes.set_axis_off()
        width, height = size_of(sheet.panels[0])
        share = min(scaled(_BAR) / (columns * width), 0.5)
        shape = {
            "fraction": 0.85 * share,
            "pad": 0.15 * share,
            "aspect": len(heights) * height / 0.14,
        }
        bar = sheet.host.colorbar(image, ax=sheet.panels, **shape)
        bar.set_label(wrap(title, len(heights) * height, lines=3))
        bar.outline.set_visible(False)
    return sheet.figure


def _matrix(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().float().cpu().numpy()
    array = np.asarray(values, dtype=float)
    if array.ndim not in (2, 3) or not array.size:
        raise ValueError(f"Edits have the shape (layer, position), not {array.shape}.")
    return array.mean(0) if array.ndim == 3 else array
