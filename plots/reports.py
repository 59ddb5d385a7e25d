"""The page and the files of one check, or of several side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from ..coord_check import Comparison, Finding, Report
from .compare import plot_comparison
from .coordinates import plot_coordinates
from .curvature import curvatures_in, plot_curvature
from .errors import plot_errors, twin_errors
from .evidence import has_coordinates, labelled
from .findings import cited_points, plot_finding
from .heatmap import plot_exponents
from .page import Picture, check_output, render, write_output

_COORDINATES = (
    "Each line is one tensor: its mean over the seeds, in a band from the least to the greatest. "
    "Deeper blocks are darker. Numbers are log-log slopes, and a circled one refers to a finding. "
    "A multiplier that follows a layer is drawn as part of it. "
    "In a correct model no line rises, and effective updates do not vanish in larger models. "
    "The rows of any probes are not judged, and may rise or fall."
)
_EXPONENTS = (
    "The log-log slope of each tensor at each step. Where blocks share a row, its cells are sliced "
    "from the first block to the last and give the worst slope. Brackets mark what was not judged. "
    "A slope beyond tolerance is no fault by itself: the verdict also weighs its interval and step."
)
_ERRORS = (
    "The exact check. A wide twin, made of copies of the narrow model, must start and train as "
    "that does. Each dot is the exponent by which one tensor is off, and in muP it is only "
    "rounding. A difference is accepted if it is harmless, or if it has a warning."
)
_CURVATURE = (
    "The Hessian's top eigenvalue or its trace, raw and scaled by each parameter's learning rate: "
    "the mean over the seeds, in a band from the least to the greatest. Numbers are log-log "
    "slopes at the last step, and a cross marks a run that diverged. None of this is judged."
)
_COMPARISON = (
    "The checks share their axes. Each line is one tensor, and deeper blocks are darker. "
    "Numbers are log-log slopes, and a circled one refers to a finding."
)


def render_page(report: Report | Comparison) -> str:
    """The report as one HTML page that needs no other file, no script and no network."""
    return _page(report)[0]


def write_files(
    report: Report | Comparison, folder: str | PathLike[str], formats: Sequence[str] = ("png",)
) -> list[Path]:
    """Write ``report.html`` and its figures into a folder.

    Those are ``errors`` for an exact check, and ``coordinates`` and ``exponents`` for recorded
    widths. ``formats`` are among png, svg and pdf. Returns the paths written.
    """
    formats = check_output(folder, formats)
    return write_output(folder, *_page(report), formats)


def write_comparison(
    reports: Mapping[str, Report], folder: str | PathLike[str], formats: Sequence[str] = ("png",)
) -> list[Path]:
    """Write the figures ``compare`` and ``coordinates``, and one ``report.html``, into a folder.

    ``reports`` maps labels, such as "muP" and "SP", to reports. Returns the paths written.
    """
    formats = check_output(folder, formats)
    return write_output(folder, *_comparison_page(reports), formats)


def _page(report: Report | Comparison | Mapping[str, Report]) -> tuple[str, dict[str, Picture]]:
    if isinstance(report, Comparison):
        return _comparison_page(report.reports, report)
    if not isinstance(report, Report):
        return _comparison_page(report)
    pictures, evidence = _pictures(report), partial(_evidence, report)
    page = render("report.html", report=report, pictures=pictures.values(), evidence=evidence)
    return page, pictures


def _comparison_page(
    reports: Mapping[str, Report], comparison: Comparison | None = None
) -> tuple[str, dict[str, Picture]]:
    reports, pictures = labelled(reports), {}
    if all(map(has_coordinates, reports.values())):
        pictures["compare"] = Picture(plot_comparison(reports), _COMPARISON)
        pictures["coordinates"] = Picture(plot_coordinates(reports), _COORDINATES)
    else:
        for number, (label, report) in enumerate(reports.items(), 1):
            pictures |= _errors(report, f"errors{number}", f"{label}: ")
    pictures |= _curvature(reports)
    page = render(
        "comparison.html",
        reports=reports,
        comparison=comparison,
        pictures=pictures,
        evidence={label: partial(_evidence, report) for label, report in reports.items()},
        configs={label: report.config for label, report in reports.items()},
        versions={label: report.versions for label, report in reports.items()},
    )
    return page, pictures


def _evidence(report: Report, finding: Finding) -> dict[str, Any] | None:
    points = cited_points(report, finding)
    if not any(mean > 0 for _, _, mean, _ in points):
        return None
    picture = Picture(plot_finding(report, finding), finding.evidence)
    return {"picture": picture, "points": points, "axis": report.axis}


def _pictures(report: Report) -> dict[str, Picture]:
    pictures = _errors(report, "errors")
    if has_coordinates(report):
        pictures["coordinates"] = Picture(plot_coordinates(report), _COORDINATES)
        pictures["exponents"] = Picture(plot_exponents(report), _EXPONENTS)
    return pictures | _curvature({"": report})


def _errors(report: Report, name: str, prefix: str = "") -> dict[str, Picture]:
    return {name: Picture(plot_errors(report), prefix + _ERRORS)} if twin_errors(report) else {}


def _curvature(reports: Mapping[str, Report]) -> dict[str, Picture]:
    is_probed = curvatures_in(reports.values())
    return {"curvature": Picture(plot_curvature(reports), _CURVATURE)} if is_probed else {}
