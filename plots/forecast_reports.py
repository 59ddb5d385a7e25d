"""The page and the files of a forecast."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from ..transfer import ForecastReport
from .forecast import plot_forecast, plot_forecast_curve
from .page import Picture, check_output, render, write_output

_FIT = (
    "Left: each dot is one size's best {}. The line is the fit, in its 95% band, as all sizes grow "
    "in proportion to the first target's. Right: each dot is a size that was held out and forecast "
    "from smaller ones, and the bars are the targets' intervals."
)
_CURVE = (
    "The first target's loss over training, in a band that holds 95% at each point. A run has left "
    "the band when two points in a row lie on one side of it."
)


def render_forecast(report: ForecastReport) -> str:
    """The report as one HTML page that needs no other file, no script and no network."""
    return render("forecast.html", report=report, pictures=_pictures(report))


def write_forecast(
    report: ForecastReport, folder: str | PathLike[str], formats: Sequence[str] = ("png",)
) -> list[Path]:
    """Write the figures and ``report.html`` into a folder. Returns the paths written."""
    formats, pictures = check_output(folder, formats), _pictures(report)
    page = render("forecast.html", report=report, pictures=pictures)
    return write_output(folder, page, pictures, formats)


def _pictures(report: ForecastReport) -> dict[str, Picture]:
    pictures = {
        name: Picture(plot_forecast(report, name), _FIT.format(name)) for name in report.trends
    }
    if report.forecasts[0].curve:
        pictures["curve"] = Picture(plot_forecast_curve(report), _CURVE)
    return pictures
