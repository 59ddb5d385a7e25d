"""The flags with which ``sweep`` and ``tune`` take a command in place of a config."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from ..configs.loader import PRESETS
from .arguments import option

Subject = Annotated[
    str,
    typer.Argument(
        metavar="CONFIG | -- COMMAND",
        help=f"A YAML file, a preset ({', '.join(PRESETS)}), or your command with placeholders.",
    ),
]
Rest = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="After a config, keys such as optimizer.lr=0.01."),
]
Metric = Annotated[
    str | None, option("PATTERN|FILE:KEY", "The loss: 'val loss ([0-9.]+)', or log.csv:val_loss.")
]
TargetWidth = Annotated[
    int | None, option("N", "The large run's. It stays unchanged, and the proxies get the fixes.")
]
Jobs = Annotated[int | None, option("N", "Runs at once.")]
Gpus = Annotated[int | None, option("N", "GPUs for each local run; with several jobs, 1.")]
Slurm = Annotated[
    list[str] | None, option("KEY=VALUE", "Run on Slurm, with this sbatch option. Repeatable.")
]
Retries = Annotated[int | None, option("N", "Further tries of a run that crashed; by default 2.")]
Timeout = Annotated[float | None, option("SECONDS", "The limit for each run.")]
Allow = Annotated[
    list[Path] | None, option("FOLDER", "Let the script really change it. Repeatable.")
]
Protection = Annotated[
    str | None, option("overlay|landlock|audit", "The strongest protection of your files to try.")
]
NoCheck = Annotated[bool, typer.Option("--no-check", help="Do not check the script first.")]
Method = Annotated[str | None, option("auto|exact|statistical", "That of the check.")]

_OF_BOTH = ("config", "overrides", "out", "as_json", "formats")


def for_command(context: typer.Context) -> dict[str, Any]:
    """Those of these flags that were given, by parameter."""
    given = {
        name: value
        for name, value in context.params.items()
        if name not in _OF_BOTH and value is not False and value not in (None, (), [])
    }
    subject = context.params["config"]
    if given and (subject in PRESETS or subject.endswith((".yaml", ".yml"))):
        flag = next(iter(given)).replace("_", "-")
        raise ValueError(f"--{flag} is for a command after --. With a config, write KEY=VALUE.")
    return given
