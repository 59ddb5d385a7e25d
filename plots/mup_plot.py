"""``plot_coord_data``, with the arguments of the mup package's function of that name."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from os import PathLike
from typing import Literal, NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D

from .axes import TITLE_SIZE, set_size_axis, set_value_axis
from .curves import Lines, gather
from .lettering import fit, scaled, wrap
from .palette import Palette, by_layer, by_value
from .panel import draw_curves, mark_entries, value_limits
from .sheet import Grid, Sheet, UserAxes, add_legend, open_sheet

_LISTED = 12
_KEY_PITCH, _KEY_LETTER, _KEY_HANDLE = 0.13, 0.062, 0.55


class _Key(NamedTuple):
    """The legend's shape, with the width of a column in inches."""

    rows: int
    columns: int
    width: float


def plot_coord_data(
    df: pd.DataFrame,
    y: str = "l1",
    save_to: str | PathLike[str] | None = None,
    suptitle: str | None = None,
    x: str = "width",
    hue: str = "module",
    legend: Literal["auto", "brief", "full"] | bool | None = "full",
    name_contains: str | None = None,
    name_not_contains: str | None = None,
    module_list: Iterable[str] | None = None,
    loglog: bool = True,
    logbase: float = 2,
    face_color: str | None = None,
    subplot_width: float = 5,
    subplot_height: float = 4,
    *,
    quantity: str | None = None,
    ax: UserAxes = None,
    fig: FigureBase | None = None,
) -> Figure:
    """Draw ``y`` against ``x``, one panel for each step, and return the matplotlib figure.

    Unlike in mup, a band is the range of the seeds, text is never TeX, and pyplot does not know the
    figure. For a window, pass ``fig=plt.figure()`` and call ``plt.show()``.

    Args:
        df: From ``get_coord_data`` (ours or mup's), or a report's ``data``.
        y: The column to draw. Rows that share a point give its mean and its band.
        x: The column along the horizontal axis.
        save_to: A file to write; its suffix picks the format.
        suptitle: A title above all the panels.
        hue: The column that has one line for each of its values.
        legend: ``"full"`` lists the modules, folding those that differ only in their block;
            ``"brief"`` lists kinds of layer; ``"auto"`` chooses by their number; False, nothing.
        name_contains: A regular expression that chooses modules.
        name_not_contains: One that leaves modules out.
        module_list: The modules to draw, in place of those two filters.
        loglog: Whether both axes are logarithmic.
        logbase: The base of their ticks.
        face_color: The figure's background.
        subplot_width: The figure's inches for each step.
        subplot_height: Its height in inches.
        quantity: Which of a report's quantities to draw; by default the activations.
        ax: Your own axes, one for each step.
        fig: Your own figure or subfigure.
    """
    if (ax is not None or fig is not None) and (subplot_width, subplot_height) != (5, 4):
        raise ValueError(
            "Your own figure has its size: leave out subplot_width and subplot_height."
        )
    _check_options(legend, logbase, subplot_width, subplot_height)
    _check_columns(df, x, y, hue, loglog)
    rows = _of_quantity(df, quantity)
    rows = _of_modules(rows, name_contains, name_not_contains, module_list)
    rows = _with_statistic(rows, y)
    signed = loglog and (rows[y] < 0).any()
    rows = rows.assign(**{y: rows[y].abs() if signed else rows[y]}, _line=rows[hue].map(str))
    curves = gather(rows, x, y, by="module" if hue == "module" else "_line")

    palette, steps = _palette(curves, hue, legend), sorted(set(curves.steps))
    with open_sheet(ax, fig) as sheet:
        size = (subplot_width * len(steps), subplot_height) if sheet.is_ours else sheet.size
        key = _key_shape(palette.entries, size) if legend else _Key(0, 0, 0)
        (panels,) = sheet.lay_out(_grid(size, len(steps), key, has_title=bool(suptitle)))
        _draw(panels, curves, palette, logbase if loglog else None)
        for axes in panels:
            axes.set_xlabel(x)
        panels[0].set_ylabel(f"|{y}|" if signed else y)
        if legend:
            _write_key(sheet, palette.entries, mark_entries(panels, [curves]), key)
        if suptitle:
            sheet.host.suptitle(wrap(suptitle, size[0], 12, "bold"), size=scaled(12), weight="bold")
        if face_color:
            sheet.host.set_facecolor(face_color)
    if save_to is not None:
        sheet.figure.savefig(save_to)
    return sheet.figure


def _check_options(legend: object, logbase: float, width: float, height: float) -> None:
    if legend not in ("auto", "brief", "full", True, False, None):
        raise ValueError(f"legend must be 'auto', 'brief', 'full' or False, not {legend!r}.")
    if not logbase > 1:
        raise ValueError(f"logbase must be above 1, not {logbase}.")
    if not (width > 0 and height > 0):
        raise ValueError(f"subplot_width and subplot_height must be positive: {width}, {height}.")


def _check_columns(df: pd.DataFrame, x: str, y: str, hue: str, loglog: bool) -> None:
    if not isinstance(df, pd.DataFrame):
        raise TypeError(f"Expected a DataFrame, such as report.data, not {type(df).__name__}.")
    for column in ("module", "t", x, y, hue):
        if column not in df:
            raise ValueError(f"The frame has no column {column!r}; it has {list(df.columns)}.")
    for column in ("t", x, y):
        if len(df) and not pd.api.types.is_numeric_dtype(df[column]):
            raise ValueError(f"Column {column!r} must hold numbers, not {df[column].dtype}.")
    if df[["t", x]].isna().any(axis=None):
        raise ValueError(f"Some rows have no 't' or no {x!r}: drop them or fill them in.")
    if loglog and (df[x] <= 0).any():
        raise ValueError(f"Column {x!r} is not all positive: pass loglog=False.")


