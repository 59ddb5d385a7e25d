"""Checks shared by the config's sections. Each message names the key to change."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection


def suggestion(word: object, choices: Collection[str]) -> str:
    """A sentence with the nearest choice, or with all of them where none is near."""
    nearest = difflib.get_close_matches(str(word).lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(choices)}."


def require_choice(key: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{key} cannot be {value!r}. {suggestion(value, choices)}")


def require_positive(key: str, value: float | None) -> None:
    """``None`` stands for a default, and passes."""
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{key} must be a finite number above 0, not {value}.")


def require_at_least(key: str, value: float | None, least: float) -> None:
    """``None`` stands for a default, and passes."""
    if value is not None and not least <= value < math.inf:
        raise ValueError(f"{key} must be at least {least}, not {value}.")
