"""``mupcheck script``: the check of a training script, which it launches unedited."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from .arguments import Formats, Json, Out, Waive, figure_formats
from .terminal import STATUS, exit_on_error, note, show, show_result


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def script(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- COMMAND",
            help="With placeholders: {width}, {4*width}, {width/64}, {seed} and {scratch}.",
        ),
    ],
    widths: Annotated[str | None, _option("64,128,256", "The widths to launch.")] = None,
    depths: Annotated[str | None, _option("2,4,8", "Instead, the depths, for {depth}.")] = None,
    method: Annotated[str, _option("auto|exact|statistical", "As in `check`.")] = "auto",
    steps: Annotated[int | None, _option("N", "The steps to record; by default 4 or 8.")] = None,
    seeds: Annotated[int | None, _option("N", "Launches of each width; by default 2.")] = None,
    max_seeds: Annotated[int | None, _option("N", "The most, under noise; by default 8.")] = None,
    timeout: Annotated[float, _option("SECONDS", "The limit for each launch.")] = 600.0,
    allow: Annotated[
        list[Path] | None, _option("FOLDER", "Let the script really change it. Repeatable.")
    ] = None,
    protection: Annotated[
        str, _option("overlay|landlock|audit", "The strongest protection of your files to try.")
    ] = "overlay",
    out: Out = None,
    as_json: Json = False,
    waive: Waive = None,
    formats: Formats = None,
) -> None:
    """Check a training script, unedited, by its first few steps."""
    with exit_on_error():
        axis, sizes = _sizes(widths, depths)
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


def _sizes(widths: str | None, depths: str | None) -> tuple[str, list[int]]:
    if (widths is None) == (depths is None):
        raise ValueError("Give --widths, as in --widths 64,128,256, or else --depths.")
    axis, text = ("depth", depths) if widths is None else ("width", widths)
    try:
        return axis, [int(part) for part in str(text).split(",")]
    except ValueError:
        raise ValueError(
            f"--{axis}s takes whole numbers with commas between, not {text!r}."
        ) from None
