"""Documents on disk: strict JSON that states its format, and is read without running code."""

from __future__ import annotations

import dataclasses
import json
import math
from enum import Enum
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

FORMAT_VERSION = 2
_LARGEST_DOCUMENT = 256 * 2**20


def to_json_value(value: Any) -> Any:
    """The value in strict JSON, where NaN is null and an infinity is a string."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "tolist"):
        return to_json_value(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def from_json_value(kind: Any, value: Any) -> Any:
    """The inverse of ``to_json_value``, for a value of this type. Absent fields get defaults."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return None if value is None else from_json_value(parts[0], value)
    if origin is dict:
        return {key: from_json_value(parts[1], item) for key, item in value.items()}
    if origin is list or (origin is tuple and parts[-1] is ...):
        return origin(from_json_value(parts[0], item) for item in value)
    if origin is tuple:
        return tuple(from_json_value(*pair) for pair in zip(parts, value, strict=True))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        kinds = _field_types(kind)
        return kind(**{key: from_json_value(kinds[key], item) for key, item in value.items()})
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind(value)
    return to_float(value) if kind is float and not isinstance(value, int) else value


_field_types = cache(get_type_hints)


def to_float(value: float | str | None) -> float:
    """Undo strict JSON's spelling of NaN and infinity."""
    return math.nan if value is None else float(value)


def write_document(document: dict[str, Any], path: Path) -> None:
    text = json.dumps(to_json_value({"format_version": FORMAT_VERSION, **document}), indent=2)
    path.write_text(text + "\n", encoding="utf-8")


def read_document(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _LARGEST_DOCUMENT:
        raise ValueError(f"{path} is over the limit of {_LARGEST_DOCUMENT // 2**20} MiB.")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    version = document.get("format_version") if isinstance(document, dict) else None
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format_version {version!r}, and this mupcheck reads up to "
            f"{FORMAT_VERSION}. If a newer release wrote it, upgrade mupcheck."
        )
    return document
