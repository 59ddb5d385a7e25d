"""The look of a figure of our own, and how it is saved.

pyplot is never used, so no window opens and no figure outlives its last reference.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure

from .lettering import FONT_SIZE

INK = "#1f2933"
MUTED = "#66727f"
RULE = "#c9d0d8"
TOLERATED = "#dcf0e2"
VERDICT_COLOURS = {"pass": "#17803d", "fail": "#c62828", "inconclusive": "#a86400"}
DPI = 140

_STYLE = {
    # Module names are text, whatever dollar signs they hold.
    "text.parse_math": False,
    "text.color": INK,
    "font.size": FONT_SIZE,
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
}
_AS_TEXT: dict[Any, Any] = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "pdf.use14corefonts": False,
}


@contextmanager
def house_style() -> Iterator[None]:
    """Our settings in place of the user's, for the length of a block."""
    # A file's fonts are written after the drawing, and both must go by the same settings.
    of_files: dict[Any, Any] = dict(matplotlib.rcParams.find_all(r"^(pdf|ps|svg)\."))
    with matplotlib.style.context(["default", _STYLE, of_files]):
        yield


class Canvas(Figure):
    """A figure that keeps its style, saves its text as text, and shows itself in a notebook."""

    def draw(self, renderer: RendererBase) -> None:
        # Ticks are only made now, and read the settings of this moment.
        with house_style():
            super().draw(renderer)

    def savefig(self, fname: Any, **options: Any) -> None:
        # A PdfPages writes its fonts when it is closed, so there the user's settings must hold.
        is_one_of_many_pages = hasattr(fname, "savefig")
        with matplotlib.rc_context({} if is_one_of_many_pages else _AS_TEXT):
            super().savefig(fname, **options)

    def _repr_png_(self) -> bytes:
        return encode(self)


def encode(figure: Figure, format: str = "png") -> bytes:
    buffer = io.BytesIO()
    options: dict[str, Any] = {"format": format, "dpi": DPI}
    if format == "png":
        # zlib's usual level takes two thirds longer, for a file that is a sixth smaller.
        options["pil_kwargs"] = {"compress_level": 3}
    with house_style():
        figure.savefig(buffer, **options)
    return buffer.getvalue()
