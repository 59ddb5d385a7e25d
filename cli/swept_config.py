"""From a sweep's folder to its config, with the value that it recommends."""

from __future__ import annotations

from dataclasses import fields
from pathlib import Path
from typing import Any

from .._base.storage.json_files import read_document
from ..configs.schema import Config
from ..configs.sweep import LR_KEY
from ..transfer.grid import RUN_AXES, label
from .sweep_keys import SWEPT


def require_config(folder: Path) -> None:
    """The result in this folder is not that of a command."""
    file = folder / "report.json"
    report = read_document(file) if file.is_file() else {}
    if target := report.get("target"):
        raise ValueError(
            f"The proxies in {folder} were scaled down from width {target['width']}, where your "
            "script needs no other settings than the values that were found. Its command is: "
            f"{report['command_line'] or 'none, since no value was found'}"
        )
    if "command" in report.get("config", ()):
        raise ValueError(
            f"{folder} holds the runs of your own command, whose script scales its own settings. "
            "Give that script the value that was found, at the target's width."
        )


def swept_config(folder: Path) -> dict[str, Any]:
    if not (folder / "report.json").is_file():
        raise ValueError(f"{folder} has no result. Let `mupcheck sweep` finish first.")
    report = read_document(folder / "report.json")
    settings, subject = report["config"], next(iter(report["transfers"]))
    if "sweep" not in settings:
        raise ValueError(f"The sweep in {folder} was not made from a config. Give one.")
    key = settings["sweep"]["key"]
    if report["verdict"] != "pass":
        raise ValueError(
            f"The verdict of the sweep in {folder} is {report['verdict']}, so it recommends no "
            f"value. To choose one yourself, give its config and {key}=VALUE."
        )
    if report["axis"] not in RUN_AXES and subject != settings["parametrization"]:
        raise ValueError(
            f"The sweep in {folder} judged {subject}, and not its config's parametrization. Give "
            f"the config that you mean, and {key}={report['recommended']}."
        )
    value, tried = report["recommended"], settings["sweep"]["values"]
    if report["unit"] == "choices":
        value = {label(choice): choice for choice in tried}[value]
    elif key != LR_KEY and all(isinstance(number, int) for number in tried):
        value = round(value)
    known = {field.name for field in fields(Config)}
    return _filled({name: part for name, part in settings.items() if name in known}, value)


def _filled(tree: Any, value: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _filled(part, value) for name, part in tree.items()}
    return value if tree == SWEPT else tree
