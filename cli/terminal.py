"""All that the commands print. Names and messages come from users, and are shown as text."""

from __future__ import annotations

import json
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from ..coord_check import Comparison, Report
    from ..transfer import ForecastReport, SweepReport, TuneReport

    Shown = Report | Comparison | SweepReport | TuneReport | ForecastReport

STATUS = {"pass": 0, "fail": 1, "error": 2, "inconclusive": 3}

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}
# Control characters but the newline, those that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Their messages are written for the user, by us or by the system.
_SELF_EXPLAINING = (ValueError, OSError, MemoryError)


def plain(text: object, style: str = "") -> Text:
    """Text in which neither Rich's markup nor a terminal's escape codes have any effect."""
    return Text(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text)), style)


def show(text: object = "", style: str = "") -> None:
    """Print part of a command's result."""
    _print(plain(text, style))


def note(text: object) -> None:
    """Print a remark on stderr, where it stays out of a piped result."""
    _print(plain(text, "dim"), stderr=True)


def show_json(document: Any) -> None:
    _write(json.dumps(document, indent=2, allow_nan=False) + "\n", sys.stdout)


def show_result(result: Shown, as_json: bool) -> None:
    if as_json:
        show_json(result.to_dict())
    else:
        show_report(result)


def show_report(report: Shown, label: str = "") -> None:
    if hasattr(report, "reports"):
        for label, part in report.reports.items():
            show_report(part, label)
            show()
        show(report.headline, "bold")
        return
    headline, newline, rest = str(report).partition("\n")
    prefix = plain(f"{label}  " if label else "", "bold")
    verdict = plain(headline, f"bold {_COLOURS[report.verdict]}")
    _print(Text.assemble(prefix, verdict, newline, plain(rest)))


def show_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(plain(column), no_wrap=True)
    for row in rows:
        table.add_row(*map(plain, row))
    # Wider than any table: a cut name or number is worse than a line that the terminal wraps.
    _print(table, width=10_000)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the result, whatever a model, a logger or a C library prints meanwhile."""
    streams = [stream for stream in (sys.stdout, sys.__stdout__) if stream]
    for stream in streams:
        stream.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        for stream in streams:
            stream.flush()
        os.dup2(original, 1)
        os.close(original)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End with status 2 and a message. Left alone, a crash exits with 1, which reads as "fail".

    ``sys.exit(0)`` in a user's file would even read as "pass".
    """
    try:
        yield
    except typer.Exit:
        raise
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        if os.environ.get("MUPCHECK_TRACEBACK"):
            _print(plain(traceback.format_exc()), stderr=True)
        # A launcher stops every rank once one has exited, so each must give its own reason.
        rank = os.environ.get("RANK", "0")
        label = "Error: " if rank == "0" else f"Error on rank {rank}: "
        _print(Text.assemble((label, "bold red"), plain(_describe(error))), stderr=True)
        raise typer.Exit(STATUS["error"]) from None


def _describe(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame)]
    if isinstance(error, _SELF_EXPLAINING) and str(error) and not frames:
        return str(error)
    return (
        f"{type(error).__name__}: {error}\n"
        + "".join(traceback.format_list(frames[-3:]))
        + "Set MUPCHECK_TRACEBACK=1 for the whole traceback."
    )


def _is_users(frame: traceback.FrameSummary) -> bool:
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    file = Path(frame.filename)
    return file.is_file() and not any(map(file.is_relative_to, [*libraries, *_our_folders()]))


def _our_folders() -> list[str]:
    """One by one, since a user's own file may lie in the root of an editable checkout."""
    modules = [module for name, module in sys.modules.items() if name.startswith("mupcheck.")]
    return [folder for module in modules for folder in getattr(module, "__path__", ())]


def _print(content: Text | Table, stderr: bool = False, width: int | None = None) -> None:
    console = Console(stderr=stderr, width=width, soft_wrap=width is None)
    with console.capture() as captured:
        console.print(content)
    text = captured.get().encode(console.encoding, "backslashreplace").decode(console.encoding)
    _write(text, console.file)


def _write(text: str, stream: IO[str]) -> None:
    """A reader that leaves early, as ``head`` does, changes neither the files nor the status."""
    try:
        print(text, end="", file=stream, flush=True)
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
