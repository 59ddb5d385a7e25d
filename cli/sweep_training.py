"""Runs the sweep that a config describes. Rank 0 alone prints."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from .. import transfer
from .._base.axes import AXES
from .._base.storage.fingerprints import fingerprint
from ..configs.schema import Config
from ..configs.sweep import LR_KEY, STAND_INS
from ..configs.validation import require_choice
from ..coord_check.engines import Engine
from ..transfer import Recipe, SweepReport
from ..transfer.grid import spell, spell_sizes
from .experiment import Experiment
from .recipes import Recipes, make_experiment, train_and_report
from .sweep_keys import CHECK_ONLY, OF_THE_GRID, OF_THE_JOB, SWEPT, at_value
from .terminal import note

_DIGESTED_BYTES = 2**28
_ADAMS_BETAS = (0.9, 0.999)
_MOST_ROUNDING = 0.05


def sweep_and_report(
    config: Config,
    configs: Mapping[str, Config],
    values: Sequence[Any],
    out: Path,
    formats: Sequence[str],
    as_json: bool,
) -> NoReturn:
    """Sweep each of ``configs`` over the values, and exit with the verdict's status."""

    def produce(engine: Engine, team: Engine) -> SweepReport:
        options = config.sweep
        grid = (_along_run if options.run_axis else _along_model)(
            config, configs, values[0], engine
        )
        fixed, shown = _settings(config, grid, values)
        if team.rank == 0:
            for remark in [*grid.first.notes, _announcement(config, grid, values)]:
                note(remark)
            if stored := len(list(out.glob("runs/*.json"))):
                note(f"{out} holds {stored} finished runs already.")
        return transfer.sweep(
            grid.recipes,
            values,
            key="lr" if options.key == LR_KEY else options.key,
            seeds=config.seeds,
            axis=grid.axis,
            sizes=grid.sizes if options.run_axis else None,
            base=grid.base if grid.base in grid.sizes else None,
            out=out,
            figures=formats,
            config=fixed,
            notes=shown,
            files=grid.first.files,
            **{name: getattr(options, name) for name in ("tolerance", "extend", *OF_THE_JOB)},
        )

    train_and_report(config, produce, out, as_json)


class _Grid(NamedTuple):
    """What is trained: by parametrization or rule, the recipe at any value."""

    recipes: dict[str, Callable[..., Recipe]]
    first: Experiment
    axis: str
    sizes: list[int]
    base: int | None


def _along_model(
    config: Config, configs: Mapping[str, Config], value: Any, engine: Engine
) -> _Grid:
    families = {name: Recipes(at_value(one, value), engine) for name, one in configs.items()}

    def recipe(name: str, value: Any) -> Recipe:
        return families[name].of(at_value(configs[name], value))

    own = families.get(config.parametrization)
    first = own.first if own else make_experiment(at_value(config, value))
    recipes: dict[str, Callable[..., Recipe]] = {name: partial(recipe, name) for name in families}
    return _Grid(
        recipes, first, config.axis, list(first.models), first.settings()[f"base_{config.axis}"]
    )


def _along_run(config: Config, _: Mapping[str, Config], value: Any, engine: Engine) -> _Grid:
    """The smallest model alone. The rules scale from the config's own batch size and steps."""
    options = config.sweep
    changes: dict[str, Any] = {axis.key: getattr(config, axis.key)[:1] for axis in AXES.values()}
    changes["widths"] = changes["widths"] or make_experiment(config).config.widths[:1]
    config = replace(config, **changes)
    family = Recipes(at_value(config, value), engine)
    base_batch, length = config.data.batch_size, family.first.data.sizes.get("context", 1)
    base_examples = base_batch * family.of(at_value(config, value)).plan.steps

    def recipe(rule: str, value: Any, size: int) -> Recipe:
        batch = size if options.batch_sizes else base_batch
        examples = base_examples if options.batch_sizes else size / length
        made = family.of(at_value(config, value), batch)
        if not options.epochs:
            made = replace(made, steps=_steps(examples / batch, options.run_axis, size))
        ratios = {"batch_ratio": batch / base_batch, "token_ratio": examples / base_examples}
        if config.optimizer.name in ("adam", "adamw"):  # A beta out of range is refused now.
            betas = config.optimizer.options.get("betas", _ADAMS_BETAS)
            transfer.scale_settings({"betas": betas}, rule, **ratios)
        return made.under_rule(rule, **ratios)

    usual = "linear" if config.optimizer.name == "sgd" else transfer.DEFAULT_RULE
    for rule in (rules := options.rules or [usual, "none"]):
        require_choice("sweep.rules", rule, transfer.RULES)
    named: dict[str, Callable[..., Recipe]] = {
        "no rule" if rule == "none" else rule: partial(recipe, rule) for rule in rules
    }
    if options.batch_sizes:
        return _Grid(named, family.first, "batch_size", options.batch_sizes, base_batch)
    return _Grid(named, family.first, "tokens", options.tokens, base_examples * length)


def _steps(exact: float, axis: str | None, size: int) -> int:
    """Rounding by much would compare runs that differ in more than the axis."""
    if exact < 2 or abs(round(exact) / exact - 1) > _MOST_ROUNDING:
        raise ValueError(
            f"With {axis} {size}, a run would have {exact:.3g} steps. Choose sizes and steps that "
            "give a whole number, or longer runs."
        )
    return round(exact)


def _settings(
    config: Config, grid: _Grid, values: Sequence[Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a stored run depends on, and all that the report shows."""
    experiment = grid.first
    shown = {k: v for k, v in experiment.settings().items() if k not in CHECK_ONLY}
    shown[f"base_{grid.axis}"] = grid.base
    section = asdict(replace(experiment.config.sweep, values=list(values)))
    shown["sweep"] = {k: v for k, v in section.items() if f"sweep.{k}" not in STAND_INS}
    if config.sweep.epochs:
        del shown["steps"]
    *outer, name = config.sweep.key.split(".")
    place = shown
    while outer and outer[0] in place:
        place = place[outer.pop(0)]
    place[".".join([*outer, name])] = SWEPT
    sizes = (f"{grid.axis}s",) if config.sweep.run_axis else config.free_sizes
    fixed = {k: v for k, v in shown.items() if k not in (*sizes, "seeds")}
    free = (*OF_THE_GRID, *OF_THE_JOB)
    fixed["sweep"] = {k: v for k, v in shown["sweep"].items() if k not in free}
    fixed["digest of your code"] = experiment.code.fingerprint()
    # Format 1 holds this much of the data. The sweep itself watches the files from end to end.
    starts = [b"%d" % file.stat().st_size + _start_of(file) for file in experiment.files]
    fixed["digest of your data"] = fingerprint(*starts, length=8)
    return fixed, shown


def _start_of(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(_DIGESTED_BYTES)


def _announcement(config: Config, grid: _Grid, values: Sequence[Any]) -> str:
    model = config.model.factory or config.model.config or config.model.name
    epochs = config.sweep.epochs
    length = f"{epochs:g} epochs" if epochs else f"{config.steps} steps"
    run, how = f"{length} in batches of {config.data.batch_size}", "as"
    if config.sweep.run_axis:
        run, how = f"from {run}", f"at {config.axis} {next(iter(grid.first.models))} with"
    return (
        f"Sweeping {model} {how} {' and '.join(grid.recipes)}: "
        f"{spell_sizes(grid.axis, grid.sizes)}; "
        f"{config.sweep.key} {', '.join(map(spell, values))}; "
        f"{config.seeds} {'seeds' if config.seeds > 1 else 'seed'}; {run}."
    )
