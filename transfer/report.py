"""The result of a sweep. Importing this module does not import torch."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from .._base.axes import AXES
from .._base.names import scheme_title
from .._base.storage.csv_files import write_table
from .._base.storage.json_files import FORMAT_VERSION, to_json_value, write_document
from .._base.storage.results import Result
from ..coord_check import Finding, Verdict
from .grid import RUN_AXES, Scale, spell, spell_sizes
from .large_run import LargeRun

_LARGER = {name: axis.larger for name, axis in AXES.items()} | {"tokens": "longer"}


@dataclass(frozen=True, kw_only=True)
class Optimum:
    """The best value at one size.

    Attributes:
        value: Interpolated between the values that were run. None where every run diverged.
        interval: Its 95% interval. None for choices.
        loss: The loss there.
        transferred_loss: The loss at the base size's optimum instead.
        edge: "low" or "high" if the least loss is at that end of the grid, and otherwise "".
    """

    size: float
    value: Any
    interval: tuple[float, float] | None
    loss: float
    transferred_loss: float
    edge: str = ""

    @property
    def cost(self) -> float:
        """The loss that is given up by tuning at the base size and not at this one."""
        return self.transferred_loss - self.loss


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The largest size's optimum, as the power law through the other sizes predicts it.

    Attributes:
        error: By how many octaves the measured optimum lies above the predicted ``value``.
        error_interval: Its 95% interval.
        cost: The loss that is given up by using the prediction. NaN if that is off the grid.
        verdict: The error is judged against the tolerance, as a drift is.
    """

    size: float
    value: float
    error: float
    error_interval: tuple[float, float]
    cost: float
    verdict: Verdict


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """How the optimum of one parametrization, or under one rule, moves with the size.

    Attributes:
        findings: Why it fails, or what stands in the way of a verdict. Empty for a pass.
        drift: The distance between the two optima that are furthest apart. NaN for choices.
        drift_interval: The least and the greatest drift that the optima's intervals allow.
        wider_is_better: At the base size's optimum, the loss falls as the size grows.
        exponent: The optimum goes as the size to this power. NaN unless it is measured in octaves.
        exponent_interval: Its 95% interval.
        held_out: None unless three sizes or more, with the largest, have an optimum in the grid.
    """

    name: str
    verdict: Verdict
    findings: list[Finding]
    base: float
    optima: list[Optimum]
    drift: float
    drift_interval: tuple[float, float]
    wider_is_better: bool
    exponent: float = math.nan
    exponent_interval: tuple[float, float] = (math.nan, math.nan)
    held_out: Prediction | None = None

    @property
    def title(self) -> str:
        return scheme_title(self.name)

    @property
    def recommended(self) -> Any:
        """The value for a larger model: the largest size's optimum, and None without a pass."""
        return self.optima[-1].value if self.verdict == "pass" else None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {
            "optima": [asdict(best) | {"cost": best.cost} for best in self.optima]
        }


