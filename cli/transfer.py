"""The ``transfer`` command."""

from __future__ import annotations

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .._base.storage.folders import kind_of
from ..configs.loader import PRESETS, load_config, revise
from ..configs.schema import Config
from ..configs.sweep import STAND_INS
from ..configs.validation import require_choice
from ..transfer import DEFAULT_RULE, RULES
from .arguments import (
    MODEL_KEYS,
    Columns,
    Json,
    Out,
    Overrides,
    Where,
    count,
    note_unused,
    output_folder,
    pairs,
)
from .terminal import exit_on_error, note, show, show_json, show_table, stdout_to_stderr

if TYPE_CHECKING:
    from ..transfer import ForecastReport, Target

_LONGEST_TABLE, _LONGEST_NAMES = 12, 30
_PLACES = {"sdpa": "attention scale", "logits": "attention logits", "queries": "attention logits"}
_USED = [*MODEL_KEYS, *STAND_INS, "optimizer", "steps", "engine.clip"]
_USED += ["sweep.epochs", "sweep.schedule", "sweep.warmup"]


def transfer(
    source: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG_OR_DIR", help="A YAML file, a preset, or the folder of a tune or sweep."
        ),
    ],
    width: Annotated[int, typer.Option(min=1, metavar="N", help="The target's width.")],
    overrides: Overrides = None,
    depth: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="By default the proxy's.")
    ] = None,
    experts: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="In a mixture. By default the proxy's.")
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="As data.batch_size. By default the proxy's."),
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option(
            metavar="N", help="In the whole run, as in 2e9 or 2B. By default the proxy's."
        ),
    ] = None,
    rule: Annotated[
        str, typer.Option(metavar="NAME", help=f"For batch size and tokens: {', '.join(RULES)}.")
    ] = DEFAULT_RULE,
    runs: Annotated[
        Path | None,
        typer.Option(
            metavar="TABLE_OR_DIR",
            help="Smaller runs, to forecast the loss from, whose params count all parameters. "
            "By default the config's own sweep.",
        ),
    ] = None,
    column: Columns = None,
    where: Where = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Turn the proxy's settings into the large run's.

    They are shown as a table, and written to target.json.
    """
    with exit_on_error():
        require_choice("--rule", rule, RULES)
        if (column or where) and runs is None:
            raise ValueError("--column and --where are for the table that --runs names.")
        length = None if tokens is None else _tokens(tokens)
        config = _proxy(source, overrides or [])
        note_unused(overrides, _USED, "transfer")
        folder = output_folder(out, source)
        folder = folder if out else folder.with_name(f"{folder.name}-transfer")
        # A mistake in the config is reported before the seconds that importing torch takes.
        from .targets import search_warnings, target_of

        with stdout_to_stderr():
            sizes = {"depth": depth, "experts": experts, "batch_size": batch_size, "tokens": length}
            target = target_of(config, width, rule=rule, **sizes)
            remarks = search_warnings(Path(source).expanduser()) if _is_tuned(source) else []
        if config.optimizer.lr is None:
            remarks.append("optimizer.lr is not set, so this is the default, and not a tuned one.")
        target = replace(target, warnings=[*remarks, *target.warnings])
        if runs is None:
            report = _forecast_from_own_sweep(target, source, config)
        else:
            report = _forecast(target, runs, column, where)
        if report:
            target = replace(target, forecast=report.to_dict()["forecasts"][0])
        file = target.save(folder)
        if as_json:
            show_json(target.to_dict())
        else:
            _show(target)
            if report:
                _show_forecast(report)
        note(f"Wrote {file}")


def _tokens(text: str) -> int:
    return max(round(count("--tokens", text)), 1)


def _forecast(
    target: Target, runs: Path, columns: Columns, where: Where, config: Config | None = None
) -> ForecastReport:
    from ..transfer.forecasting.forecaster import forecast_target

    return forecast_target(
        runs,
        target.target,
        columns=pairs("--column", columns),
        where=pairs("--where", where),
        config=asdict(config) if config else None,
    )


def _forecast_from_own_sweep(target: Target, source: str, config: Config) -> ForecastReport | None:
    """From the sweep that was given, or the config's default one. It never stops the transfer."""
    folder = output_folder(None, source)
    folder = folder.with_name(f"{folder.name.removesuffix('-tune')}-sweep")
    if _is_tuned(source) and kind_of(Path(source).expanduser()) == "sweep":
        folder = Path(source).expanduser()
    is_only_wider = all(
        target.target.get(key) == target.base.get(key) for key in ("depth", "experts")
    )
    if not folder.is_dir() or not is_only_wider:
        return None
    try:
        return _forecast(target, folder, None, None, config)
    except (ValueError, OSError) as error:
        note(f"No forecast: {error}")
        return None


