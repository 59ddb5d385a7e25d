"""The runs behind a forecast, from tables and from the folders of sweeps, as one table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from ..._base.storage.folders import kind_of
from ..._base.storage.json_files import read_document
from ..grid import is_number
from ..run_table import Runs, Source, read_runs

NEEDS = "A forecast needs loss, and the sizes that --at names."
_SAME_EXPERIMENT = (
    *("model", "loss", "teacher", "sweep.epochs", "command", "metric"),
    *("data.name", "data.path", "data.factory", "data.field", "data.sequence_length"),
)
"""The keys of a config on which sweeps must agree, for their losses to lie on one law."""


@dataclass(frozen=True, kw_only=True)
class Gathered:
    """Runs, with the columns that are known to be settings and the config of a first sweep."""

    runs: Runs
    settings: list[str]
    config: Mapping[str, Any]


def gather(
    source: Source | Sequence[Source], columns: Mapping[str, str], where: Mapping[str, Any]
) -> Gathered:
    sources = [source] if isinstance(source, pd.DataFrame | str | PathLike) else list(source)
    parts = []
    for one in sources:
        if isinstance(one, pd.DataFrame) or not Path(one).expanduser().is_dir():
            runs = read_runs(one, NEEDS, columns, where)
            swept = [runs.origins["value"]] if "value" in runs.origins else []
            parts.append(Gathered(runs=runs, settings=swept, config={}))
        elif columns:
            raise ValueError(f"--column is for a table, and {one} is a folder.")
        else:
            parts += [_sweep(folder, where) for folder in _sweeps_in(Path(one).expanduser())]
    if not parts:
        raise ValueError("A forecast needs a table of runs, or the folder of a sweep.")
    return parts[0] if len(parts) == 1 else _joined(parts)


def _value(config: Any, key: str) -> Any:
    for name in key.split("."):
        config = config.get(name) if isinstance(config, Mapping) else None
    return config


def difference(config: Mapping[str, Any], other: Mapping[str, Any], *more: str) -> str | None:
    """The first key by which two configs describe different experiments."""
    keys = (*_SAME_EXPERIMENT, *more)
    return next((key for key in keys if _value(config, key) != _value(other, key)), None)


def _sweeps_in(folder: Path) -> list[Path]:
    if kind_of(folder) == "sweep":
        return [folder]
    inner = [own for own in sorted(folder.iterdir()) if own.is_dir() and own.name[0] != "."]
    if not (sweeps := [own for own in inner if kind_of(own) == "sweep"]):
        raise ValueError(
            f"{folder} holds no sweep. Give a table, a sweep's folder, or a folder of those."
        )
    return sweeps


def _sweep(folder: Path, where: Mapping[str, Any]) -> Gathered:
    """Its final losses and its logs, with the sizes that only its config gives."""
    if not (folder / "sweep.csv").is_file():
        raise FileNotFoundError(f"{folder} has no sweep.csv. Let its sweep finish first.")
    document = read_document(folder / "report.json") if (folder / "report.json").is_file() else {}
    config, axis = document.get("config") or {}, document.get("axis", "width")
    runs = read_runs(folder / "sweep.csv", NEEDS, where=where)
    place = [name for name in runs.frame if name != "loss"]
    frame = runs.frame.assign(split="validation", fraction=1.0)
    if (folder / "training.csv").is_file():
        log = read_runs(folder / "training.csv", NEEDS).frame.merge(frame[place].drop_duplicates())
        log["fraction"] = log["step"] / log.groupby(axis)["step"].transform("max")
        is_final = (log["split"] == "validation") & (log["fraction"] == 1)
        frame = pd.concat([frame, log.loc[~is_final, frame.columns]], ignore_index=True)
    fixed = {name: size for name, size in _fixed_sizes(config, axis).items() if name not in frame}
    frame = frame.assign(**fixed)
    return Gathered(
        runs=replace(runs, frame=frame, title=str(folder), found=[*runs.found, *fixed]),
        settings=[name for name in place if name not in ("parametrization", axis, "seed")],
        config=config,
    )


def _fixed_sizes(config: Mapping[str, Any], axis: str) -> dict[str, float]:
    """A config that leaves the sequence length to the preset tells only the count of examples."""
    listed = {name: config.get(f"{name}s") or [] for name in ("width", "depth")}
    sizes = {name: own[0] for name, own in listed.items() if len(own) == 1}
    steps, batch, length = (
        _value(config, key) for key in ("steps", "data.batch_size", "data.sequence_length")
    )
    if axis != "tokens" and is_number(steps) and is_number(batch):
        name, each = ("tokens", length) if is_number(length) else ("examples", 1)
        sizes[name] = steps * batch * each
    return sizes


def _joined(parts: Sequence[Gathered]) -> Gathered:
    first = parts[0]
    for part in parts[1:]:
        key = difference(first.config, part.config, "digest of your data")
        if key and first.config and part.config:
            raise ValueError(
                f"{first.runs.title} and {part.runs.title} differ in `{key}`, so their losses lie "
                "on no one law. Give only sweeps of one model on the same data."
            )
    frame = pd.concat([part.runs.frame for part in parts], ignore_index=True)
    settings = list(dict.fromkeys(name for part in parts for name in part.settings))
    if len({part.config.get("base_width") for part in parts}) > 1 and "lr" in settings:
        # A rate is relative to its base width, so these compare only within one size.
        frame = frame.rename(columns={"lr": "lr at its base"})
        settings[settings.index("lr")] = "lr at its base"
    runs = replace(
        first.runs,
        frame=frame,
        title=", ".join(part.runs.title for part in parts),
        found=list(dict.fromkeys(name for part in parts for name in part.runs.found)),
    )
    return Gathered(runs=runs, settings=settings, config=first.config)
