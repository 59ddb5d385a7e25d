"""Where a figure is drawn: on a canvas of our own, in the user's figure, or in the user's axes.

Margins hold text, so they are given in inches. Our canvas is as large as they and the panels
need, and in the user's figure the panels take what is left. No layout engine is needed, which
would measure every label several times over; one that the user has chosen overrides the margins.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.text import Text
from matplotlib.transforms import ScaledTranslation
from numpy.typing import NDArray

from .axes import size_of
from .canvas import RULE, Canvas, house_style
from .lettering import FALLBACK_FONT, fit, line_height, scaled, text_width

UserAxes: TypeAlias = "Axes | Sequence[Axes] | NDArray[Any] | None"

_LEAST_PANEL = 0.05
_KEY_SIZE, _SMALL_KEY_SIZE, _KEY_LABEL = 8.5, 7, 2.1


@dataclass(frozen=True, kw_only=True)
class Grid:
    """The columns' widths, the rows' heights and the room around them, in inches."""

    widths: Sequence[float]
    heights: Sequence[float]
    column_gap: float = 0.3
    row_gap: float = 0.7
    left: float = 0.75
    right: float = 0.2
    top: float = 0.45
    bottom: float = 0.55


@contextmanager
def open_sheet(ax: UserAxes, fig: FigureBase | None) -> Iterator[Sheet]:
    """Draw in our style on a new canvas, or in the user's style on what the user gave."""
    sheet = Sheet(ax, fig)
    if sheet.is_ours:
        with house_style():
            yield sheet
            sheet.make_room_for_ticks()
        return
    before = {text: text.get_text() for text in sheet.figure.findobj(Text)}
    yield sheet
    ours = [text for text in sheet.figure.findobj(Text) if before.get(text) != text.get_text()]
    ours += [text for axes in sheet.panels for text in axes.get_yticklabels()]
    for text in ours:
        # A name is no TeX. A formatter's mathtext is, and so may be what the user writes later.
        is_name = "$" in text.get_text() and not text.get_text().startswith(r"$\mathdefault")
        text.set(usetex=False, parse_math=not is_name)
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), FALLBACK_FONT])))
    sheet.make_room_for_ticks()


