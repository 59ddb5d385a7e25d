"""``mupcheck script``: the check of a training script, which it launches unedited."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from .arguments import Formats, Json, Out, Waive, axis_and_sizes, figure_formats, option
from .terminal import STATUS, exit_on_error, note, show, show_result


def script(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- COMMAND",
            help="With placeholders: {width}, {4*width}, {width/64}, {seed} and {scratch}.",
        ),
    ],
    widths: Annotated[str | None, option("64,128,256", "The widths to launch.")] = None,
    depths: Annotated[str | None, option("2,4,8", "Instead, the depths, for {depth}.")] = None,
    experts: Annotated[str | None, option("4,8,16", "Or the counts, for {experts}.")] = None,
    method: Annotated[str, option("auto|exact|statistical", "As in `check`.")] = "auto",
    steps: Annotated[int | None, option("N", "The steps to record; by default 4 or 8.")] = None,
    seeds: Annotated[int | None, option("N", "Launches of each width; by default 2.")] = None,
    max_seeds: Annotated[int | None, option("N", "The most, under noise; by default 8.")] = None,
    timeout: Annotated[float, option("SECONDS", "The limit for each launch.")] = 600.0,
    allow: Annotated[
        list[Path] | None, option("FOLDER", "Let the script really change it. Repeatable.")
    ] = None,
    protection: Annotated[
        str, option("overlay|landlock|audit", "The strongest protection of your files to try.")
    ] = "overlay",
    out: Out = None,
    as_json: Json = False,
    waive: Waive = None,
    formats: Formats = None,
) -> None:
    """Check a training script, unedited, by its first few steps."""
    with exit_on_error():
        axis, sizes = axis_and_sizes({"widths": widths, "depths": depths, "experts": experts})
        given = {"seeds": seeds, "max_seeds": max_seeds}
        counts: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        if counts and method == "exact":
            raise ValueError("The exact method has no seeds. Leave out --seeds and --max-seeds.")
        from .._base.storage.folders import claim
        from ..coord_check.capture import Script

        folder = claim(out.expanduser() if out else Path("mupcheck-out", "script"), "check")
        subject = Script(
            command=command,
            axis=axis,
            folder=folder,
            timeout=timeout,
            allow=allow or (),
            protection=protection,
            announce=note,
        )
        report = subject.check(sizes, method=method, steps=steps, waive=waive or (), **counts)
        if subject.has_rank_zero:  # Other nodes, which may share the folder, have the same report.
            report.save(folder, figures=figure_formats(formats))
        show_result(report, as_json)
        if subject.has_rank_zero and not as_json:
            show(f"\nReport: {folder / 'report.html'}")
        raise typer.Exit(STATUS[report.verdict])
