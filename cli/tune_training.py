"""Runs the search that a config describes. Rank 0 alone prints."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from .. import transfer
from ..configs.loader import revise, to_document, value_of
from ..configs.schema import Config
from ..configs.sweep import LR_KEY
from ..configs.tune import TuneConfig
from ..coord_check import Report
from ..coord_check.engines import Engine
from ..parametrization import UPDATE_RULES
from ..transfer import CheckNotPassedError, Range, TuneReport
from ..transfer.tuning.stages import require_optuna
from .recipes import Recipes, make_experiment, train_and_report
from .sweep_keys import CHECK_ONLY, OF_THE_GRID, OF_THE_JOB, usual_lr
from .terminal import note

_DECAY_KEY = "optimizer.weight_decay"
_ADAMW_LR_KEY = "optimizer.options.adamw_lr"
_KEYS = {"lr": LR_KEY, "weight_decay": _DECAY_KEY, "adamw_lr": _ADAMW_LR_KEY}
_OPTIONS = ("trials", "minutes", "finalists", "seeds", "prune", "seed")


def tune_and_report(config: Config, out: Path, formats: Sequence[str], as_json: bool) -> NoReturn:
    """If the check does not pass, its report takes the place of the search's."""
    require_optuna()
    failed = out / "failed-check"

    def produce(engine: Engine, team: Engine) -> TuneReport | Report:
        try:
            report = _tune(config, engine, team, out, formats)
        except CheckNotPassedError as error:
            if team.rank == 0:
                error.report.save(failed, figures=formats)
                note("Nothing was tuned. To tune in spite of the check, set tune.check=false.")
                note(f"Report: {failed / 'report.html'}")
            return error.report
        if team.rank == 0:
            shutil.rmtree(failed, ignore_errors=True)
        return report

    train_and_report(config, produce, out, as_json)


def _tune(
    config: Config, engine: Engine, team: Engine, out: Path, formats: Sequence[str]
) -> TuneReport:
    config, size = _with_proxy(config)
    recipes = Recipes(config, engine)
    space = _space(config, recipes)
    if team.rank == 0:
        for remark in [*recipes.first.notes, _announcement(config, size, list(space))]:
            note(remark)
    shown = {key: value for key, value in recipes.first.settings().items() if key not in CHECK_ONLY}
    free = ("key", *OF_THE_GRID, *OF_THE_JOB)
    shown["sweep"] = {
        k: v for k, v in asdict(config.sweep).items() if k not in free and v is not None
    }
    del shown["seeds"], shown["control"]

    def as_config(best: dict[str, Any]) -> dict[str, Any]:
        tuned = revise(config, best)
        # As stand-ins, the length and the seeds of these runs do not become those of a check.
        steps = None if tuned.sweep.epochs else tuned.steps
        sweep = replace(tuned.sweep, steps=steps, seeds=tuned.seeds)
        return to_document(
            replace(tuned, steps=None, seeds=3, max_seeds=None, sweep=sweep, tune=TuneConfig())
        )

    return transfer.tune(
        lambda **values: recipes.of(revise(config, values)),
        space,
        start=_start(config, space),
        size=size,
        axis=config.axis,
        check=config.tune.check and {"method": config.method, "waive": config.waive},
        out=out,
        figures=formats,
        threads=config.sweep.threads,
        config={key: value for key, value in shown.items() if key not in config.free_sizes},
        notes=shown,
        files=recipes.first.files,
        as_config=as_config,
        **{name: getattr(config.tune, name) for name in _OPTIONS},
    )


def _with_proxy(config: Config) -> tuple[Config, int]:
    """The check takes the proxy beside the config's other sizes. By default it is the base too."""
    axis = config.axis
    sizes = config.sizes or make_experiment(config).config.widths
    proxy = (axis == "width" and config.tune.width) or getattr(config, f"base_{axis}") or sizes[0]
    sizes = sorted({proxy, *sizes}) if len(sizes) > 1 else [proxy, 2 * proxy, 4 * proxy]
    changes: dict[str, Any] = {config.sizes_key: sizes}
    if config.parametrization != "none":
        changes[f"base_{axis}"] = getattr(config, f"base_{axis}") or proxy
    return replace(config, **changes), proxy


def _space(config: Config, recipes: Recipes) -> dict[str, Any]:
    space: dict[str, Any] = {}
    if config.tune.default_space:
        optimizer, mup = config.optimizer, recipes.first.parametrization
        lr, rule = usual_lr(config), UPDATE_RULES.get(optimizer.name or "")
        is_beside_adamw = rule is not None and rule.rest == "adamw"
        usual = transfer.default_space(
            mup,
            lr,
            weight_decay=optimizer.name == "adamw"
            or is_beside_adamw
            or bool(optimizer.weight_decay),
            adamw_lr=optimizer.options.get("adamw_lr") or lr if is_beside_adamw else None,
        )
        for name, span in usual.items():
            key = _KEYS.get(name, f"scaling.{name}")
            factor = (value_of(config, key) or 1) if key.startswith("scaling.") else 1
            is_usable = not (optimizer.factory and name.startswith("lr_factors"))
            if is_usable and isinstance(span, Range):
                space[key] = Range(factor * span.low, factor * span.high)
    for key, values in config.tune.ranges.items():
        if values is None and key not in space:
            raise ValueError(f"tune.space.{key}=null has no effect: {key} is not searched.")
        space[key] = Range(*values) if isinstance(values, tuple) else values
    if not (space := {key: values for key, values in space.items() if values}):
        raise ValueError("There is nothing to search. Add a key to tune.space.")
    return space


def _start(config: Config, space: dict[str, Any]) -> dict[str, Any]:
    """The config as it stands, or as near to it as the ranges allow."""
    start = {}
    for key, values in space.items():
        value = value_of(config, key)
        if value is None:  # The defaults that a config leaves to torch and to the scheme.
            lr = config.optimizer.arguments.get("lr")
            defaults = {LR_KEY: lr, _ADAMW_LR_KEY: lr, _DECAY_KEY: 0.01}
            value = defaults.get(key, 1.0 if key.startswith("scaling.") else None)
        if isinstance(values, Range) and isinstance(value, int | float):
            start[key] = min(max(value, values.low), values.high)
        elif value in values:
            start[key] = value
    return start


def _announcement(config: Config, size: int, keys: list[str]) -> str:
    model = config.model.factory or config.model.config or config.model.name
    epochs = config.sweep.epochs
    length = f"{epochs:g} epochs" if epochs else f"{config.steps} steps"
    return (
        f"Tuning {model} at {config.axis} {size}: {', '.join(keys)}; {config.tune.trials} trials; "
        f"{length} in batches of {config.data.batch_size}."
    )
