"""The commands on stored data: ``judge`` and ``plot``. Neither imports torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .. import coord_check, transfer
from ..transfer.loading import holds_sweep
from .arguments import Columns, Formats, Json, Waive, Where, figure_formats, output_folder, pairs
from .terminal import STATUS, exit_on_error, show, show_result

if TYPE_CHECKING:
    from ..coord_check import Report
    from .terminal import Shown

Source = Annotated[
    Path,
    typer.Argument(
        metavar="FILE_OR_DIR",
        help="An output folder, a table of losses or of coordinates, or nanoGPT-mup's logs.",
    ),
]


def judge(
    source: Source,
    out: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Also save the result here.")
    ] = None,
    as_json: Json = False,
    waive: Waive = None,
    formats: Formats = None,
    column: Columns = None,
    where: Where = None,
) -> None:
    """Give a verdict on stored data."""
    with exit_on_error():
        source = _located(source)
        if formats and out is None:
            raise ValueError("--format needs --out: without it, judge writes nothing.")
        if waive and (column or where or holds_sweep(source)):
            raise ValueError("A sweep has no findings to waive. Remove --waive.")
        control = source / "sp"
        result = _read(
            source,
            lambda path: _judged(path, () if path == control else waive or ()),
            column,
            where,
        )
        if out is not None:
            result.save(out.expanduser(), figures=figure_formats(formats))
        show_result(result, as_json)
        raise typer.Exit(STATUS[result.verdict])


def plot(
    source: Source,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="DIR", help="By default a result's own folder, or mupcheck-out/NAME."
        ),
    ] = None,
    formats: Formats = None,
    column: Columns = None,
    where: Where = None,
) -> None:
    """Draw the figures and the report of stored data."""
    with exit_on_error():
        source, out = _located(source), out and out.expanduser()
        result, figures = _read(source, _as_stored, column, where), figure_formats(formats)
        is_result = _has_report(source) or (source / "comparison.json").is_file()
        if is_result and (out is None or out.resolve() == source.resolve()):
            folder = result.redraw(source, figures=figures)
        else:
            folder = result.save(output_folder(out, source), figures=figures)
        show(f"Report: {folder / 'report.html'}")


def _located(source: Path) -> Path:
    """A result's document or page stands for its folder."""
    source = source.expanduser()
    is_part = source.name in ("report.json", "comparison.json", "report.html") and source.is_file()
    return source.parent if is_part else source


def _read(source: Path, read: Callable[[Path], Report], column: Columns, where: Where) -> Shown:
    from .._base.storage.folders import kind_of

    if column or where:
        if source.is_dir():
            raise ValueError(f"--column and --where are for a table of losses, not for {source}.")
        return transfer.judge(
            source, columns=pairs("--column", column), where=pairs("--where", where)
        )
    if source.is_dir() and kind_of(source) == "forecast":
        raise ValueError(f"{source} holds a forecast. Run `mupcheck forecast` on its runs again.")
    if (source / "comparison.json").is_file():
        return coord_check.Comparison.load(source, read)
    return transfer.load(source) if holds_sweep(source) else read(source)


def _has_report(path: Path) -> bool:
    return (path / "report.json").is_file()


def _as_stored(path: Path) -> Report:
    return coord_check.load(path) if _has_report(path) else _judged(path, ())


def _judged(path: Path, waive: Sequence[str]) -> Report:
    """A fresh verdict. A stored report lends it its settings, and the waivers among them."""
    if _has_report(path):
        stored = coord_check.load(path)
        config = stored.config or {}
        waive = list(dict.fromkeys([*(config.get("waive") or ()), *waive]))
        report = coord_check.judge(stored.data, axis=stored.axis, waive=waive)
        report.config, report.versions = config, stored.versions
    else:
        report = coord_check.judge(coord_check.read_table(path), waive=waive)
    report.config |= {"waive": list(waive)} if waive else {}
    return report
