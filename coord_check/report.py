"""The result of a check. Importing this module does not import torch."""

from __future__ import annotations

import math
import textwrap
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_type_hints

import pandas as pd

from .._base.axes import AXES
from .._base.names import abbreviate, display
from .._base.storage.csv_files import write_table
from .._base.storage.json_files import (
    FORMAT_VERSION,
    from_json_value,
    read_document,
    to_json_value,
    write_document,
)
from .._base.storage.results import Result
from ..launch.protection import Protection
from .schema.fixes import Fix
from .schema.frames import normalize
from .schema.meanings import MEANINGS, Meaning
from .schema.quantities import CLASSES, TWIN
from .schema.supplement import FILE, Supplement
from .storage.recordings import read_table

Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault, one obstacle to a verdict, or one warning.

    Attributes:
        kind: A stable label, such as ``"hidden-rate-unscaled"``. It can be waived.
        summary: What was seen, in a sentence.
        advice: What to change. Several fixes have a line each.
        names: Parameters or modules as the model spells them, the culprit first.
        quantity: The recorded quantity that shows it.
        t: The step at which it was measured.
        exponent: The log-log slope of the quantity for the first name, or NaN where there is none.
        interval: The exponent's 95% interval.
        expected: What a correct model shows.
        symptoms: Names that are out of tolerance only as a consequence.
        fixes: The advice in numbers, where the cause is known.
        is_tried: The check was made again with all the report's fixes, and passed.
        points: What was fitted: each size, with the least, mean and greatest value of its seeds.
    """

    kind: str
    summary: str
    advice: str
    names: tuple[str, ...] = ()
    quantity: str = ""
    t: int | None = None
    exponent: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    expected: str = ""
    symptoms: tuple[str, ...] = ()
    fixes: tuple[Fix, ...] = ()
    is_tried: bool = False
    points: tuple[tuple[float, float, float, float], ...] = ()

    @property
    def evidence(self) -> str:
        """The measurement beside its expectation, or "" where nothing was fitted."""
        if math.isnan(self.exponent):
            return ""
        low, high = self.interval
        step = "" if self.t is None else f" at step {self.t}"
        meaning = MEANINGS.get(self.quantity, Meaning(self.quantity, ""))
        what = meaning.named(display(self.names[0]) if len(self.names) > 1 else "")
        interval = f" ({low:+.2f} to {high:+.2f})" if low != high else ""
        return f"{what}{step} has exponent {self.exponent:+.2f}{interval}; expected {self.expected}"

    @property
    def advice_label(self) -> str:
        """What to call the advice. A check can try its fixes, and stored data alone cannot."""
        return "Fix (not tried)" if self.fixes and not self.is_tried else "Fix"

    def __str__(self) -> str:
        details = {
            "Where": abbreviate(self.names),
            "Measured": self.evidence,
            self.advice_label: self.advice.replace("\n", "\n        "),
            "Symptoms": abbreviate(self.symptoms),
        }
        lines = [f"   {label}: {text}" for label, text in details.items() if text]
        return "\n".join([f"{self.summary} [{self.kind}]", *lines])


@dataclass(frozen=True, kw_only=True)
class Exemption:
    """Names that a rule was not applied to, and why."""

    names: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        return f"{abbreviate(self.names)}: {self.reason}"


@dataclass(kw_only=True, eq=False, repr=False)
class Report(Result):
    """A verdict with its evidence.

    Attributes:
        verdict: ``"pass"``, ``"fail"`` or ``"inconclusive"``.
        findings: For a failure, the faults, root cause first. For an inconclusive check, what
            stands in the way. Empty for a pass.
        warnings: What deserves a look but does not change the verdict.
        exemptions: What was not judged, and why.
        waived: Findings that the user chose to accept.
        data: Every recorded value: ``width, seed, t, quantity, module, call, l1, ...``.
        method: The method that decided, ``"exact"`` or ``"statistical"``.
        axis: The column of ``data`` that was scaled: ``"width"``, ``"depth"`` or ``"experts"``.
        config: The settings of the run.
        versions: The versions of the libraries that made it.
        protection: For a launched script, what kept it from your files: its ``kind``, and the
            lists ``allowed`` and ``refused``.
    """

    kind = "check"

    verdict: Verdict
    findings: list[Finding]
    data: pd.DataFrame
    warnings: list[Finding] = field(default_factory=list)
    exemptions: list[Exemption] = field(default_factory=list)
    waived: list[Finding] = field(default_factory=list)
    method: str = "statistical"
    axis: str = "width"
    config: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    protection: Protection | None = None

    @property
    def headline(self) -> str:
        """The verdict and how much evidence stands behind it, in one line."""
        sizes, seeds = self.data[self.axis], self.data["seed"].nunique()
        quantities, steps = self.data["quantity"].unique(), self.data["t"].nunique()
        plural = AXES[self.axis].plural
        if all(quantity.startswith(TWIN) for quantity in quantities):
            pair = f"{plural} {sizes.min():g} and {sizes.max():g}"
            return f"{self.verdict.upper()}: {pair}, by the exact check"
        alone = "" if "update" in quantities else " (on activations alone)"
        line = f"{self.verdict.upper()}{alone}: {plural} {sizes.min():g} to {sizes.max():g}, "
        line += f"{steps} steps, {seeds} {'seed' if seeds == 1 else 'seeds'}"
        if self.method != "exact":
            return line
        return f"{line}, {'by' if self.verdict == 'inconclusive' else 'decided by'} the exact check"

    @property
    def subject(self) -> str:
        """The model, the optimizer and the learning rates that were checked, as far as recorded."""
        smallest = self.data[self.data[self.axis] == self.data[self.axis].min()]
        quantities = smallest["quantity"].astype(str).str.removeprefix(TWIN)
        classes = (smallest["module"][quantities == q].unique() for q in CLASSES)
        parts = [text for names in classes if (text := " + ".join(filter(None, names)))]
        for quantity in ("built_lr", "lr"):
            if len(lrs := smallest["l1"][(quantities == quantity) & (smallest["l1"] > 0)]):
                span = " to ".join(dict.fromkeys(f"{lr:.3g}" for lr in (lrs.min(), lrs.max())))
                where = f"{self.axis} {smallest[self.axis].min():g}"
                return ", ".join([*parts, f"learning rate {span} at {where}"])
        return ", ".join(parts)

    @property
    def reach(self) -> str:
        """How far the learning rates were followed, or "" for data that says nothing of it."""
        if (schedule := Supplement.of(self.data).schedule) is None or not schedule.steps:
            return ""
        if schedule.is_constant:
            return "No scheduler changes the learning rates"
        return f"Learning rates followed to step {schedule.steps[-1]:,}"

    def to_dict(self) -> dict[str, Any]:
        """Everything but the data, as strict JSON values: the content of ``report.json``."""
        document = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "data"}
        if self.protection is None:
            del document["protection"]
        return to_json_value({"format_version": FORMAT_VERSION, **document})

    def _write(self, folder: Path) -> None:
        write_table(self.data, folder / "data.csv")
        if (supplement := Supplement.of(self.data)) != Supplement():
            write_document(to_json_value(supplement), folder / FILE)
        write_document(self.to_dict(), folder / "report.json")

    def __str__(self) -> str:
        parts = ["\n".join(filter(None, (self.headline, self.subject, self.reach)))]
        parts += [f"{number}. {finding}" for number, finding in enumerate(self.findings, 1)]
        parts += [f"Warning: {warning}" for warning in self.warnings]
        parts += [f"Waived: {finding}" for finding in self.waived]
        if self.exemptions:
            listing = "\n".join(map(str, self.exemptions))
            parts.append("Not judged:\n" + textwrap.indent(listing, "   "))
        if self.protection:
            parts.append(str(self.protection))
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return f"<Report {self.headline}>"


def load(folder: str | PathLike[str]) -> Report:
    """Read a saved report back, with the verdict that it was saved with."""
    path = Path(folder) / "report.json"
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} has no report.json. For recorded data alone, use judge(read_table(path))."
        )
    document = read_document(path)
    try:
        stored = _fields(document)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged ({error!r}). Judging data.csv again gives a new report."
        ) from None
    data, _ = normalize(read_table(Path(folder) / "data.csv"), stored["axis"])
    return Report(data=data, **stored)


def _fields(document: dict[str, Any]) -> dict[str, Any]:
    if document["verdict"] not in ("pass", "fail", "inconclusive"):
        raise ValueError(f"unknown verdict {document['verdict']!r}")
    kinds = get_type_hints(Report)
    needed = (
        "verdict",
        "axis",
        "config",
        "versions",
        "findings",
        "warnings",
        "waived",
        "exemptions",
    )
    keys = [*needed, *document.keys() & {"method", "protection"}]
    return {key: from_json_value(kinds[key], document[key]) for key in keys}
