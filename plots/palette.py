"""How a line looks: a hue and a marker for its kind of layer, darker with depth."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D

from .._base.names import display, family, module_of, pattern_of, unwrapped

Colour = tuple[float, float, float]
Look = tuple[Colour, str]
Dash = tuple[float, tuple[float, ...]]

SOLID: Dash = (0, ())
COLOURS = ("#1f6fd0", "#f0a010", "#009e73", "#b5281b", "#3b1f7a", "#66ccee", "#cc79a7", "#6b5b1e")
"""They stay apart under each kind of colour blindness. In grey, the markers tell them apart."""
MARKERS = ("o", "s", "^", "D", "P", "<", ">", "p", "*")
_GREY = "#9aa0a8"
# A name says less than a class would, but it is all that stored data holds. The first match wins.
# Each kind has its pattern, and its place among the colours and the markers.
_KINDS = {
    "norm": (r"(norm|(^|[._])(ln|bn|gn))[^.]*$", 2),
    "embedding": (r"emb(ed|$)(?<!unembed)|(^|\.)w[tp]e$|(^|\.)(tokens?|positions?)$", 4),
    "attention": (r"att(n|ention)|qkv|(^|\.)[qkvo]_proj$", 0),
    "MLP": (r"mlp|ffn|feed_?forward|expert|(^|\.)(up|down)(_proj)?$", 1),
    "readout": (r"head|readout|logits|classifier|unembed|^(out(put)?)?$", 3),
    "convolution": (r"conv|stem", 5),
}
_DASHES: list[Dash] = [
    SOLID,
    (0, (4, 1.5)),
    (0, (1, 1.2)),
    (0, (4, 1.2, 1, 1.2)),
    (0, (8, 1.5)),
    (0, (1, 3)),
    (0, (2.5, 3)),
    (0, (4, 1, 1, 1, 1, 1)),
]
_FEW = 8
_PARAMETER = re.compile(r"(^|\.)(weight|bias)\w*$")


@dataclass(frozen=True)
class Palette:
    """Each name's colour, marker and dashes, and the legend that explains them."""

    colours: dict[str, Colour]
    markers: dict[str, str]
    dashes: dict[str, Dash]
    entries: list[Line2D]


def label(name: str) -> str:
    """A name as the user's source spells it, unless that would make a wrapper its own parent."""
    plain = unwrapped(name)
    return display(plain if name.endswith(plain.rpartition(".")[2]) else name)


def by_value(values: Iterable[str]) -> Palette:
    """A colour and a legend entry for each value."""
    names = list(dict.fromkeys(values))
    looks = dict(zip(names, _distinct(len(names)), strict=True))
    colours = {name: colour for name, (colour, _) in looks.items()}
    markers = {name: marker for name, (_, marker) in looks.items()}
    return Palette(colours, markers, {}, [_entry(label(name), looks[name]) for name in names])


def by_layer(names: Iterable[str], *, detailed: bool = False) -> Palette:
    """Colour modules and parameters alike, so that a weight matches its module in another panel.

    The legend lists the kinds. A ``detailed`` one lists every name, folding those that differ
    only in their block, and tells the names of one kind apart by their dashes.
    """
    owners = {name: _PARAMETER.sub("", unwrapped(module_of(name))) for name in names}
    kinds = _kinds(list(dict.fromkeys(owners.values())))
    looks = _looks(list(dict.fromkeys(kinds.values())))
    shades = _shades(kinds)
    colours = {name: _shade(looks[kinds[own]][0], shades[own]) for name, own in owners.items()}
    markers = {name: looks[kinds[owner]][1] for name, owner in owners.items()}
    if not detailed:
        return Palette(colours, markers, {}, [_entry(kind, look) for kind, look in looks.items()])

    dashes, entries = {}, []
    for kind, look in looks.items():
        groups: dict[str, list[str]] = {}
        for name in (name for name, owner in owners.items() if kinds[owner] == kind):
            groups.setdefault(pattern_of(name), []).append(name)
        for index, members in enumerate(groups.values()):
            dash = _DASHES[index % len(_DASHES)]
            dashes.update(dict.fromkeys(members, dash))
            entries.append(_entry(group_label(members), look, dash))
    return Palette(colours, markers, dashes, entries)


def group_label(members: Sequence[str]) -> str:
    """One label for the same module in several blocks or experts."""
    if len(members) == 1:
        return label(members[0])
    return f"{label(pattern_of(members[0]))} (x{len(members)})"


def _kinds(modules: list[str]) -> dict[str, str]:
    if len(modules) <= _FEW:
        return {module: display(module) for module in modules}
    kinds = {module: _recognise(module) for module in modules}
    unknown = [module for module in modules if kinds[module] == "other"]
    if len(unknown) > len(modules) / 2:
        # The model has its own words, so its commonest names stand in for kinds.
        common = dict(Counter(map(family, unknown)).most_common(_FEW))
        kinds |= {name: display(family(name)) for name in unknown if family(name) in common}
    return kinds


def _recognise(module: str) -> str:
    found = (kind for kind, (words, _) in _KINDS.items() if re.search(words, module.lower()))
    return next(found, "other")


def _looks(kinds: list[str]) -> dict[str, Look]:
    usual = _distinct(len(MARKERS))
    fixed = {kind: usual[place] for kind, (_, place) in _KINDS.items()} | {"other": usual[-1]}
    kinds = sorted(kinds, key=lambda kind: kind == "other")
    if all(kind in fixed for kind in kinds):
        return {kind: fixed[kind] for kind in kinds}
    return dict(zip(kinds, _distinct(len(kinds)), strict=True))


def _distinct(count: int) -> list[Look]:
    colours = [to_rgb(colour) for colour in (*COLOURS, _GREY)]
    if count > len(colours):
        import seaborn  # It takes a second to import, which most figures need not wait for.

        colours = list(seaborn.color_palette("husl", count))
    return list(zip(colours[:count], cycle(MARKERS)))


def _shades(kinds: dict[str, str]) -> dict[str, float]:
    """From -1 in the first block to +1 in the last, among a module's namesakes of one kind."""
    groups: dict[tuple[str, str], list[str]] = {}
    for module, kind in kinds.items():
        groups.setdefault((kind, family(module)), []).append(module)
    return {
        module: 2 * index / (len(members) - 1) - 1 if len(members) > 1 else 0.0
        for members in groups.values()
        for index, module in enumerate(members)
    }


def _shade(colour: Colour, depth: float) -> Colour:
    target, share = (0.0, 0.25 * depth) if depth > 0 else (1.0, -0.35 * depth)
    red, green, blue = np.array(colour) * (1 - share) + target * share
    return red, green, blue


def _entry(text: str, look: Look, dash: Dash = SOLID) -> Line2D:
    colour, marker = look
    return Line2D([], [], color=colour, marker=marker, ms=4, linestyle=dash, lw=1.5, label=text)