class Sheet:
    """A grid of panels with its legend.

    Attributes:
        is_ours: The figure is made here, and grows to hold what is added.
        is_whole: The panels are made here, so that there can be more than the main ones.
        host: The figure or subfigure that holds the panels.
    """

    def __init__(self, ax: UserAxes, fig: FigureBase | None) -> None:
        if ax is not None and fig is not None:
            raise ValueError("Give ax or fig, not both.")
        if fig is not None and not isinstance(fig, FigureBase):
            raise TypeError(f"fig must be a matplotlib figure, not {type(fig).__name__}.")
        self.is_ours, self.is_whole = ax is None and fig is None, ax is None
        self.panels: list[Axes] = []
        self.host: Any = fig
        if ax is not None:
            self.panels = list(np.array(ax, dtype=object).flat)
            if not self.panels or not all(isinstance(axes, Axes) for axes in self.panels):
                raise TypeError("ax must be a matplotlib Axes, or a list or an array of them.")
            self.host = self.panels[0].figure

    @property
    def figure(self) -> Figure:
        return self.host.figure

    @property
    def size(self) -> tuple[float, float]:
        """In inches. Our own canvas has no bounds until it is laid out."""
        if self.host is None:
            return math.inf, math.inf
        width, height = self.host.bbox.size / self.host.dpi
        return width, height

    def lay_out(self, grid: Grid) -> list[list[Axes]]:
        """The panels, row by row."""
        rows, columns = len(grid.heights), len(grid.widths)
        if self.is_whole:
            self._make_panels(grid)
        elif len(self.panels) != rows * columns:
            raise ValueError(
                f"This figure has {rows} x {columns} panels, and ax has {len(self.panels)} axes. "
                f"Give {rows * columns}, or give fig instead."
            )
        return [self.panels[row * columns : (row + 1) * columns] for row in range(rows)]

    def widen(self, side: str, inches: float) -> None:
        """Add to a margin."""
        self._margins[side] += inches
        self._place()

    def add_key(self, entries: Sequence[Any]) -> None:
        """A legend below the panels, or with the last of the user's axes."""
        if not entries:
            return
        for entry in entries:
            entry.set_label(fit(str(entry.get_label()), scaled(_KEY_LABEL), _KEY_SIZE))
        if self.is_whole:
            columns = _most_columns(entries, _KEY_SIZE, self.size[0] - 0.1)
            rows = math.ceil(len(entries) / columns)
            self.widen("bottom", rows * line_height(_KEY_SIZE + 1) + 0.12)
            options = {"ncols": columns, "fontsize": scaled(_KEY_SIZE), "frameon": False}
            add_legend(self.host, entries, loc="outside lower center", **options)
        elif self.figure.get_constrained_layout():
            _add_legend_below(self.panels[-1], entries)
        else:  # Nothing would make room for it outside.
            add_legend(self.panels[-1], entries)

    def make_room_for_ticks(self) -> None:
        """How long the numbers on a y axis are is only known at the end."""
        if not self.is_whole:
            return
        needed = max(map(_room_on_the_left, self.panels[:: len(self._grid.widths)]))
        if needed > self._margins["left"]:
            self.widen("left", needed - self._margins["left"])

    def _make_panels(self, grid: Grid) -> None:
        self._grid = grid
        sides = ("left", "right", "top", "bottom")
        self._margins = {side: scaled(getattr(grid, side)) for side in sides}
        if self.is_ours:
            self.host = Canvas()
        shape = len(grid.heights), len(grid.widths)
        self._cells = self.host.add_gridspec(
            *shape, width_ratios=grid.widths, height_ratios=grid.heights
        )
        self._place()
        self.panels = [self.host.add_subplot(self._cells[cell]) for cell in np.ndindex(shape)]

    def _place(self) -> None:
        grid, (left, right, top, bottom) = self._grid, self._margins.values()
        counts = np.array([len(grid.widths), len(grid.heights)])
        gaps = np.array([scaled(grid.column_gap), scaled(grid.row_gap)])
        taken = np.array([left + right, top + bottom]) + (counts - 1) * gaps
        if self.is_ours:
            self.host.set_size_inches(taken + np.array([sum(grid.widths), sum(grid.heights)]))
        width, height = self.size
        panel = (self.size - taken) / counts
        if not self.is_ours and panel.min() < _LEAST_PANEL:
            raise ValueError(
                f"A figure of {width:.3g} x {height:.3g} inches is too small for {counts[1]} x "
                f"{counts[0]} panels and their labels. Enlarge it, or lower font.size."
            )
        self._cells.update(
            left=left / width, right=1 - right / width, top=1 - top / height, bottom=bottom / height
        )
        if not self.figure.get_constrained_layout():  # That would add its own gaps to these.
            self._cells.update(wspace=gaps[0] / panel[0], hspace=gaps[1] / panel[1])
        for axes in self.panels:
            axes.set_subplotspec(axes.get_subplotspec())  # type: ignore[arg-type]


def add_legend(owner: Axes | FigureBase, entries: Sequence[Any], **options: Any) -> None:
    usual: dict[str, Any] = {"fontsize": scaled(_SMALL_KEY_SIZE), "edgecolor": RULE}
    usual |= {"handlelength": 1.8, "labelspacing": 0.2, "columnspacing": 1.3}
    legend = owner.legend(entries, [" "] * len(entries), **usual | options)
    # Set afterwards, because some versions drop a label that starts with an underscore.
    for text, entry in zip(legend.get_texts(), entries, strict=True):
        text.set_text(entry.get_label())


def _add_legend_below(axes: Axes, entries: Sequence[Any]) -> None:
    labels = (1 + len(axes.get_xlabel().splitlines())) * line_height() + 0.1
    below = axes.transAxes + ScaledTranslation(0, -labels, axes.figure.dpi_scale_trans)
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
    columns = _most_columns(entries, _SMALL_KEY_SIZE, size_of(axes)[0])
    add_legend(axes, entries, ncols=columns, frameon=False, **place)


def _most_columns(entries: Sequence[Any], size: float, room: float) -> int:
    """A legend fills its columns in turn, and each is as wide as its widest entry."""
    handle = 4 * scaled(size) / 72
    widths = [handle + text_width(str(entry.get_label()), size) for entry in entries]
    for columns in range(len(widths), 1, -1):
        if sum(part.max() for part in np.array_split(widths, columns)) <= room:
            return columns
    return 1


def _room_on_the_left(axes: Axes) -> float:
    if not axes.axison:
        return 0.0
    ticks = axes.yaxis.get_major_formatter().format_ticks(list(axes.get_yticks()))
    longest = max((tick.replace(r"$\mathdefault", "") for tick in ticks), key=len, default="")
    label = len(axes.get_ylabel().splitlines()) * line_height()
    return text_width(longest, 8.5) + label + scaled(0.2)
