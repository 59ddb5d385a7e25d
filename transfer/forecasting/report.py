"""The result of a forecast."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..._base.storage.csv_files import write_table
from ..._base.storage.json_files import FORMAT_VERSION, to_json_value, write_document
from ..._base.storage.results import Result
from ...coord_check import Finding, Verdict
from ..grid import spell, spell_count
from ..report import aligned
from .curves import Point, Progress
from .laws import LossLaw, PowerLaw
from .trends import Trend


@dataclass(frozen=True, kw_only=True)
class Setting:
    """A setting's best value at the target, in the table's own terms, and its 95% interval."""

    value: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What the runs tell of one target.

    Attributes:
        at: Its sizes.
        loss: Its final loss, at its best settings. None if the runs cannot tell.
        interval: The 95% interval for one such run. None without a back-test.
        extrapolation: Each size over the largest that was run.
        settings: The best ``lr`` and ``batch_size``, of those that the runs sweep.
        curve: The loss at each twentieth of training, if the runs have curves.
    """

    at: dict[str, float]
    loss: float | None
    interval: tuple[float, float] | None
    extrapolation: dict[str, float]
    settings: dict[str, Setting]
    curve: list[Point]

    @property
    def title(self) -> str:
        return ",".join(f"{name}={spell_count(size)}" for name, size in self.at.items())

    @property
    def summary(self) -> str:
        if self.loss is None:
            return f"The runs do not tell the loss at {self.title}."
        bounds = f"95%: {_between(self.interval, '#.5g')}" if self.interval else "untested"
        return f"At {self.title}, expect a loss of {self.loss:#.5g} ({bounds})."


