"""A check beside its control: a pass means little where the control cannot be faulted either."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from .._base.axes import AXES
from .._base.names import scheme_title
from .._base.storage.json_files import FORMAT_VERSION, write_document
from .._base.storage.results import PARTS, Result
from .report import Report, Verdict, load


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """The report of a model, and that of a control which should fail. ``compare`` makes one."""

    kind = "check"

    report: Report
    control: Report

    @classmethod
    def load(cls, folder: str | PathLike[str], read: Callable[[Path], Report] = load) -> Comparison:
        """Read a saved comparison back. ``read`` is given each of its two folders."""
        return cls(*(read(Path(folder, part)) for part in PARTS))

    @property
    def verdict(self) -> Verdict:
        """The model's own, except that a pass needs the control to fail."""
        is_blind = self.report.verdict == "pass" and self.control.verdict != "fail"
        return "inconclusive" if is_blind else self.report.verdict

    @property
    def reports(self) -> dict[str, Report]:
        """Both reports, under the names of their schemes where those differ."""
        both = self.report, self.control
        schemes = [report.config.get("parametrization") for report in both]
        are_named = all(schemes) and schemes[0] != schemes[1]
        labels = [scheme_title(str(s)) for s in schemes] if are_named else ["Model", "Control"]
        return dict(zip(labels, both, strict=True))

    @property
    def headline(self) -> str:
        """What the two reports show together, in a sentence."""
        model, control = self.reports
        if self.verdict != self.report.verdict:
            return (
                f"{model} passes, but {control} does not fail, so this check may be too weak to "
                f"tell them apart. Try a longer range of {AXES[self.report.axis].plural}, or a "
                "higher learning rate."
            )
        return {
            "pass": f"{model} passes and its control, {control}, fails, as they should.",
            "fail": f"{model} fails.",
            "inconclusive": f"There is no verdict on {model}.",
        }[self.verdict]

    def to_dict(self) -> dict[str, Any]:
        """The content of ``comparison.json``: the verdict, and the reports as mup and sp."""
        parts = zip(PARTS, (self.report.to_dict(), self.control.to_dict()), strict=True)
        return {"format_version": FORMAT_VERSION, "verdict": self.verdict, **dict(parts)}

    def _write(self, folder: Path) -> None:
        for part, report in zip(PARTS, (self.report, self.control), strict=True):
            (folder / part).mkdir()
            report._write(folder / part)
        write_document(self.to_dict(), folder / "comparison.json")

    def __str__(self) -> str:
        parts = [f"{label}  {report}" for label, report in self.reports.items()]
        return "\n\n".join([*parts, self.headline])

    def __repr__(self) -> str:
        return f"<Comparison {self.verdict.upper()}: {self.headline}>"


def compare(report: Report, control: Report) -> Comparison:
    """Set a model's check beside that of a control, as ``mupcheck compare`` does.

    Args:
        report: The check of the model that should be in muP.
        control: The same check of a version that should fail, such as the model in SP.

    Returns:
        A result with a ``verdict``, which prints, saves and shows itself as a report does. The
        verdict is the model's, except that a pass is inconclusive unless the control fails.
    """
    if not isinstance(report, Report) or not isinstance(control, Report):
        raise TypeError("`compare` takes two reports, as `check`, `judge` and `load` return them.")
    if report.axis != control.axis:
        raise ValueError(f"The control must vary the {report.axis} too, not the {control.axis}.")
    return Comparison(report, control)