def _show_forecast(report: ForecastReport) -> None:
    show()
    show(f"Forecast: {report.forecasts[0].summary}")
    show(f"  ({report.method()[0]})")
    for finding in [*report.findings, *report.warnings]:
        show(f"  {finding.summary} [{finding.kind}]", "yellow")


def _is_tuned(source: str) -> bool:
    return source not in PRESETS and Path(source).expanduser().is_dir()


def _stored(folder: Path) -> Path | dict[str, Any]:
    from .swept_config import require_config, swept_config

    require_config(folder)
    if kind_of(folder) == "sweep":
        return swept_config(folder)
    if not (folder / "config.yaml").is_file():
        raise ValueError(
            f"{folder} holds no config.yaml. Let `mupcheck tune` finish first, or give a config."
        )
    return folder / "config.yaml"


def _proxy(source: str, overrides: list[str]) -> Config:
    """As a sweep or a search reads the config, since that is where its values were tuned."""
    folder, is_tuned = Path(source).expanduser(), _is_tuned(source)
    config = load_config(_stored(folder) if is_tuned else source, overrides, for_sweep=True)
    if config.parametrization == "none" or config.optimizer.name is None:
        raise ValueError(
            "transfer applies mupcheck's rules, and there are none under parametrization=none or "
            "for the optimizer of an optimizer.factory."
        )
    if config.model.name == "hf" and not is_tuned and "shrink" not in config.model.options:
        return revise(config, {"model.options.shrink": False})  # The target is the real model.
    return config


def _show(target: Target) -> None:
    rules, ratios = target.rules, target.extrapolation
    mixture = [key for key in ("experts", "top_k") if key in target.base]
    sizes = ("width", "depth", *mixture, "parameters", "batch_size", "tokens", "steps")
    rows = [
        ["proxy", *(_number(target.base[key]) for key in sizes)],
        ["target", *(_number(target.target[key]) for key in sizes)],
        ["ratio", *(f"{_number(ratios[key])}x" if key in ratios else "" for key in sizes)],
    ]
    show_table(["", *(key.replace("_", " ") for key in sizes)], rows)
    show()
    keys = ("init_std", "lr", "weight_decay", "eps")
    show_table(
        ["role", "tensors", "optimizer", "init std", "lr", "decay", "eps"],
        (
            [own["role"], _names(own), own["optimizer"], *(_setting(own[key]) for key in keys)]
            for own in target.groups[:_LONGEST_TABLE]
        ),
    )
    if more := len(target.groups[_LONGEST_TABLE:]):
        show(f"... and {more} more groups in the file")
    show()
    for betas in dict.fromkeys(_setting(own["betas"]) for own in target.groups if own["betas"]):
        show(f"Betas: {betas}")
    for change in target.multipliers[:_LONGEST_TABLE]:
        what = change.get("attribute") or _PLACES.get(change["on"], change["on"])
        sign = "=" if change["on"] in ("attribute", "sdpa") else "x"
        show(f"Multiplier: {_names(change)}: {what} {sign} {change['value']:.4g}")
    if more := len(target.multipliers[_LONGEST_TABLE:]):
        show(f"... and {more} more multipliers in the file")
    show(f"Width rule: {rules['width']}. Depth rule: {rules['depth']}")
    if "experts" in rules:
        empirical = ", which is empirical" if "experts" in rules["empirical"] else ""
        show(f"Rule for experts: {rules['experts']}{empirical}")
    show(f"Batch size and token rule: {rules['tokens']}, which is empirical")
    show(f"  ({RULES[rules['tokens']].summary})")
    for warning in target.warnings:
        show(f"Warning: {warning}", "yellow")


def _names(entry: dict[str, Any]) -> str:
    """The layers' own names, which are enough to know them by."""
    parts = (pattern.removesuffix(".weight").split(".") for pattern in entry["patterns"])
    names = list(dict.fromkeys(".".join(own[-1 - (own[-1] == "bias") :]) for own in parts))
    shown = names[:1]
    while names[len(shown) :] and len(", ".join(names[: len(shown) + 1])) <= _LONGEST_NAMES - 4:
        shown = names[: len(shown) + 1]
    return ", ".join(shown) + (f" +{len(names) - len(shown)}" if shown != names else "")


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    if value < 10**5:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    power = min(int(math.log10(value)) // 3, 4)
    return f"{value / 1000**power:.3g}{' kMBT'[power]}"


def _setting(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ", ".join(f"{own:.6g}" for own in value)
    return "-" if value is None else f"{value:.3g}"
