"""The arguments that several commands take."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from .._base.axes import AXES
from ..configs.loader import PRESETS
from .terminal import note

SIZE_KEYS = [key for axis in AXES.values() for key in (axis.key, f"base_{axis}")]
MODEL_KEYS = ["model", "data", "parametrization", "scaling", "axis"]
MODEL_KEYS += SIZE_KEYS
"""The keys that decide which model is built, and how it is scaled."""


_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


class Format(str, Enum):
    png = "png"
    svg = "svg"
    pdf = "pdf"


ConfigArgument = Annotated[
    str, typer.Argument(metavar="CONFIG", help=f"A YAML file, or a preset: {', '.join(PRESETS)}.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Config keys, such as optimizer.lr=0.01."),
]
Out = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="The output folder; by default in mupcheck-out/."),
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
Waive = Annotated[
    list[str] | None,
    typer.Option("--waive", metavar="FINDING", help="Accept a finding. May be repeated."),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="OURS=THEIRS",
        help="A table's own name for a column, as in loss=val/loss. May be repeated.",
    ),
]
Where = Annotated[
    list[str] | None,
    typer.Option(
        "--where", metavar="COLUMN=VALUE", help="Keep only these rows of a table. May be repeated."
    ),
]
Formats = Annotated[
    list[Format] | None,
    typer.Option("--format", metavar="png|svg|pdf", help="By default png. May be repeated."),
]


def output_folder(out: Path | None, source: str | Path) -> Path:
    """``--out``, or a folder named after the preset or file."""
    return out.expanduser() if out else Path("mupcheck-out", Path(source).resolve().stem)


def pairs(flag: str, texts: Sequence[str] | None) -> dict[str, str]:
    """The ``NAME=VALUE`` of a repeated flag."""
    found: dict[str, str] = {}
    for text in texts or ():
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise ValueError(f"{flag} takes NAME=VALUE, not {text!r}.")
        if found.setdefault(name, value) != value:
            raise ValueError(f"{flag} gives {name} twice. Keep one.")
    return found


def count(subject: str, text: str) -> float:
    """A size as people type it: 2000000000, 2e9 or 2B."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?)([kmbt]?)", text.lower().replace("_", ""))
    is_grouped = re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text)  # 100.000 may be 100 or 100000.
    if not found or is_grouped or not float(found[1]):
        raise ValueError(f"{subject} takes a count such as 2000000000, 2e9 or 2B, not {text!r}.")
    return float(found[1]) * _SUFFIXES[found[2]]


def figure_formats(formats: list[Format] | None) -> list[str]:
    return [choice.value for choice in dict.fromkeys(formats or [Format.png])]


def note_unused(overrides: Sequence[str] | None, used: Sequence[str], command: str) -> None:
    """Name each typed key that lies outside the keys and sections that a command reads."""
    for key in (override.partition("=")[0].strip() for override in overrides or ()):
        if not any(f"{key}.".startswith(f"{own}.") or own.startswith(f"{key}.") for own in used):
            note(f"{key} has no effect on {command}.")


def option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def axis_and_sizes(flags: Mapping[str, Any]) -> tuple[str, list[int]]:
    """From flags by their names, of which just one may list sizes."""
    given = [axis for axis in AXES.values() if flags.get(axis.key) is not None]
    if len(given) != 1:
        raise ValueError(
            "Give --widths, as in --widths 64,128,256, or else --depths or --experts. To grow "
            "several sizes, work the others out from the width, as in --layers={width/32}."
        )
    axis, text = given[0], flags[given[0].key]
    try:
        return axis.name, [int(part) for part in str(text).split(",")]
    except ValueError:
        raise ValueError(
            f"--{axis.key} takes whole numbers with commas between, not {text!r}."
        ) from None
