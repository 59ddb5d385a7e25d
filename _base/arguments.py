"""Checks on arguments that several packages take."""

from __future__ import annotations

from numbers import Integral
from typing import Any


def require_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
