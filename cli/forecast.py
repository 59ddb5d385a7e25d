"""The ``forecast`` command. It does not import torch."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from .. import transfer
from .arguments import (
    Columns,
    Formats,
    Json,
    Out,
    Where,
    count,
    figure_formats,
    output_folder,
    pairs,
)
from .terminal import STATUS, exit_on_error, note, show_result


def forecast(
    sources: Annotated[
        list[Path],
        typer.Argument(
            metavar="TABLE_OR_DIR ...",
            help="A table of runs, the folder of a sweep, or a folder of sweeps.",
        ),
    ],
    at: Annotated[
        list[str],
        typer.Option(
            metavar="SIZE=N,...",
            help="The target, as in params=7e9,tokens=1.4e11 or width=4096. May be repeated.",
        ),
    ],
    log: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The log so far of the run at the first --at."),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The whole length of the run in --log.")
    ] = None,
    column: Columns = None,
    where: Where = None,
    out: Out = None,
    as_json: Json = False,
    formats: Formats = None,
) -> None:
    """Forecast a large run's loss and best settings from smaller runs."""
    with exit_on_error():
        targets = [_target(text) for text in at]
        folder = output_folder(out, sources[0])
        folder = folder if out else folder.with_name(f"{folder.name}-forecast")
        for source in [*sources, log] if log else sources:
            if source.expanduser().resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"The output would go where {source} is. Choose another --out.")
        report = transfer.forecast(
            sources,
            targets,
            columns=pairs("--column", column),
            where=pairs("--where", where),
            log=log,
            steps=steps,
        )
        report.save(folder, figures=figure_formats(formats))
        show_result(report, as_json)
        note(f"Report: {folder / 'report.html'}")
        raise typer.Exit(STATUS[report.verdict])


def _target(text: str) -> dict[str, float]:
    sizes = pairs("--at", text.split(","))
    return {name: count(f"In --at, {name}", size) for name, size in sizes.items()}