@dataclass(kw_only=True, eq=False, repr=False)
class ForecastReport(Result):
    """Forecasts with their evidence.

    Attributes:
        verdict: "pass" if every loss has a back-tested interval, "fail" if the large run's log has
            left its band, and otherwise "inconclusive".
        forecasts: One for each target, in the order given.
        findings: Why it is no pass.
        warnings: What deserves a look but does not change the verdict.
        columns: By our name for a size and for the loss, the column that was used.
        ladder: A row for each size, with its best settings and their loss.
        trends: The fits and back-tests, of ``loss`` and of each setting.
        split: The split of the curves, if the table names any.
        progress: The large run's log against the first target's band, if a log was given.
    """

    kind = "forecast"
    _renderers = "forecast_"
    _own_files = r"(ladder|back_tests)\.csv|(loss|lr|batch_size|curve)\.(png|svg|pdf)"

    verdict: Verdict
    forecasts: list[Forecast]
    findings: list[Finding]
    warnings: list[Finding]
    columns: dict[str, str]
    ladder: pd.DataFrame
    trends: dict[str, Trend]
    parametrization: str | None = None
    split: str | None = None
    progress: Progress | None = None
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return list(self.forecasts[0].at)

    @property
    def back_tests(self) -> pd.DataFrame:
        """A row for each size that a back-test held out, for the loss and for each setting.

        ``distance`` is the product of its sizes over that of the largest fitted size.
        """
        parts = []
        for quantity, trend in self.trends.items():
            scales = trend.sizes.prod(1)
            if trend.tested:
                for test in trend.tested.tests:
                    sizes = dict(zip(self.names, trend.sizes[~test.known].T, strict=True))
                    part = {"quantity": quantity, "fitted": test.known.sum(), **sizes}
                    part["distance"] = scales[~test.known] / scales[test.known].max()
                    part |= {"measured": test.measured, "predicted": test.predicted}
                    parts.append(pd.DataFrame(part))
        columns = ["quantity", "fitted", *self.names, "distance", "measured", "predicted"]
        return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=columns)

    @property
    def headline(self) -> str:
        answer = self.forecasts[0].summary
        if self.progress and self.progress.left_at is not None:
            answer = f"The large run left its band at {self.progress.left_at:.0%} of training."
        elif self.progress and self.verdict == "pass":
            answer = f"The large run is in its band at {self.progress.reached:.0%}. {answer}"
        return f"{self.verdict.upper()}: {answer}"

    def table(self) -> list[list[str]]:
        """The forecasts as text, under a header row."""
        rows = [["target", "beyond the runs", "quantity", "forecast", "95% interval"]]
        for one in self.forecasts:
            reach = ", ".join(f"{ratio:.3g}x {name}" for name, ratio in one.extrapolation.items())
            loss = "-" if one.loss is None else f"{one.loss:#.5g}"
            rows.append([one.title, reach, "loss", loss, _between(one.interval, "#.5g")])
            for name, best in one.settings.items():
                value = "-" if best.value is None else spell(best.value)
                rows.append(["", "", f"best {name}", value, _between(best.interval)])
        return rows

    def back_test_table(self) -> list[list[str]]:
        rows = [["quantity", "fitted sizes", "held out", "up to", "mean error", "largest"]]
        for (quantity, fitted), own in self.back_tests.groupby(["quantity", "fitted"], sort=False):
            errors = (own["predicted"] / own["measured"] - 1).abs()
            reach, digits = f"{own['distance'].max():.3g}x", ".2%" if quantity == "loss" else ".0%"
            sizes = [str(quantity), str(fitted), str(len(own)), reach]
            rows.append([*sizes, format(errors.mean(), digits), format(errors.max(), digits)])
        return rows

    def method(self) -> list[str]:
        """What was fitted to what, a sentence for each."""
        columns = self.columns.items()
        named = [(name, own) for name, own in columns if own != name or name == "params"]
        used = "".join(f"; {ours} is `{own}`" for ours, own in named)
        scheme = f" of {self.parametrization}" if self.parametrization else ""
        sentences = [f"From the best runs{scheme} at {len(self.ladder)} sizes{used}."]
        for quantity, trend in self.trends.items():
            laws = trend.tested.fit.laws if trend.tested else []
            names = [self.names[column] for column in trend.free]
            if formulas := [_formula(law, names) for law in laws]:
                joined = " and ".join(formulas)
                mean = "the geometric mean of " if len(formulas) > 1 else ""
                sentences.append(f"Fit: {quantity} = {mean}{joined}.")
        if self.forecasts[0].curve:
            which = f"{self.split} loss" if self.split else "loss"
            count = len(self.forecasts[0].curve)
            sentences.append(f"The {which} has a band at {count} fractions of training.")
        return sentences

    def to_dict(self) -> dict[str, Any]:
        """Everything but the tables, as strict JSON values: the content of ``report.json``."""
        document = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "verdict": self.verdict,
            "forecasts": self.forecasts,
            "findings": self.findings,
            "warnings": self.warnings,
            "columns": self.columns,
            "parametrization": self.parametrization,
            "sizes": len(self.ladder),
            "fits": {name: self._fit_of(trend) for name, trend in self.trends.items()},
            "split": self.split,
            "progress": self.progress,
            "versions": self.versions,
        }
        return to_json_value(document)

    def _fit_of(self, trend: Trend) -> dict[str, Any] | None:
        if trend.tested is None:
            return None
        return {
            "against": [self.names[column] for column in trend.free],
            "laws": [asdict(law) for law in trend.tested.fit.laws],
            "back_tests": [
                {
                    "fitted": test.known.sum(),
                    "held_out": len(test.measured),
                    "mean_error": np.abs(test.predicted / test.measured - 1).mean(),
                }
                for test in trend.tested.tests
            ],
        }

    def _write(self, folder: Path) -> None:
        write_table(self.ladder, folder / "ladder.csv")
        write_table(self.back_tests, folder / "back_tests.csv")
        write_document(self.to_dict(), folder / "report.json")

    def __str__(self) -> str:
        parts = [self.headline]
        parts += [f"{number}. {finding}" for number, finding in enumerate(self.findings, 1)]
        parts += ["\n".join(aligned(self.table())), "\n".join(self.method())]
        header, *rows = self.back_test_table()
        if tests := [row[1:] for row in rows if row[0] == "loss"]:
            heading = "Back-tests of the loss, each from the smaller sizes alone:"
            parts.append("\n".join([heading, *aligned([header[1:], *tests])]))
        return "\n\n".join(parts + [f"Warning: {warning}" for warning in self.warnings])

    def __repr__(self) -> str:
        return f"<ForecastReport {self.headline}>"


def _between(interval: tuple[float, float] | None, form: str | None = None) -> str:
    if interval is None:
        return "-"
    return " to ".join(format(end, form) if form else spell(end) for end in interval)


def _formula(law: LossLaw | PowerLaw, names: list[str]) -> str:
    if isinstance(law, PowerLaw):
        powers = zip(names, law.exponents, strict=True)
        return " ".join([f"{law.factor:.4g}", *(f"{name}^{power:.3f}" for name, power in powers)])
    coupling = law.coupling or 1.0
    parts = zip(law.factors, names, law.exponents, strict=True)
    terms = [f"{factor:.4g} {name}^-{power:.3f}" for factor, name, power in parts]
    if law.coupling is None:
        return " + ".join([f"{law.floor:#.5g}", *terms])
    return f"{law.floor:#.5g} + the {1 / coupling:.2f}-norm of ({', '.join(terms)})"
