"""One panel: many lines with their seed bands, the few that matter named, and no point lost."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle
from matplotlib.path import Path
from numpy.typing import ArrayLike

from .._base.names import family
from ..coord_check.fitting.fit import Array
from .axes import size_of
from .canvas import INK, MUTED
from .curves import Lines, Mask
from .lettering import badge, fit, line_height, scaled, signed, text_width
from .palette import SOLID, Palette, label

_MAX_LABELS, _NAME_SIZE = 3, 7.5
_MOST_MARKED = 10  # Of the lines of one kind. More markers would hide the lines.
_EXEMPT = "#c5cbd3"


def value_limits(
    panels: Iterable[Lines], *, log: bool = True, also: ArrayLike = ()
) -> tuple[float, float]:
    """Limits that hold every judged line and the values in ``also``, with headroom for names."""
    parts = [np.r_[curves.low[curves.judged], curves.high[curves.judged]] for curves in panels]
    values = np.concatenate([np.ravel(part) for part in [*parts, also]])
    values = values[np.isfinite(values) & ((values > 0) | (not log))]
    if not values.size:
        return 0.1, 10.0
    places = np.log10(values).clip(-100, 100) if log else values
    low, high = places.min(), places.max()
    # At least a decade, so that a flat line looks flat.
    slack = max(1 - (high - low), 0) if log else float(high == low)
    span = high - low + slack
    limits = np.array([low - slack / 2 - 0.07 * span, high + slack / 2 + 0.2 * span])
    bottom, top = 10**limits if log else limits
    return float(bottom), float(top)


def draw_curves(
    axes: Axes, curves: Lines, palette: Palette, *, weight: float = 1.0, numbered: bool = True
) -> None:
    """Draw lines on axes whose scales and limits are set.

    ``weight`` thickens them, and ``numbered`` gives a culprit the number of its finding.
    """
    axes.grid(axis="y")
    if not len(curves.names):
        return
    judged = curves.judged
    colours = to_rgba_array([palette.colours[name] for name in curves.names])
    colours[~judged] = to_rgba_array(_EXEMPT)
    named = _worth_naming(curves)
    bold = np.array([name in curves.culprits for name in curves.names])
    bold[named] = True

    crowd = np.clip(20 / len(colours), 0.1, 1.0)
    widths = weight * np.where(bold, 1.7, 0.55 + 0.75 * crowd**0.5)
    faded = colours.copy()
    faded[:, 3] = np.where(bold, 1.0, 0.4 + 0.5 * crowd)
    shown = np.isfinite(curves.mean) & ((curves.mean > 0) | (axes.get_yscale() != "log"))
    layer = bold.astype(int)
    layer[named] = 2
    order = [index for index in np.argsort(layer, kind="stable") if shown[index].any()]
    if order:
        _draw_bands(axes, curves, shown, order, colours, alpha=0.04 + 0.12 * crowd)
        lines = LineCollection(
            [np.c_[curves.sizes[shown[i]], curves.mean[i, shown[i]]] for i in order],
            colors=faded[order],
            linewidths=widths[order],
            linestyles=[palette.dashes.get(curves.names[i], SOLID) for i in order],
            gid="lines",
        )
        axes.add_collection(lines, autolim=False)
    # A line of one point would be invisible.
    marked = _sample(curves, palette) | (shown.sum(axis=1) == 1)
    marked[named] = True
    rank, size = np.nonzero((shown & marked[:, None])[order])
    if rank.size:
        line = np.array(order)[rank]
        points = curves.sizes[size], curves.mean[line, size]
        areas = weight * np.where(bold[line], 20, 14)
        marks = axes.scatter(*points, areas, faded[line], linewidths=0, zorder=3, gid="points")
        marks.set_paths([_outline(palette.markers[name]) for name in curves.names[line]])
    _mark_edges(axes, curves, colours)
    named = [index for index in named if shown[index].any()]
    _name_lines(axes, curves, named, shown, colours, numbered)


def mark_entries(axes: Iterable[Axes], panels: Iterable[Lines]) -> list[Line2D]:
    """Legend entries for the special marks that these panels hold."""
    drawn = {artist.get_gid() for panel in axes for artist in panel.collections}
    entries = [
        Line2D([], [], color=INK, linestyle="", marker=marker, markersize=5, label=text)
        for gid, marker, text in [("diverged", "x", "NaN or Inf"), ("zero", "v", "zero, or below")]
        if gid in drawn
    ]
    if not all(curves.judged.all() for curves in panels):
        entries.append(Line2D([], [], color=_EXEMPT, linewidth=1, label="not judged"))
    return entries


def _worth_naming(curves: Lines) -> list[int]:
    """A line of each finding, if possible a steep one; then the worst others by family."""
    excess = curves.excess
    ranked = [int(index) for index in np.argsort(-excess, kind="stable") if excess[index] > -np.inf]
    priority = {name: place for place, name in enumerate(curves.culprits)}
    blamed = sorted(
        (index for index in ranked if curves.names[index] in priority),
        key=lambda index: (excess[index] <= 0, priority[curves.names[index]]),
    )
    others = [index for index in ranked if curves.names[index] not in priority]
    chosen: dict[object, int] = {}
    for index in blamed:
        chosen.setdefault(curves.culprits[curves.names[index]], index)
    for index in others:
        if chosen and (excess[index] <= 0 or len(chosen) >= 2):
            break
        # A module that only passes on its child's output would name the same line twice.
        if (
            not np.isclose(curves.mean[list(chosen.values())], curves.mean[index], atol=0)
            .all(1)
            .any()
        ):
            chosen.setdefault(family(curves.names[index]), index)
    return list(chosen.values())[:_MAX_LABELS]


def _sample(curves: Lines, palette: Palette) -> Mask:
    """Some judged lines of each marker, from the first block to the last."""
    markers = np.array([palette.markers[name] for name in curves.names])
    chosen = np.zeros(len(markers), dtype=bool)
    for marker in np.unique(markers[curves.judged]):
        lines = np.flatnonzero((markers == marker) & curves.judged)
        chosen[lines[:: math.ceil(len(lines) / _MOST_MARKED)]] = True
    return chosen


@cache
def _outline(marker: str) -> Path:
    style = MarkerStyle(marker)
    return style.get_path().transformed(style.get_transform())


def _draw_bands(
    axes: Axes, curves: Lines, shown: Mask, order: Sequence[int], colours: Array, alpha: float
) -> None:
    low = np.maximum(curves.low, axes.get_ylim()[0])
    spread = [index for index in order if (curves.high[index] > low[index]).any()]
    outlines = []
    for index in spread:
        keep = shown[index]
        x, y = curves.sizes[keep], np.r_[low[index, keep], curves.high[index, keep][::-1]]
        outlines.append(np.c_[np.r_[x, x[::-1]], y])
    if outlines:
        bands = PolyCollection(
            outlines, facecolors=colours[spread], alpha=alpha, linewidths=0, gid="bands"
        )
        axes.add_collection(bands, autolim=False)


def _mark_edges(axes: Axes, curves: Lines, colours: Array) -> None:
    """Put what the axis cannot hold on its edges, where a log plot would drop it in silence."""
    marks = [
        ("diverged", curves.diverged, 1.0, "x"),
        ("zero", curves.mean < axes.get_ylim()[0], 0.025, "v"),
    ]
    for gid, where, height, marker in marks:
        sizes = np.nonzero(where.any(axis=0))[0]
        if sizes.size:
            # A mark takes its line's colour, unless it stands for several.
            tints = colours[where.argmax(axis=0)[sizes]]
            tints[where.sum(axis=0)[sizes] > 1] = to_rgba_array(INK if gid == "diverged" else MUTED)
            axes.scatter(
                curves.sizes[sizes],
                np.full(sizes.size, height),
                s=26,
                c=tints,
                marker=marker,
                linewidths=1.5 if marker == "x" else 0,
                transform=axes.get_xaxis_transform(),
                clip_on=False,
                zorder=4,
                gid=gid,
            )


def _name_lines(
    axes: Axes, curves: Lines, named: list[int], shown: Mask, colours: Array, numbered: bool
) -> None:
    """List the names in the corner, and repeat each exponent at the end of its line."""
    width, height = size_of(axes)
    pitch = 1.12 * line_height(_NAME_SIZE)
    to_axes = axes.transData + axes.transAxes.inverted()
    backing = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 0.5}
    ends = []
    for row, index in enumerate(named):
        name, exponent = curves.names[index], signed(curves.exponents[index])
        style: dict[str, Any] = {"size": scaled(_NAME_SIZE), "color": legible(colours[index])}
        prefix = "worst: " if curves.excess[index] <= 0 else ""
        if name in curves.culprits:
            prefix = f"{badge(curves.culprits[name])} " if numbered else ""
        room = 0.97 * width - text_width(f"{prefix}  {exponent}", _NAME_SIZE)
        text = f"{prefix}{fit(label(name), room, _NAME_SIZE)}  {exponent}"
        place = (0.02, 1), (0, -4 - 72 * row * pitch), "axes fraction", "offset points"
        axes.annotate(text, *place, va="top", bbox=backing, **style)
        last = np.nonzero(shown[index])[0][-1]
        x, y = to_axes.transform((curves.sizes[last], curves.mean[index, last]))
        ends.append((y, x, exponent, style))
    ceiling = 1.0
    for y, x, exponent, style in sorted(ends, key=lambda end: -end[0]):
        ceiling = min(y, ceiling - 0.9 * pitch / height)
        axes.text(
            x + 0.05 / width, ceiling, exponent, va="center", transform=axes.transAxes, **style
        )


def legible(colour: Any) -> Array:
    """The colour, darkened as far as small text on white needs."""
    rgb = to_rgba_array(colour)[0, :3]
    return rgb * min(0.38 / float(rgb @ [0.3, 0.59, 0.11]), 1.0)
