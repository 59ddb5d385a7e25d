"""Which colour a line gets: a hue for its kind of layer, darker with depth."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D

from .._base.names import display, family, module_of, unwrapped

Colour = tuple[float, float, float]
Dash = tuple[float, tuple[float, ...]]

SOLID: Dash = (0, ())
_GREY = "#8793a1"
# A name says less than a class would, but it is all that stored data holds. The first match wins.
_KINDS = {
    "norm": (r"(norm|(^|[._])(ln|bn|gn))[^.]*$", "#2a9d8f"),
    "embedding": (r"emb(ed|$)(?<!unembed)|(^|\.)w[tp]e$|(^|\.)(tokens?|positions?)$", "#8e5bd0"),
    "attention": (r"att(n|ention)|qkv|(^|\.)[qkvo]_proj$", "#2674d9"),
    "MLP": (r"mlp|ffn|feed_?forward|expert|(^|\.)(up|down)(_proj)?$", "#f08c1a"),
    "readout": (r"head|readout|logits|classifier|unembed|^(out(put)?)?$", "#d6336c"),
    "convolution": (r"conv|stem", "#6a994e"),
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
    """Each name's colour and dashes, and the legend that explains them."""

    colours: dict[str, Colour]
    dashes: dict[str, Dash]
    entries: list[Line2D]


def label(name: str) -> str:
    """A name as the user's source spells it, unless that would make a wrapper its own parent."""
    plain = unwrapped(name)
    return display(plain if name.endswith(plain.rpartition(".")[2]) else name)


def by_value(values: Iterable[str]) -> Palette:
    """A colour and a legend entry for each value."""
    names = list(dict.fromkeys(values))
    colours = dict(zip(names, _distinct(len(names)), strict=True))
    return Palette(colours, {}, [_entry(label(name), colours[name]) for name in names])


def by_layer(names: Iterable[str], *, detailed: bool = False) -> Palette:
    """Colour modules and parameters alike, so that a weight matches its module in another panel.

    The legend lists the kinds. A ``detailed`` one lists every name, folding those that differ
    only in their block, and tells the names of one kind apart by their dashes.
    """
    owners = {name: _PARAMETER.sub("", unwrapped(module_of(name))) for name in names}
    kinds = _kinds(list(dict.fromkeys(owners.values())))
    hues = _hues(list(dict.fromkeys(kinds.values())))
    shades = _shades(kinds)
    colours = {name: _shade(hues[kinds[owner]], shades[owner]) for name, owner in owners.items()}
    if not detailed:
        return Palette(colours, {}, [_entry(kind, hue) for kind, hue in hues.items()])

    dashes, entries = {}, []
    for kind, hue in hues.items():
        groups: dict[str, list[str]] = {}
        for name in (name for name, owner in owners.items() if kinds[owner] == kind):
            groups.setdefault(family(name), []).append(name)
        for index, members in enumerate(groups.values()):
            dash = _DASHES[index % len(_DASHES)]
            dashes.update(dict.fromkeys(members, dash))
            entries.append(_entry(group_label(members), hue, dash))
    return Palette(colours, dashes, entries)


def group_label(members: Sequence[str]) -> str:
    """One label for the same module in several blocks."""
    if len(members) == 1:
        return label(members[0])
    return f"{label(family(members[0]))} (x{len(members)})"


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


def _hues(kinds: list[str]) -> dict[str, Colour]:
    fixed = {kind: to_rgb(colour) for kind, (_, colour) in _KINDS.items()} | {
        "other": to_rgb(_GREY)
    }
    kinds = sorted(kinds, key=lambda kind: kind == "other")
    if all(kind in fixed for kind in kinds):
        return {kind: fixed[kind] for kind in kinds}
    return dict(zip(kinds, _distinct(len(kinds)), strict=True))


def _distinct(count: int) -> list[Colour]:
    own = [_KINDS[kind][1] for kind in ("attention", "MLP", "norm", "readout", "embedding")]
    own += [_KINDS["convolution"][1], "#8c5a3c", "#3bb5dc", _GREY]
    if count <= len(own):
        return [to_rgb(colour) for colour in own[:count]]
    import seaborn  # It takes a second to import, which most figures need not wait for.

    return list(seaborn.color_palette("husl", count))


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


def _entry(text: str, colour: Colour, dash: Dash = SOLID) -> Line2D:
    return Line2D([], [], color=colour, linestyle=dash, linewidth=1.8, label=text)
