"""The command ``sweep``: its flags, and from a config to the configs of its grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import typer

from ..configs.loader import load_config
from ..configs.schema import Config
from ..configs.sweep import LR_KEY, STAND_INS
from . import command_flags as flags
from .arguments import Formats, Json, Out, Waive, figure_formats, option, output_folder
from .checks import control_of
from .commands import sweep_command
from .sweep_keys import CHECK_ONLY, at_value, require_setting_of_a_run, usual_lr
from .terminal import exit_on_error

_CONTROL = "control"


def sweep(
    context: typer.Context,
    config: flags.Subject,
    overrides: flags.Rest = None,
    widths: Annotated[str | None, option("64,128,256", "The widths, for {width}.")] = None,
    depths: Annotated[str | None, option("2,4,8", "Instead, the depths, for {depth}.")] = None,
    experts: Annotated[str | None, option("4,8,16", "Or the counts, for {experts}.")] = None,
    values: Annotated[str | None, option("2^-12..2^-7", "The values: a range or a list.")] = None,
    key: Annotated[str | None, option("NAME", "Their placeholder; by default lr.")] = None,
    metric: flags.Metric = None,
    target_width: flags.TargetWidth = None,
    seeds: Annotated[int | None, option("N", "Runs at each place; by default 2.")] = None,
    tolerance: Annotated[float | None, option("OCTAVES", "The drift that passes: 0.5.")] = None,
    extend: Annotated[int | None, option("N", "How often the grid may grow: 3.")] = None,
    jobs: flags.Jobs = None,
    gpus: flags.Gpus = None,
    slurm: flags.Slurm = None,
    retries: flags.Retries = None,
    timeout: flags.Timeout = None,
    allow: flags.Allow = None,
    protection: flags.Protection = None,
    no_check: flags.NoCheck = False,
    method: flags.Method = None,
    waive: Waive = None,
    out: Out = None,
    as_json: Json = False,
    formats: Formats = None,
) -> None:
    """See whether the best learning rate stays put as width grows.

    Give a config, or --widths, --values, --metric and your own command after --. The options from
    --widths to --waive are for a command.
    """
    with exit_on_error():
        if given := flags.for_command(context):
            arguments = [config, *(overrides or ())]
            sweep_command(arguments, given, out, figure_formats(formats), as_json)
        subject = load_config(config, overrides or (), for_sweep=True)
        tried = values_of(subject)
        _require_effect(subject, overrides or ())
        configs = configs_of(subject)
        for value in tried:
            at_value(subject, value)
        folder = output_folder(out, config)
        folder = folder if out else folder.with_name(f"{folder.name}-sweep")
        # A mistake in the config is reported before the seconds that importing torch takes.
        from .sweep_training import sweep_and_report

        sweep_and_report(subject, configs, tried, folder, figure_formats(formats), as_json)


def configs_of(config: Config) -> dict[str, Config]:
    """By name: those of ``sweep.parametrizations``, or else the config and any control it has."""
    own, names = config.parametrization, config.sweep.parametrizations
    if not names:
        is_single = len(config.sizes) == 1
        if config.sweep.run_axis or (not config.control and (is_single or own in ("none", "sp"))):
            return {own: config}
        control = control_of(config)
        name = _CONTROL if control.parametrization == own else control.parametrization
        return {own: config, name: control}

    def named(name: str) -> Config:
        changes = config.control if name == _CONTROL else {"parametrization": name}
        return config if name == own else control_of(replace(config, control=changes))

    return {name: named(name) for name in names}


def values_of(config: Config) -> list[Any]:
    """Those of ``sweep.values``, or else seven learning rates an octave apart."""
    require_setting_of_a_run("sweep.key", key := config.sweep.key)
    if config.sweep.values:
        return config.sweep.values
    if key != LR_KEY:
        raise ValueError(f"Say which values of {key} to try, as in sweep.values=0.01,0.1,1.")
    return [usual_lr(config) * 2.0**power for power in range(-3, 4)]


def _require_effect(config: Config, overrides: Sequence[str]) -> None:
    """A file may hold keys for its check. On this command line they can only be mistakes."""
    typed = [override.partition("=")[0].strip() for override in overrides]
    typed = [STAND_INS.get(key, key) for key in typed]
    for key in (key for key in typed if key in CHECK_ONLY or key.startswith("tune.")):
        raise ValueError(f"{key} has no effect on a sweep. Remove it.")
    if config.sweep.key in typed and config.sweep.values:
        raise ValueError(f"{config.sweep.key} is swept, so it takes sweep.values. Remove it.")
    if {"steps", "sweep.epochs"} <= set(typed):
        raise ValueError("Set steps or sweep.epochs, not both.")
    if axis := config.sweep.run_axis:
        if config.sweep.key in ("steps", "data.batch_size", "data.sequence_length", "sweep.epochs"):
            raise ValueError(f"sweep.key cannot be {config.sweep.key} in a sweep along {axis}.")
        if config.sizes_key in typed and len(config.sizes) > 1:
            raise ValueError(f"A sweep along {axis} trains one model. Give one {config.axis}.")
        if any(key.startswith("control") for key in typed):
            raise ValueError(f"A sweep along {axis} has no control. Set sweep.rules.")
    names = config.sweep.parametrizations
    if "parametrization" in typed and names and config.parametrization not in names:
        raise ValueError(
            f"parametrization={config.parametrization} would not be trained, since "
            f"sweep.parametrizations is {names}. Set that key too."
        )