def _of_quantity(df: pd.DataFrame, quantity: str | None) -> pd.DataFrame:
    present = list(df["quantity"].unique()) if "quantity" in df else ["activation"]
    if quantity is None and len(present) <= 1:
        return df
    quantity = quantity or "activation"
    if quantity not in present:
        raise ValueError(f"The frame has no quantity {quantity!r}: choose among {present}.")
    return df[df["quantity"] == quantity] if "quantity" in df else df


def _of_modules(
    df: pd.DataFrame, contains: str | None, lacks: str | None, listed: Iterable[str] | None
) -> pd.DataFrame:
    # pandas reads the root's empty name as NaN, and a Sequential's names as numbers.
    spelled = {name: _spell(name) for name in df["module"].dropna().unique()}
    df = df.assign(module=df["module"].astype(object).map(spelled).fillna(""))
    names = list(df["module"].unique())
    if listed is not None:
        chosen = {listed} if isinstance(listed, str) else set(map(_spell, listed))
    else:
        # Like mup, leave out the root, whose output repeats the last layer's.
        chosen = {name for name in names if name or len(names) == 1}
        if contains is not None:
            chosen = {name for name in chosen if _matches(contains, name)}
        if lacks is not None:
            chosen = {name for name in chosen if not _matches(lacks, name)}
    rows = df[df["module"].isin(chosen)]
    if rows.empty:
        raise ValueError(f"No module is left to draw; the frame's first are {names[:8]}.")
    return rows


def _matches(pattern: str, name: str) -> bool:
    try:
        return re.search(pattern, name) is not None
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression ({error}): escape it.") from None


def _spell(name: object) -> str:
    return f"{name:g}" if isinstance(name, float) else str(name)


def _with_statistic(rows: pd.DataFrame, y: str) -> pd.DataFrame:
    """Outputs, inputs and parameters have their own statistics: a NaN there is no divergence."""
    roles = {name: re.findall(r":(in|param)\[", name)[:1] for name in rows["module"].unique()}
    role = rows["module"].map({name: "".join(found) for name, found in roles.items()})
    recorded = rows[y].notna().groupby(role.to_numpy()).transform("any").to_numpy()
    return rows[recorded] if recorded.any() else rows


def _palette(curves: Lines, hue: str, legend: object) -> Palette:
    if hue != "module" or (legend != "brief" and len(set(curves.names)) <= _LISTED):
        return by_value(curves.names)
    return by_layer(curves.names, detailed=legend == "full")


def _key_shape(entries: list[Line2D], size: tuple[float, float]) -> _Key:
    """It takes at most a third of the width, and leaves two rows for the marks."""
    rows, room = max(int((size[1] - 0.4) / scaled(_KEY_PITCH)), 2), size[0] / 3
    letters = max(14, *(len(str(entry.get_label())) for entry in entries))
    width = min(scaled(_KEY_HANDLE + _KEY_LETTER * min(letters, 44)), room)
    return _Key(rows, min(math.ceil((len(entries) + 2) / rows), int(room / width)), width)


def _grid(size: tuple[float, float], steps: int, key: _Key, *, has_title: bool) -> Grid:
    """The figure's size is given, so margins shrink with one that is too small to afford them."""
    width, height = size
    left, right = min(0.75, width / 5), key.columns * key.width / scaled(1) + width / 100
    top, bottom = min(0.7 if has_title else 0.35, height / 4), min(0.55, height / 4)
    pitch = (width - left - right) / (steps - 0.04)
    margins = {"left": left, "right": right, "top": top, "bottom": bottom, "column_gap": pitch / 25}
    return Grid(widths=[0.96 * pitch] * steps, heights=[height - top - bottom], **margins)


def _draw(panels: list[Axes], curves: Lines, palette: Palette, base: float | None) -> None:
    limits = value_limits([curves], log=bool(base))
    for axes, step in zip(panels, sorted(set(curves.steps)), strict=True):
        set_size_axis(axes, curves.sizes, base=base)
        set_value_axis(axes, limits, base=base)
        axes.tick_params(labelleft=axes is panels[0])
        axes.set_title(f"t={step:g}", y=1.0, size=scaled(TITLE_SIZE))
        draw_curves(axes, curves.at(step), palette)


def _write_key(sheet: Sheet, lines: list[Line2D], marks: list[Line2D], key: _Key) -> None:
    if not sheet.is_whole:
        sheet.add_key(_cut(lines, _LISTED) + marks)
        return
    entries = _cut(lines, key.rows * key.columns - len(marks)) + marks
    for entry in entries:
        entry.set_label(fit(str(entry.get_label()), key.width - scaled(_KEY_HANDLE), 7))
    options = {"ncols": key.columns, "labelspacing": 0.28, "handlelength": 3, "columnspacing": 1}
    add_legend(
        sheet.host, entries, loc="outside right center", frameon=False, borderpad=0, **options
    )


def _cut(entries: list[Line2D], limit: int) -> list[Line2D]:
    if len(entries) <= limit:
        return entries
    kept = entries[: max(limit - 1, 0)]
    return [*kept, Line2D([], [], linestyle="", label=f"and {len(entries) - len(kept)} more")]