@dataclass(kw_only=True, eq=False, repr=False)
class SweepReport(Result):
    """A sweep's verdict with its evidence.

    Attributes:
        transfers: By parametrization. The first gives the verdict.
        data: A row for each run: ``parametrization, width, lr, seed, loss``, with the names of
            ``axis`` and ``key``. The loss of a run that diverged is infinite, and that of one
            that is missing is NaN.
        judged: The rows that the verdict rests on.
        curves: What each run logged, by ``step`` and ``split``.
        maps: By name and size, the metrics with two axes, from the best run of that size.
        kept: By parameter and size, the fraction that child tuning trained in the same runs.
        warnings: What deserves a look but does not change the verdict.
        target: The run that a command's proxies were scaled down from, if they were.
    """

    kind = "sweep"
    _renderers = "sweep_"

    transfers: dict[str, Transfer]
    data: pd.DataFrame
    key: str
    axis: str
    tolerance: float
    warnings: list[Finding]
    judged: pd.DataFrame = field(default_factory=pd.DataFrame)
    curves: pd.DataFrame = field(default_factory=pd.DataFrame)
    maps: dict[str, dict[str, list[list[float]]]] = field(default_factory=dict)
    kept: dict[str, dict[str, float]] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    target: LargeRun | None = None

    @property
    def subject(self) -> Transfer:
        return next(iter(self.transfers.values()))

    @property
    def verdict(self) -> Verdict:
        return self.subject.verdict

    @property
    def findings(self) -> list[Finding]:
        return self.subject.findings

    @property
    def recommended(self) -> Any:
        """The value to use. Proxies that a check has proved give one unless they contradict it."""
        widest = self.subject.optima[-1]
        is_located = widest.interval and not widest.edge and math.isfinite(sum(widest.interval))
        if self.target and self.verdict == "inconclusive" and is_located:
            return widest.value
        return self.subject.recommended

    @property
    def command_line(self) -> str | None:
        """That of the large run, if there is a target and a value to use."""
        if self.target is None or (value := self.recommended) is None:
            return None
        unit = self.scale.unit
        if unit != "choices":
            value = float(spell(value) if unit == "octaves" else f"{value:.6g}")
        return self.target.command_line({self.key: value})

    @property
    def scale(self) -> Scale:
        return Scale.of(self.key, self.data[self.key].unique().tolist())

    @property
    def diverged(self) -> pd.DataFrame:
        return self.data[self.data["loss"] == math.inf].drop(columns="loss")

    @property
    def missing(self) -> pd.DataFrame:
        return self.data[self.data["loss"].isna()].drop(columns="loss")

    @property
    def headline(self) -> str:
        """The verdict, and the answer that goes with it."""
        subject, key = self.subject, self.key
        first, last = subject.optima[0], subject.optima[-1]
        sizes = spell_sizes(self.axis, sorted({first.size, last.size}), " to ")
        # A learning rate means nothing without the size at which it is left unscaled.
        base = self.config.get(f"base_{self.axis}")
        given = f" with base_{self.axis}={base}" if base else ""
        best = f"{subject.title}'s best {key}"
        if self.axis in RUN_AXES:
            given = f" at {spell_sizes(self.axis, [base])}" if base else ""
            best = f"With {subject.title}, the best {key}"
        if self.target:
            given, best = f" at width {self.target.width}", f"The proxies' best {key}"
        answer = {
            "pass": f"stays put over {sizes}. Use {key}={spell(self.recommended)}{given}.",
            "fail": f"moves over {sizes}, so it does not transfer.",
            "inconclusive": f"is not settled over {sizes}.",
        }[self.verdict]
        if first is last and [finding.kind for finding in self.findings] == ["short-ladder"]:
            answer = f"at {sizes} is {spell(first.value)}. One size cannot show if it transfers."
        if self.verdict != "pass" and self.recommended is not None:
            answer += f" The best estimate is {key}={spell(self.recommended)}{given}."
        return f"{self.verdict.upper()}: {best} {answer}"

    def drift_of(self, transfer: Transfer) -> str:
        """The drift in words."""
        if self.scale.unit == "choices":
            choices = dict.fromkeys(spell(best.value) for best in transfer.optima)
            return f"best {self.key}: {', then '.join(choices)}"
        low, high = transfer.drift_interval
        if math.isnan(transfer.drift) or (low == 0 and high == math.inf):
            return "drift unknown"
        bounds = f"{low:.2f} to {high:.2f}" if high < math.inf else f"at least {low:.2f}"
        return f"drift {transfer.drift:.2f} {self.scale.unit} ({bounds})"

    def summary_of(self, transfer: Transfer) -> str:
        parts = [self.drift_of(transfer)]
        if self.axis in _LARGER and len(transfer.optima) > 1:
            claim = "better" if transfer.wider_is_better else "not always better"
            parts.append(f"{_LARGER[self.axis]} is {claim}")
        if diverged := int((self.diverged["parametrization"] == transfer.name).sum()):
            parts.append(f"{diverged} diverged")
        return "; ".join(parts)

    def law_of(self, transfer: Transfer) -> list[str]:
        """The fitted exponent and its test on the largest size, a sentence for each."""
        if math.isnan(transfer.exponent):
            return []
        low, high = transfer.exponent_interval
        power = f"{self.axis}^{transfer.exponent:+.2f} ({low:+.2f} to {high:+.2f})"
        sentences = [f"The best {self.key} goes as {power}."]
        if test := transfer.held_out:
            low, high = test.error_interval
            sentences.append(
                f"Held out ({test.verdict}): the other sizes predict {spell(test.value)} at "
                f"{spell_sizes(self.axis, [test.size])}, which is off by {test.error:+.2f} octaves "
                f"({low:+.2f} to {high:+.2f})"
                + ("." if math.isnan(test.cost) else f"; cost {_loss(test.cost, '+')}.")
            )
        return sentences

    def table_of(self, transfer: Transfer) -> list[list[str]]:
        """The optima as text, under a header row."""
        header = [self.axis, f"best {self.key}", "95% interval", "loss"]
        rows = [[*header, f"cost of tuning at {spell(transfer.base)}"]]
        for best in transfer.optima:
            value = (
                "none"
                if best.value is None
                else spell(best.value) + (" (edge)" if best.edge else "")
            )
            interval = " to ".join(map(spell, best.interval)) if best.interval else "-"
            rows.append(
                [spell(best.size), value, interval, _loss(best.loss), _loss(best.cost, "+")]
            )
        return rows

    def to_dict(self) -> dict[str, Any]:
        """Everything but the tables, as strict JSON values: the content of ``report.json``."""
        document = {
            "format_version": FORMAT_VERSION,
            "kind": "sweep",
            "verdict": self.verdict,
            "recommended": self.recommended,
            "findings": self.findings,
            "warnings": self.warnings,
            "key": self.key,
            "axis": self.axis,
            "base": self.subject.base,
            "tolerance": self.tolerance,
            "unit": self.scale.unit,
            "transfers": {name: one.to_dict() for name, one in self.transfers.items()},
            "diverged": self.diverged.to_dict("records"),
            "missing": self.missing.to_dict("records"),
            "maps": self.maps,
            "kept": self.kept,
            "config": self.config,
            "versions": self.versions,
        }
        if self.target:
            document |= {"target": self.target, "command_line": self.command_line}
        return to_json_value(document)

    def _write(self, folder: Path) -> None:
        write_table(self.data, folder / "sweep.csv", nan="")
        if not self.curves.empty:
            write_table(self.curves, folder / "training.csv")
        write_document(self.to_dict(), folder / "report.json")

    def __str__(self) -> str:
        parts = [self.headline]
        parts += [f"{number}. {finding}" for number, finding in enumerate(self.findings, 1)]
        for transfer in self.transfers.values():
            heading = f"{transfer.title} ({transfer.verdict}): {self.summary_of(transfer)}"
            law = [f"   {sentence}" for sentence in self.law_of(transfer)]
            parts.append("\n".join([heading, *aligned(self.table_of(transfer)), *law]))
        parts += [f"Warning: {warning}" for warning in self.warnings]
        if self.target:
            parts += self.target.describe(self.command_line)
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return f"<SweepReport {self.headline}>"


def _loss(value: float, sign: str = "") -> str:
    if math.isnan(value):
        return "-"
    if math.isinf(value):
        return "diverges"
    return f"{value:{sign}.4f}" if value == 0 or abs(value) > 1e-5 else f"{value:{sign}.1e}"


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
