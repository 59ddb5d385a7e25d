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
    experts: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="By default the config's most.")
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
        from .scaling import axes_given

        with stdout_to_stderr():
            experiment = Experiment(settings, varies=axes_given(depth, experts))
            if (scaling := experiment.parametrization) is None:
                raise ValueError("parametrization=none has no rules to explain.")
            last = experiment.path[-1]
            width, depth, experts = (
                width or last.width,
                depth or last.depth,
                experts or last.experts,
            )
            adjustment = settings.optimizer.options.get("adjust_lr_fn")
            table = scaling.explain(width, name, depth, experts=experts, adjust_lr_fn=adjustment)
        for remark in experiment.notes:
            note(remark)
        if as_json:
            show_json(to_json_value(table.to_dict("records")))
            return
        base = _size(scaling.base_width, scaling.base_depth, scaling.base_experts)
        show(
            f"{settings.parametrization} with {name} at {_size(width, depth, experts)}, "
            f"from a base of {base}\n",
            "bold",
        )
        show_table(list(table), ([*map(_cell, row)] for row in table.itertuples(index=False)))
        show("\nstd is the init itself. The other numbers are factors on the base model's values.")


def _size(width: int, depth: int | None, experts: int | None) -> str:
    size = f"width {width}" + (f" and depth {depth}" if depth else "")
    return size + (f" with {experts} experts" if experts else "")


def _cell(value: object) -> str:
    if isinstance(value, tuple):
        return " x ".join(map(str, value))
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:.4g}"
    return str(value)
