"""The scales, ticks and labels of one panel, fitted to its size."""

from __future__ import annotations

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from ..coord_check.fitting.fit import Array
from .canvas import MUTED
from .lettering import scaled, superscript, text_width, wrap

TITLE_SIZE = 9.5


class _InView(LogLocator):
    """matplotlib makes ticks beyond the limits too, and a tick is the dearest part of a panel."""

    def tick_values(self, vmin: float, vmax: float) -> list[float]:
        low, high = sorted((vmin, vmax))
        return [tick for tick in super().tick_values(vmin, vmax) if low <= tick <= high]


def size_of(axes: Axes) -> tuple[float, float]:
    """In inches."""
    return axes.bbox.width / axes.figure.dpi, axes.bbox.height / axes.figure.dpi


def set_title(
    axes: Axes,
    text: str,
    *,
    size: float = TITLE_SIZE,
    weight: str = "normal",
    colour: str | None = None,
    pad: float = 5,
) -> None:
    text = wrap(text, size_of(axes)[0], size, weight)
    # A given height spares matplotlib a search for one, which lays out every tick.
    title = axes.set_title(text, loc="left", y=1.0, pad=pad, size=scaled(size), weight=weight)
    if colour:
        title.set_color(colour)


def set_xlabel(axes: Axes, text: str) -> None:
    axes.set_xlabel(wrap(text, size_of(axes)[0] + 0.1))


def set_ylabel(axes: Axes, text: str) -> None:
    axes.set_ylabel(wrap(text, size_of(axes)[1] + 0.3))


def leave_blank(axes: Axes, note: str = "") -> None:
    """Show only a note. The panel can still carry a title and labels."""
    axes.set_frame_on(False)
    axes.grid(False)
    axes.tick_params(which="both", length=0, labelleft=False, labelbottom=False)
    text = wrap(note, 0.85 * size_of(axes)[0], lines=6)
    axes.text(0.42, 0.5, text, ha="center", va="center", color=MUTED, transform=axes.transAxes)


def spaced(axes: Axes, places: Array, span: float, label: str) -> list[int]:
    """Which of these places have room for a tick label, on an x axis that covers ``span``."""
    least = span * (text_width(label) + scaled(0.04)) / size_of(axes)[0]
    chosen = [0]
    for index, place in enumerate(places):
        if place - places[chosen[-1]] > least:
            chosen.append(index)
    return chosen


def set_size_axis(axes: Axes, sizes: Array, *, base: float | None = 2) -> None:
    """Tick the x axis at the sizes that were run, with room on the right for an exponent."""
    if base:
        axes.set_xscale("log", base=base)
    places = np.log(sizes) if base else sizes
    span = float(places[-1] - places[0]) or 1.0
    room = min(scaled(0.44) / size_of(axes)[0], 0.4)
    limits = np.array([places[0] - 0.04 * span, places[-1] + 1.04 * span * room / (1 - room)])
    axes.set_xlim(*(np.exp(limits) if base else limits))
    labels = [f"{size:g}" for size in sizes]
    ticks = spaced(axes, places, limits[1] - limits[0], max(labels, key=len))
    axes.set_xticks(sizes[ticks], [labels[index] for index in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def set_value_axis(
    axes: Axes, limits: tuple[float, float], *, base: float | None = 10, unit: str = ""
) -> None:
    """Scale the y axis, logarithmically unless ``base`` is None."""
    if base:
        axes.set_yscale("log", base=base)
        short = base == 10 and math.log10(limits[1] / limits[0]) < 2.6
        axes.yaxis.set_major_locator(_InView(base, subs=(1, 3) if short else (1,), numticks=8))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _tick(value, base) + unit))
        axes.yaxis.set_minor_locator(NullLocator())
    axes.set_ylim(*limits)


def _tick(value: float, base: float) -> str:
    if base == 10 and 1e-3 <= value < 1e5:
        return f"{value:g}"
    power = math.floor(math.log(value, base) + 1e-9)
    factor = f"{value / base**power:.3g}"
    text = ("e" if base == math.e else f"{base:g}") + superscript(power)
    return text if factor == "1" else f"{factor}·{text}"
