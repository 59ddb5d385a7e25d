"""The names on the left of a figure that has a row for each tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes

from .._base.names import pattern_of
from .lettering import badge, fit, scaled, text_width
from .palette import group_label

MOST_ROWS = 60
_FOLD_ABOVE = 24
_SIZE, _LONGEST = 8, 3.0


class RowLabel(NamedTuple):
    text: str
    is_numbered: bool


def rows_of(names: Iterable[str]) -> list[list[str]]:
    """A row for each name. In a large model, those of all blocks and experts share one."""
    distinct = list(dict.fromkeys(names))
    rows: dict[str, list[str]] = {}
    for name in distinct:
        rows.setdefault(pattern_of(name) if len(distinct) > _FOLD_ABOVE else name, []).append(name)
    return list(rows.values())


def row_labels(
    rows: Sequence[Sequence[str]], numbers: Mapping[str, int], inches: float
) -> list[RowLabel]:
    """Each row's names as one label of at most that length, behind its first finding's number."""
    labels = []
    for row in rows:
        text = fit(group_label(row), min(inches, scaled(_LONGEST)), _SIZE)
        number = min((numbers[name] for name in row if name in numbers), default=None)
        labels.append(RowLabel(f"{badge(number)} {text}" if number else text, number is not None))
    return labels


def room_for(labels: Sequence[RowLabel]) -> float:
    """The margin that they need, as a ``Grid`` takes it."""
    return 0.25 + max(text_width(label.text, _SIZE) for label in labels) / scaled(1)


def label_rows(axes: Axes, labels: Sequence[RowLabel], colour: str) -> None:
    """Row n lies between n and n + 1. ``colour`` is that of the numbered ones."""
    edge = axes.get_yaxis_transform()
    for row, label in enumerate(labels):
        place = (0, row + 0.5), (-5, 0), edge, "offset points"
        text = axes.annotate(label.text, *place, ha="right", va="center", size=scaled(_SIZE))
        if label.is_numbered:
            text.set_color(colour)
