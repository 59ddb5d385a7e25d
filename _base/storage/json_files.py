"""Documents on disk: strict JSON that states its format, and is read without running code."""

from __future__ import annotations

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
_LARGEST_DOCUMENT = 256 * 2**20


def to_json_value(value: Any) -> Any:
    """The value in strict JSON, where NaN is null and an infinity is a string."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if hasattr(value, "tolist"):
        return to_json_value(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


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
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format_version {version!r}, and this mupcheck reads {FORMAT_VERSION}. "
            "If a newer release wrote it, upgrade mupcheck."
        )
    return document
