"""The look of every figure, and layout in inches.

Positions are computed, not negotiated: matplotlib's layout engines measure every label several
times over, which costs more than the drawing. pyplot is never used, so no window opens and no
figure outlives its last reference.
"""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from ..coord_check.fitting.fit import Array

INK = "#1f2933"
MUTED = "#66727f"
RULE = "#c9d0d8"
VERDICT_COLOURS = {"pass": "#17803d", "fail": "#c62828", "inconclusive": "#a86400"}
DPI = 140

_STYLE = {
    # Module names are text, whatever dollar signs they hold.
    "text.parse_math": False,
    "text.color": INK,
    "font.size": 9,
    "axes.edgecolor": RULE,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.axisbelow": True,
    "grid.color": "#e9ecf0",
    "xtick.color": RULE,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "xtick.labelsize": 8.5,
    "ytick.labelsize": 8.5,
    "ytick.left": False,
    "ytick.major.pad": 1,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.borderaxespad": 0,
    "legend.borderpad": 0,
}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@contextmanager
def house_style() -> Iterator[None]:
    """Our settings in place of the user's, for the length of a block or a decorated function."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


class Canvas(Figure):
    """A figure measured in inches from its top left corner, which shows itself in a notebook."""

    def at(self, left: float, top: float) -> tuple[float, float]:
        return left / self.get_figwidth(), 1 - top / self.get_figheight()

    def panel(self, left: float, top: float, width: float, height: float, **options: Any) -> Axes:
        size = width / self.get_figwidth(), height / self.get_figheight()
        return self.add_axes((*self.at(left, top + height), *size), **options)

    def write(self, left: float, top: float, text: str, **options: Any) -> None:
        self.text(*self.at(left, top), text, **{"va": "center", **options})

    def key(self, left: float, top: float, entries: Sequence[Line2D], **options: Any) -> None:
        """Add a legend whose corner (the top left, unless ``loc`` names another) is at a point."""
        options = {"loc": "upper left", "bbox_to_anchor": self.at(left, top), **options}
        legend = self.legend(entries, [""] * len(entries), **options)
        # Set afterwards, because some versions drop a label that starts with an underscore.
        for text, entry in zip(legend.get_texts(), entries, strict=True):
            text.set_text(entry.get_label())

    def encode(self, format: str = "png") -> bytes:
        buffer = io.BytesIO()
        # zlib's usual level takes two thirds longer, for a file that is a sixth smaller.
        options = {"pil_kwargs": {"compress_level": 3}} if format == "png" else {}
        with house_style():
            self.savefig(buffer, format=format, dpi=DPI, **options)
        return buffer.getvalue()

    def draw(self, renderer: RendererBase) -> None:
        # Ticks are only made now, and read the settings of this moment.
        with house_style():
            super().draw(renderer)

    def _repr_png_(self) -> bytes:
        return self.encode()


def set_title(axes: Axes, text: str, **options: Any) -> None:
    # A given height spares matplotlib a search for one, which lays out every tick.
    axes.set_title(text, **{"y": 1.0, "pad": 5, "fontsize": 9.5, **options})


def set_size_axis(axes: Axes, sizes: Array, *, base: float | None, room: float = 0.04) -> None:
    """Tick the x axis at the sizes that were run, with ``room`` on the right for end labels."""
    if base:
        axes.set_xscale("log", base=base)
    places = np.log(sizes) if base else sizes
    span = float(places[-1] - places[0]) or 1.0
    limits = np.array([places[0] - 0.04 * span, places[-1] + room * span])
    axes.set_xlim(*(np.exp(limits) if base else limits))
    ticks = [0]
    for index, place in enumerate(places):
        if place - places[ticks[-1]] > span / 7.5:
            ticks.append(index)
    axes.set_xticks(sizes[ticks], [f"{size:g}" for size in sizes[ticks]])
    axes.xaxis.set_minor_locator(NullLocator())


def set_value_axis(axes: Axes, limits: tuple[float, float], *, base: float | None) -> None:
    """Scale the y axis, logarithmically unless ``base`` is None."""
    if base:
        axes.set_yscale("log", base=base)
        short = base == 10 and math.log10(limits[1] / limits[0]) < 2.6
        axes.yaxis.set_major_locator(LogLocator(base, subs=(1, 3) if short else (1,), numticks=8))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _tick(value, base)))
        axes.yaxis.set_minor_locator(NullLocator())
    axes.set_ylim(*limits)


def _tick(value: float, base: float) -> str:
    if base == 10 and 1e-3 <= value < 1e5:
        return f"{value:g}"
    power = math.floor(math.log(value, base) + 1e-9)
    factor = f"{value / base**power:.3g}"
    text = ("e" if base == math.e else f"{base:g}") + str(power).translate(_SUPERSCRIPTS)
    return text if factor == "1" else f"{factor}·{text}"


def signed(exponent: float) -> str:
    return f"{exponent:+.2f}".replace("-0.00", "+0.00")


def shorten(text: str, limit: int) -> str:
    """Fit text on one line of ``limit`` characters, keeping both ends."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    if len(text) <= limit:
        return text
    head = max(limit - 1, 2) * 2 // 5
    return f"{text[:head]}…{text[-max(limit - 1 - head, 1) :]}"
