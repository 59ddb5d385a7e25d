"""The verdict above a figure, or above each of its columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.text import Annotation

from .axes import TITLE_SIZE, size_of
from .canvas import VERDICT_COLOURS
from .lettering import fit, line_height, scaled, text_width, wrap
from .sheet import Sheet

_HEADLINE_SIZE, _NAME_SIZE = 10.5, 17
_BADGED, _STORY = 0.85, 0.42
"""In inches above the titles: the top of a heading with a badge, and that of its story."""


@dataclass(frozen=True)
class Heading:
    """What stands above a column. Without a verdict, that is its name alone."""

    name: str
    verdict: str | None = None
    story: str = ""


def write_headline(sheet: Sheet, sentences: Sequence[str], *, brief: str, colour: str) -> None:
    """Sentences above all panels. The user's axes have room only for the ``brief`` form."""
    if not sheet.is_whole:
        first = sheet.panels[0]
        _write_plainly(first, _above_titles([first]), brief, color=colour)
        return
    width, height = sheet.size
    text = "\n".join(wrap(sentence, width - 0.3, _HEADLINE_SIZE) for sentence in sentences)
    sheet.host.suptitle(text, x=0.15 / width, ha="left", size=scaled(_HEADLINE_SIZE), color=colour)
    # matplotlib puts it a fiftieth of the height below the top.
    sheet.widen("top", len(text.splitlines()) * line_height(_HEADLINE_SIZE) + height / 50 + 0.05)


def write_headings(sheet: Sheet, row: Sequence[Axes], headings: Sequence[Heading]) -> None:
    """A heading above each panel of the first row, which have their titles."""
    bottom = _above_titles(row)
    for axes, heading in zip(row, headings, strict=True):
        if heading.verdict is None:
            _write_plainly(axes, bottom, heading.name)
        elif sheet.is_whole:
            _write_with_badge(axes, bottom, heading, heading.verdict)
        else:
            text = f"{heading.name}: {heading.verdict.upper()}"
            _write_plainly(axes, bottom, text, color=VERDICT_COLOURS[heading.verdict])
    if sheet.is_whole:
        has_badges = any(heading.verdict for heading in headings)
        sheet.widen("top", scaled(_BADGED) if has_badges else line_height(_HEADLINE_SIZE))


def _above_titles(row: Sequence[Axes]) -> float:
    def top(axes: Axes) -> float:
        pad = axes.titleOffsetTrans.get_matrix()[1, 2] / axes.figure.dpi  # type: ignore[attr-defined]
        return pad + len(axes.get_title("left").splitlines()) * line_height(TITLE_SIZE)

    return max(map(top, row)) + 0.04


def _write(axes: Axes, inches: float, text: str, **style: Any) -> Annotation:
    """So far above the panel's top left corner."""
    return axes.annotate(text, (0, 1), (0, 72 * inches), "axes fraction", "offset points", **style)


def _write_plainly(axes: Axes, bottom: float, text: str, **style: Any) -> None:
    text = fit(text, size_of(axes)[0], _HEADLINE_SIZE, "bold")
    _write(axes, bottom, text, size=scaled(_HEADLINE_SIZE), weight="bold", **style)


def _write_with_badge(axes: Axes, bottom: float, heading: Heading, verdict: str) -> None:
    colour, width, word = VERDICT_COLOURS[verdict], size_of(axes)[0], f" {verdict.upper()} "
    name = fit(heading.name, width - text_width(word, 10, "bold") - 0.2, _NAME_SIZE, "bold")
    style: dict[str, Any] = {"size": scaled(_NAME_SIZE), "weight": "bold", "va": "center"}
    written = _write(axes, bottom + scaled(_BADGED - 0.18), name, **style)
    pill = {"boxstyle": "round,pad=0.35,rounding_size=0.8", "facecolor": colour, "linewidth": 0}
    style |= {"size": scaled(10), "color": "white", "bbox": pill}
    axes.annotate(word, (1, 0.5), (14, 0), written, "offset points", **style)
    story = wrap(heading.story, width, TITLE_SIZE)
    _write(axes, bottom + scaled(_STORY), story, va="top", color=colour, size=scaled(TITLE_SIZE))
