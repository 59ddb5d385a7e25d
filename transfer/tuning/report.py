"""The result of a search. Importing this module imports neither torch nor Optuna."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from ..._base.storage.csv_files import Schema, read_csv, write_table
from ..._base.storage.json_files import (
    FORMAT_VERSION,
    from_json_value,
    read_document,
    to_json_value,
    write_document,
)
from ..._base.storage.results import Result
from ...coord_check import Finding, Verdict
from ..grid import label, spell
from ..large_run import LargeRun
from ..loss_curves import quantile
from ..report import aligned
from .space import Range, Space, as_arguments

_TABLES = ("trials", "reruns", "nearby")
_STORED = ("size", "axis", "check", "tuned_config", "config", "versions")
_ALL_DIVERGED = Finding(
    kind="all-diverged",
    summary="No trial kept a finite loss on every seed.",
    advice="Search lower learning rates, or add a warm-up or clipping.",
)


@dataclass(kw_only=True, eq=False, repr=False)
class TuneReport(Result):
    """The best values that a search found, with its evidence.

    Attributes:
        space: By name, a ``Range`` or a list of choices.
        trials: A row for each trial: ``trial, state, steps, loss`` and its values. The state is
            "complete", "pruned", "diverged" or "missing". Trial 0 is the start.
        reruns: ``trial, seed, steps, loss`` of the best trials and the start, on fresh seeds.
        nearby: ``key, value, steps, loss`` of the winner with one value changed, on seed 1.
        size: The proxy's width, or its depth if ``axis`` says so.
        check: The headline of the coordinate check, or None if it was left out.
        tuned_config: What ``config.yaml`` holds, if the search was made from a config.
        target: The run that a command's proxy was scaled down from, if it was.
    """

    kind = "search"
    _renderers = "sweep_"
    _own_files = r"(trials|reruns|nearby)\.csv|config\.yaml|search\.(png|svg|pdf)"

    space: Space
    trials: pd.DataFrame
    reruns: pd.DataFrame
    size: float
    axis: str = "width"
    nearby: pd.DataFrame = field(default_factory=pd.DataFrame)
    check: str | None = None
    tuned_config: dict[str, Any] | None = None
    config: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    target: LargeRun | None = None

    @property
    def ranking(self) -> pd.Series:
        """By trial, the mean loss on the fresh seeds, the best first.

        A seed on which one trial is missing is left out for all, if that leaves any.
        """
        losses = self.reruns.pivot(index="seed", columns="trial", values="loss").astype(float)
        common = losses.dropna(axis="columns", how="all").dropna()
        return (common if len(common) else losses).mean().sort_values(kind="stable")

    @property
    def winner(self) -> int | None:
        """The trial that did best on the fresh seeds. None if each diverged on one."""
        return int(self.ranking.index[0]) if math.isfinite(self.loss) else None

    @property
    def loss(self) -> float:
        """The winner's mean loss on the fresh seeds."""
        return float(self.ranking.iloc[0]) if len(self.reruns) else math.inf

    @property
    def best(self) -> dict[str, Any]:
        """The winner's values, by name."""
        if self.winner is None:
            return {}
        row = self.trials.set_index("trial").loc[self.winner]
        return {
            name: float(row[name]) if isinstance(v, Range) else v[[*map(label, v)].index(row[name])]
            for name, v in self.space.items()
        }

    @property
    def arguments(self) -> dict[str, Any]:
        """The winner's values as the keywords that its recipe was given."""
        return as_arguments(self.best)

    @property
    def command_line(self) -> str | None:
        """That of the large run, if there is a target and a winner."""
        return self.target.command_line(self.best) if self.target else None

    @property
    def importances(self) -> dict[str, float]:
        """By name, the greatest rise in loss when that value alone is changed, largest first."""
        if self.nearby.empty:
            return {}
        own = self.reruns.set_index(["trial", "seed"])["loss"][self.winner, 1]
        rises = (self.nearby.groupby("key", sort=False)["loss"].max() - own).clip(lower=0)
        return rises.dropna().sort_values(ascending=False, kind="stable").to_dict()

    @property
    def edges(self) -> dict[str, str]:
        """The values whose optimum lies at an end of their range, "low" or "high"."""
        best = self.best
        ranges = {n: v for n, v in self.space.items() if isinstance(v, Range) and best}
        return {name: end for name, v in ranges.items() if (end := v.edge(best[name]))}

    @property
    def verdict(self) -> Verdict:
        return "inconclusive" if self.winner is None else "pass"

    @property
    def findings(self) -> list[Finding]:
        return [_ALL_DIVERGED] if self.winner is None else []

    @property
    def warnings(self) -> list[Finding]:
        found = [
            Finding(
                kind="optimum-on-edge",
                summary=f"The best {name} lies at the {end} end of its range, {self.space[name]}.",
                advice="Widen the range and add trials. Those that are stored are used again.",
            )
            for name, end in self.edges.items()
        ]
        if missing := self._missing():
            summary = f"{missing} of the search's runs gave no loss, and are left out."
            advice = "Their logs are under launches/ in its folder."
            found.append(Finding(kind="missing-runs", summary=summary, advice=advice))
        if self.check is None:
            summary = "No coordinate check was run, so these values may not transfer."
            found.append(Finding(kind="unchecked", summary=summary, advice="Run one."))
        return found

    def _missing(self) -> int:
        later = [table["loss"].isna().sum() for table in (self.reruns, self.nearby) if len(table)]
        return int((self.trials["state"] == "missing").sum() + sum(later))

    @property
    def headline(self) -> str:
        scope = f"{len(self.trials)} trials at {self.axis} {spell(self.size)}"
        if self.winner is None:
            return f"INCONCLUSIVE: none of {scope} gave a model that trains."
        seeds, start = self.reruns["seed"].nunique(), self.ranking.get(0, math.inf)
        before = f"the start has {start:.4f}"
        if not math.isfinite(start):
            has_run = self.trials["state"][0] == "diverged" or 0 in self.ranking.dropna()
            before = "the start diverges" if has_run else "the start is missing"
        fresh = "1 fresh seed" if seeds == 1 else f"{seeds} fresh seeds"
        return f"TUNED: loss {self.loss:.4f} on {fresh}, where {before}; {scope}."

    def gap(self, trial: int) -> tuple[float, float]:
        """By how much a trial lost to the winner, seed for seed, and the 95% margin of that."""
        losses = self.reruns.pivot(index="seed", columns="trial", values="loss")
        gaps = (losses[trial] - losses[self.winner]).dropna()
        if len(gaps) < 2 or gaps.max() == math.inf:
            return float(gaps.mean()), math.inf
        return float(gaps.mean()), quantile(len(gaps) - 1) * float(gaps.sem())

    def value_table(self) -> list[list[str]]:
        """The best values as text, under a header row, the most important first."""
        rows, start = [["key", "best", "start", "range", "cost if off"]], self.trials.iloc[0]
        winning, edges, rises = self.best, self.edges, self.importances
        for name in sorted(self.space, key=lambda name: -rises.get(name, 0)):
            values = self.space[name]
            best = _spell(winning[name]) if winning else "-"
            if name in edges:
                best += " (edge)"
            span = str(values) if isinstance(values, Range) else ", ".join(map(label, values))
            rise = rises.get(name)
            cost = "-" if rise is None else f"{rise:+.4f}" if rise < math.inf else "diverges"
            rows.append([name, best, _spell(start[name]), span, cost])
        return rows

    def rerun_table(self) -> list[list[str]]:
        """The finalists as text, under a header row, the winner first."""
        rows = [["trial", "loss in the search", "on fresh seeds", "behind the winner"]]
        searched = self.trials.set_index("trial")["loss"]
        for trial, loss in self.ranking.items():
            behind = "-"
            if trial != self.winner and math.isfinite(loss):
                gap, margin = self.gap(trial)
                behind = f"{gap:+.4f}" + (" (within noise)" if gap <= margin else "")
            name = f"{trial} (start)" if trial == 0 else str(trial)
            rows.append([name, _loss(searched[trial]), _loss(loss), behind])
        return rows

    def to_dict(self) -> dict[str, Any]:
        """Everything but the tables, as strict JSON values: the content of ``report.json``."""
        shown = ("kind", "verdict", "best", "loss", "winner", "edges", "findings", "warnings")
        document = {
            name: getattr(self, name) for name in (*shown, "importances", "space", *_STORED)
        }
        if self.target:
            document |= {"target": self.target, "command_line": self.command_line}
        states = self.trials["state"].value_counts().to_dict()
        return to_json_value({"format_version": FORMAT_VERSION, **document, "trials": states})

    def _write(self, folder: Path) -> None:
        for name in _TABLES:
            if len(table := getattr(self, name)):
                write_table(table, folder / f"{name}.csv")
        write_document(self.to_dict(), folder / "report.json")
        if self.tuned_config is not None:
            text = yaml.safe_dump(to_json_value(self.tuned_config), sort_keys=False)
            (folder / "config.yaml").write_text(text, encoding="utf-8")

    def __str__(self) -> str:
        parts = [self.headline, *(f"{n}. {found}" for n, found in enumerate(self.findings, 1))]
        tables = [self.value_table(), self.rerun_table()] if self.best else []
        parts += ["\n".join(aligned(table)) for table in tables]
        if self.check is not None:
            parts.append(f"Coordinate check: {self.check}")
        parts += [f"Warning: {warning}" for warning in self.warnings]
        if self.target:
            parts += self.target.describe(self.command_line)
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return f"<TuneReport {self.headline}>"


