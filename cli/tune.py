"""The command ``tune``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import typer

from ..configs.loader import load_config
from ..configs.schema import Config
from ..configs.sweep import STAND_INS
from . import command_flags as flags
from .arguments import Formats, Json, Out, Waive, figure_formats, option, output_folder
from .commands import tune_command
from .sweep_keys import NOT_FOR_A_SEARCH, require_setting_of_a_run
from .terminal import exit_on_error


def tune(
    context: typer.Context,
    config: flags.Subject,
    overrides: flags.Rest = None,
    width: Annotated[int | None, option("N", "The proxy's width, for {width}.")] = None,
    depth: Annotated[int | None, option("N", "Instead, its depth, for {depth}.")] = None,
    space: Annotated[
        list[str] | None, option("NAME=LOW..HIGH", "Or NAME=A,B. For {NAME}. Repeatable.")
    ] = None,
    start: Annotated[
        list[str] | None, option("NAME=VALUE", "In the first trial; by default the middle.")
    ] = None,
    metric: flags.Metric = None,
    target_width: flags.TargetWidth = None,
    trials: Annotated[int | None, option("N", "The budget; by default 100.")] = None,
    minutes: Annotated[float | None, option("N", "Begin no trial after this long.")] = None,
    finalists: Annotated[int | None, option("N", "Trials to run again; by default 4.")] = None,
    seeds: Annotated[int | None, option("N", "Their fresh seeds; by default 3.")] = None,
    no_prune: Annotated[bool, typer.Option("--no-prune", help="Stop no trial early.")] = False,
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
    """Search hyperparameters on a narrow proxy.

    Give a config, or --width, --space, --metric and your own command after --. The options from
    --width to --waive are for a command.
    """
    with exit_on_error():
        if given := flags.for_command(context):
            arguments = [config, *(overrides or ())]
            tune_command(arguments, given, out, figure_formats(formats), as_json)
        subject = load_config(config, overrides or (), for_search=True)
        _require_effect(subject, overrides or ())
        folder = output_folder(out, config)
        folder = folder if out else folder.with_name(f"{folder.name}-tune")
        # A mistake in the config is reported before the seconds that importing torch takes.
        from .tune_training import tune_and_report

        tune_and_report(subject, folder, figure_formats(formats), as_json)


def _require_effect(config: Config, overrides: Sequence[str]) -> None:
    """A file may hold keys for a check or a sweep. On this command line they are mistakes."""
    for typed in (override.partition("=")[0].strip() for override in overrides):
        key = STAND_INS.get(typed, typed)
        if any(f"{key}.".startswith(f"{name}.") for name in NOT_FOR_A_SEARCH):
            advice = "Write tune.seeds." if key == "seeds" else "Remove it."
            raise ValueError(f"{typed} has no effect on a search. {advice}")
    for key in config.tune.ranges:
        require_setting_of_a_run("A key of tune.space", key)
