"""The error that takes the place of a search, or of a command's sweep."""

from __future__ import annotations

from ..coord_check import Report


class CheckNotPassedError(ValueError):
    """The coordinate check did not pass, so nothing was tuned. ``report`` says why."""

    def __init__(self, report: Report) -> None:
        super().__init__(f"Values tuned on this model may not transfer. Its check:\n\n{report}")
        self.report = report
