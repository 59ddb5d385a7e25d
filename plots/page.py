"""Turning figures and a template into files. Every kind of report goes through here."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from .._base.glossary import MEANINGS
from .._base.names import abbreviate, display
from .canvas import encode

FORMATS = ("png", "svg", "pdf")


@dataclass(frozen=True)
class Picture:
    """A figure with its caption. Its file and the page share one rendering."""

    figure: Figure
    caption: str

    @cached_property
    def png(self) -> bytes:
        return encode(self.figure)

    @property
    def uri(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


def render(template: str, **context: Any) -> str:
    """Fill one of this folder's templates, which extend ``base.html``. All text is escaped."""
    return _environment().get_template(template).render(**context)


def check_output(folder: str | PathLike[str], formats: Sequence[str]) -> list[str]:
    """Refuse a bad folder or format before anything is drawn, and return the formats."""
    formats = [formats] if isinstance(formats, str) else list(dict.fromkeys(formats))
    for format in formats:
        if format not in FORMATS:
            raise ValueError(f"Unknown figure format {format!r}: choose among png, svg and pdf.")
    if not Path(folder).is_dir():
        raise NotADirectoryError(f"{folder} is not a folder: create it first.")
    return formats


def write_output(
    folder: str | PathLike[str], page: str, pictures: Mapping[str, Picture], formats: Sequence[str]
) -> list[Path]:
    """Write each picture under its name, and the page as ``report.html``. Returns the paths."""
    files = {
        f"{name}.{format}": picture.png if format == "png" else encode(picture.figure, format)
        for name, picture in pictures.items()
        for format in formats
    }
    files["report.html"] = page.encode(errors="replace")
    for name, content in files.items():
        Path(folder, name).write_bytes(content)
    return [Path(folder, name) for name in files]


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Nested settings under dotted keys, as the command line spells them."""
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = "null" if value is None else str(value)
    return flat


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(abbreviate=abbreviate, display=display, flatten=_flatten)
    environment.globals.update(meanings=MEANINGS)
    return environment