def load_search(folder: Path) -> TuneReport:
    if not (file := folder / "report.json").is_file():
        raise FileNotFoundError(f"{folder} has no result. If its search was stopped, run it again.")
    document = read_document(file)
    try:
        stored = {name: document[name] for name in _STORED}
        stored["target"] = from_json_value(LargeRun | None, document.get("target"))
        space = {n: Range(**v) if isinstance(v, dict) else v for n, v in document["space"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{file} is damaged ({error!r}). Run the search again.") from None
    schema = Schema(
        required={"steps": "steps", "loss": "loss"},
        text=[
            "state",
            "key",
            "value",
            *(name for name, values in space.items() if isinstance(values, list)),
        ],
        numbers=["loss"],
        counts=["trial", "seed", "steps"],
    )
    tables = {"reruns": pd.DataFrame(columns=["trial", "seed", "steps", "loss"])}
    for name in _TABLES if document.get("winner") is not None else _TABLES[:1]:
        tables[name] = read_csv(folder / f"{name}.csv", schema)
    return TuneReport(space=space, **tables, **stored)


def _spell(value: Any) -> str:
    return spell(value) if isinstance(value, float) else label(value)


def _loss(value: float) -> str:
    if math.isnan(value):
        return "missing"
    return f"{value:.4f}" if math.isfinite(value) else "diverged"
