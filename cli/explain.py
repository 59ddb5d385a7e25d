"""The ``explain`` command."""

from __future__ import annotations

import math
from typing import Annotated

import typer

from ..configs.loader import load_config
from .arguments import MODEL_KEYS, ConfigArgument, Json, Overrides, note_unused
from .terminal import exit_on_error, note, show, show_json, show_table, stdout_to_stderr

_USED = [*MODEL_KEYS, "optimizer.name", "optimizer.options.adjust_lr_fn"]


def explain(
    config: ConfigArgument,
    overrides: Overrides = None,
    width: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="By default the config's widest.")
    ] = None,
    depth: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="By default the config's deepest.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show each tensor's role, init, learning rate and multiplier."""
    with exit_on_error():
        settings = load_config(config, overrides or ())
        note_unused(overrides, _USED, "explain")
        name = settings.optimizer.name
        if settings.parametrization == "none" or name is None:
            raise ValueError(
                "explain shows the rules that mupcheck applies, and it applies none under "
                "parametrization=none or to the optimizer of an optimizer.factory."
            )
        from .._base.storage.json_files import to_json_value
        from .experiment import Experiment

        with stdout_to_stderr():
            experiment = Experiment(settings, with_depth=depth is not None)
            if (scaling := experiment.parametrization) is None:
                raise ValueError("parametrization=none has no rules to explain.")
            width, depth = (
                width or experiment.config.widths[-1],
                depth or max(experiment.depths, default=None),
            )
            adjustment = settings.optimizer.options.get("adjust_lr_fn")
            table = scaling.explain(width, name, depth, adjust_lr_fn=adjustment)
        for remark in experiment.notes:
            note(remark)
        if as_json:
            show_json(to_json_value(table.to_dict("records")))
            return
        show(
            f"{settings.parametrization} with {name} at {_size(width, depth)}, "
            f"from a base of {_size(scaling.base_width, scaling.base_depth)}\n",
            "bold",
        )
        show_table(list(table), ([*map(_cell, row)] for row in table.itertuples(index=False)))
        show("\nstd is the init itself. The other numbers are factors on the base model's values.")


def _size(width: int, depth: int | None) -> str:
    return f"width {width}" + (f" and depth {depth}" if depth else "")


def _cell(value: object) -> str:
    if isinstance(value, tuple):
        return " x ".join(map(str, value))
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:.4g}"
    return str(value)
