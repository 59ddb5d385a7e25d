"""Text that fits its room. Sizes are given for our own font, and follow the one in force."""

from __future__ import annotations

import textwrap

import matplotlib
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

FONT_SIZE = 9
FALLBACK_FONT = "DejaVu Sans"
"""It comes with matplotlib, and has the circled numbers and superscripts that many fonts lack."""

_HINTING = 1.05  # Letters that are fitted to pixels come out up to this much wider.
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def scaled(size: float) -> float:
    """A font size, or a length that holds text, for the user's font size."""
    return size * matplotlib.rcParams["font.size"] / FONT_SIZE


def line_height(size: float = FONT_SIZE) -> float:
    return 1.25 * scaled(size) / 72


def text_width(text: str, size: float = FONT_SIZE, weight: str = "normal") -> float:
    """In inches, of one line."""
    families = [*matplotlib.rcParams["font.family"], FALLBACK_FONT]
    font = FontProperties(family=families, size=scaled(size), weight=weight)
    return _HINTING * text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


def shorten(text: str, limit: int) -> str:
    """Fit text on one line of ``limit`` characters, keeping both ends."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    if len(text) <= limit:
        return text
    head = max(limit - 1, 2) * 2 // 5
    return f"{text[:head]}…{text[-max(limit - 1 - head, 1) :]}"


def fit(text: str, inches: float, size: float = FONT_SIZE, weight: str = "normal") -> str:
    """Fit a name on one line of this length, keeping both ends."""
    short = shorten(text, 200)
    while len(short) > 3 and (width := text_width(short, size, weight)) > inches:
        short = shorten(text, int(len(short) * inches / width))
    return short


def wrap(
    text: str, inches: float, size: float = FONT_SIZE, weight: str = "normal", lines: int = 2
) -> str:
    """Break a sentence into at most so many lines of this length."""
    broken = [text := shorten(text, 600)]
    while (width := max(text_width(line, size, weight) for line in broken)) > inches:
        letters = int(max(map(len, broken)) * inches / width)
        if letters < 4:
            break
        broken = textwrap.wrap(text, letters, max_lines=lines, placeholder=" …") or [""]
    return "\n".join(broken)


def signed(exponent: float) -> str:
    return f"{exponent:+.2f}".replace("-0.00", "+0.00")


def superscript(power: int) -> str:
    return str(power).translate(_SUPERSCRIPTS)


def badge(number: int) -> str:
    """A finding's number in a circle."""
    return chr(ord("①") + number - 1) if number <= 10 else f"({number})"


def after_steps(t: int) -> str:
    """When step ``t`` is recorded: its forward pass comes before its update."""
    if t == 1:
        return "before training"
    return "after 1 step" if t == 2 else f"after {t - 1} steps"
