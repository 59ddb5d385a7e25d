"""The commands that train: ``run`` and ``compare``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..configs.loader import load_config, revise
from ..configs.schema import Config, RulesConfig
from ..configs.sweep import STAND_INS
from .arguments import (
    ConfigArgument,
    Formats,
    Json,
    Out,
    Overrides,
    Waive,
    figure_formats,
    output_folder,
)
from .terminal import exit_on_error


def run(
    config: ConfigArgument,
    overrides: Overrides = None,
    out: Out = None,
    as_json: Json = False,
    waive: Waive = None,
    formats: Formats = None,
) -> None:
    """Run one coordinate check."""
    with exit_on_error():
        subject = _load(config, overrides, waive)
        _check([subject], output_folder(out, config), figure_formats(formats), as_json)


def compare(
    config: ConfigArgument,
    overrides: Overrides = None,
    out: Out = None,
    as_json: Json = False,
    waive: Waive = None,
    formats: Formats = None,
) -> None:
    """Check muP beside a control that should fail, by default SP."""
    with exit_on_error():
        subject = _load(config, overrides, waive)
        both = [subject, control_of(subject)]
        _check(both, output_folder(out, config), figure_formats(formats), as_json)


def control_of(config: Config) -> Config:
    """The config with the changes under its key ``control``, and with nothing waived."""
    if config.parametrization == "none" and not config.control:
        raise ValueError(
            "With parametrization=none there is no SP version to compare with. Say what turns "
            "your muP off, as in control.model.options.mup=false, or use `mupcheck run`."
        )
    changes = config.control or {"parametrization": "sp"}
    subject = control = replace(config, control={}, waive=[])
    if "parametrization" in changes:  # The rules amend the scheme that is being replaced.
        control = replace(control, scaling=replace(control.scaling, rules=RulesConfig()))
    try:
        control = revise(control, changes)
    except ValueError as error:
        raise ValueError(f"control: {error}") from None
    if control == subject:
        raise ValueError(
            f"The control, {changes}, changes nothing. "
            "Set control.parametrization to another scheme, or use `mupcheck run`."
        )
    if control.axis != config.axis or control.engine != config.engine:
        raise ValueError("The control must keep the axis and the engine.")
    return control


def _load(source: str, overrides: list[str] | None, waive: list[str] | None) -> Config:
    config = load_config(source, overrides or ())
    # A file may hold keys for its sweep. On this command line they can only be mistakes.
    for key in (override.partition("=")[0].strip() for override in overrides or ()):
        if key.startswith(("sweep.", "tune.")):
            advice = f"Write {STAND_INS[key]}." if key in STAND_INS else "Remove it."
            raise ValueError(f"{key} has no effect on a check. {advice}")
    return replace(config, waive=[*config.waive, *(waive or ())])


def _check(configs: Sequence[Config], out: Path, formats: Sequence[str], as_json: bool) -> None:
    # A mistake in the config is reported before the seconds that importing torch takes.
    from .training import check_and_report

    check_and_report(configs, out, formats, as_json)
