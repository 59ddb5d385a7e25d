"""``sweep`` and ``tune`` of the user's own command: from flags to arguments, and the answer."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from .. import transfer
from .._base.axes import AXES
from ..configs.sweep import listed_values
from ..configs.tune import rising_range
from .arguments import axis_and_sizes, pairs
from .terminal import STATUS, note, show, show_result

if TYPE_CHECKING:
    from ..coord_check import Report

_RESOURCES = ("jobs", "gpus", "slurm", "retries", "timeout", "allow", "protection")
_DIGITS = re.compile(r"[-+\d.^*e ]*\d")


def sweep_command(
    arguments: list[str], flags: dict[str, Any], out: Path | None, formats: list[str], as_json: bool
) -> NoReturn:
    axis, sizes = axis_and_sizes(flags)
    del flags[AXES[axis].key]
    if "values" not in flags:
        raise ValueError("Give the values to try, as in --values 2^-12..2^-7.")
    values = _values(flags.pop("values"))
    job = partial(transfer.sweep_command, _command(arguments, flags), sizes, values, axis=axis)
    _report(job, flags, out or Path("mupcheck-out", "script-sweep"), formats, as_json)


def tune_command(
    arguments: list[str], flags: dict[str, Any], out: Path | None, formats: list[str], as_json: bool
) -> NoReturn:
    if ("width" in flags) == ("depth" in flags):
        raise ValueError("Give the proxy's --width, as in --width 128, or else its --depth.")
    if "space" not in flags:
        raise ValueError("Give what to search, as in --space lr=2^-12..2^-7.")
    axis = "width" if "width" in flags else "depth"
    space = {name: _span(name, text) for name, text in pairs("--space", flags.pop("space")).items()}
    start = pairs("--start", flags.pop("start", None))
    flags["start"] = {name: _start(text, space.get(name)) for name, text in start.items()}
    flags["prune"] = not flags.pop("no_prune", False)
    command, size = _command(arguments, flags), flags.pop(axis)
    job = partial(transfer.tune_command, command, size, space, axis=axis)
    _report(job, flags, out or Path("mupcheck-out", "script-tune"), formats, as_json)


def _command(arguments: list[str], flags: dict[str, Any]) -> transfer.Command:
    if "metric" not in flags:
        raise ValueError("Say where the loss is, as in --metric 'val loss ([0-9.]+)'.")
    return transfer.Command(arguments, flags.pop("metric"))


def _values(text: str) -> list[Any]:
    """Numbers and ranges of powers. Any other list holds choices, which are passed as typed."""
    words = [word.strip() for word in text.split(",")]
    if not all(words):
        raise ValueError(f"The list {text!r} has an empty value.")
    if not all(map(_DIGITS.fullmatch, words)):
        return words
    return [value for word in words for value in listed_values(word)]


def _span(name: str, text: str) -> tuple[float, float] | list[Any]:
    if ends := rising_range(text):
        return ends
    if "," not in text:
        raise ValueError(
            f"--space {name} cannot be {text!r}. Write a rising range as 0.01..1 or 2^-10..2^-4, "
            "or choices as a,b."
        )
    return _values(text)


def _start(text: str, span: Any) -> Any:
    if isinstance(span, list) and text in span:
        return text
    values = _values(text)
    return values[0] if len(values) == 1 else text


def _check(flags: dict[str, Any]) -> bool | dict[str, Any]:
    options: dict[str, Any] = {n: flags.pop(n) for n in ("method", "waive") if n in flags}
    if not flags.pop("no_check", False):
        return options
    if options:
        raise ValueError(f"--{next(iter(options))} has no effect with --no-check.")
    return False


def _why_nothing_ran(check: Report) -> str:
    if changes := check.config.get("changes"):
        heading = "Nothing was run to its end, since the proxies do not pass with these changes:"
        return "\n   ".join([heading, *changes])
    has_fixes = check.axis == "width" and any(finding.fixes for finding in check.findings)
    advice = "To apply the fixes in the proxies alone, give --target-width. " if has_fixes else ""
    return f"Nothing was run to its end. {advice}To go on in spite of the check, give --no-check."


def _report(
    job: Callable[..., Any], flags: dict[str, Any], out: Path, formats: Sequence[str], as_json: bool
) -> NoReturn:
    """If the check does not pass, its report takes the place of the job's."""
    if "slurm" in flags:
        options = pairs("--slurm", flags["slurm"]).items()
        flags["slurm"] = {key: True if value == "true" else value for key, value in options}
    resources = transfer.Resources(**{n: flags.pop(n) for n in _RESOURCES if n in flags})
    folder, check = out.expanduser(), _check(flags)
    try:
        report = job(out=folder, check=check, resources=resources, figures=formats, **flags)
    except transfer.CheckNotPassedError as error:
        note(_why_nothing_ran(error.report))
        report, folder = error.report, folder / "check"
    except KeyboardInterrupt:
        note(f"What is finished is kept in {folder}. The same command goes on from there.")
        raise
    show_result(report, as_json)
    if not as_json:
        show(f"\nReport: {folder / 'report.html'}")
    raise typer.Exit(STATUS[report.verdict])
