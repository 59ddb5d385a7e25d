"""The ``mupcheck`` command. Its commands import torch and pandas only once they run."""

from __future__ import annotations

from importlib.metadata import version
from typing import Annotated

import typer

from . import checks, explain, forecast, judge_and_plot, neox, script, sweep, transfer, tune
from .terminal import show

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
app.command()(checks.run)
app.command()(checks.compare)
app.command()(script.script)
app.command()(sweep.sweep)
app.command()(tune.tune)
app.command()(transfer.transfer)
app.command()(forecast.forecast)
app.command()(neox.neox)
app.command()(explain.explain)
app.command()(judge_and_plot.judge)
app.command()(judge_and_plot.plot)


def _show_version(wanted: bool) -> None:
    if wanted:
        show(f"mupcheck {version('mupcheck')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
    # The deepspeed launcher passes it. The same number is read from the environment.
    __: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,
) -> None:
    """Check that a PyTorch model is really in muP, and name the tensor that is not.

    Try `mupcheck compare gpt`. Exit status: 0 pass, 1 fail, 2 bad input or a run that could not
    finish, 3 inconclusive.
    """


def main() -> None:
    app(prog_name="mupcheck")
